package httplimit

import (
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir/internal/headers"
	"github.com/weir/weir/subjects"
)

const (
	limitHeader     = "X-RateLimit-Limit"
	remainingHeader = "X-RateLimit-Remaining"
	resetHeader     = "X-RateLimit-Reset"
)

// problem is the body of every response that the middleware writes.
type problem struct {
	Detail string `json:"detail"`
	Action string `json:"action,omitempty"`
}

const unavailable = "service unavailable; try again later"

// setHeaders replaces those of an earlier decision, so that a response describes one rule.
func setHeaders(w http.ResponseWriter, decision *subjects.Decision) {
	for _, name := range [...]string{limitHeader, remainingHeader, resetHeader, "RateLimit", "RateLimit-Policy"} {
		w.Header().Del(name)
	}
	given := decision.Headers
	if given == nil {
		given = headers.For(decision, 0, time.Now())
	}
	for name, value := range given {
		w.Header().Set(name, value)
	}
}

func setUncounted(w http.ResponseWriter, resource string) {
	setHeaders(w, &subjects.Decision{Resource: resource})
}

func refuse(w http.ResponseWriter, decision *subjects.Decision) {
	setHeaders(w, decision)
	switch decision.Reason {
	case subjects.Forbidden:
		respond(w, http.StatusForbidden, problem{Detail: "forbidden"})
	case subjects.Overloaded, subjects.StoreUnavailable:
		respond(w, http.StatusServiceUnavailable, problem{Detail: unavailable})
	default:
		respond(w, http.StatusTooManyRequests, problem{Detail: "rate limit exceeded; slow down", Action: decision.Action})
	}
}

// fail answers a request that could not be judged. Letting it pass would make an over-long login
// name a way round the limits.
func (l *Limiter) fail(w http.ResponseWriter, r *http.Request, resource string, err error) {
	setUncounted(w, resource)
	coded, ok := errors.AsType[*subjects.Error](err)
	if !ok { // The request's context has ended.
		respond(w, http.StatusServiceUnavailable, problem{Detail: unavailable})
		return
	}
	l.cfg.Logger.ErrorContext(r.Context(), "Weir rejected a check", "resource", resource, "error", err)
	respond(w, http.StatusBadRequest, problem{Detail: "cannot check the rate limit: " + coded.Message})
}

func respond(w http.ResponseWriter, status int, body problem) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // If the client has gone, there is nobody to tell.
}
