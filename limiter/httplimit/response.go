package httplimit

import (
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir/limiter/internal/headers"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/subjects"
)

// limitHeader is on a response only if a rule counted its request.
const limitHeader = "X-RateLimit-Limit"

func setHeaders(w http.ResponseWriter, decision *subjects.Decision) {
	httpcall.SetHeaders(w.Header(), withHeaders(decision))
}

// setUncounted gives a response the one header of a request that no rule counted: its resource.
func setUncounted(w http.ResponseWriter, resource string) {
	setHeaders(w, &subjects.Decision{Resource: resource})
}

func refuse(w http.ResponseWriter, decision *subjects.Decision) {
	httpcall.Refuse(w, withHeaders(decision))
}

// withHeaders adds the headers to a decision that was not made by Weir, and so came without them.
func withHeaders(decision *subjects.Decision) *subjects.Decision {
	if decision.Headers != nil {
		return decision
	}
	completed := *decision
	completed.Headers = headers.For(decision, headers.Quota{}, time.Now())
	return &completed
}

// fail answers a request that got no decision. It must not pass, or a login name too long for a
// check would be a way round the limits.
func (l *Limiter) fail(w http.ResponseWriter, r *http.Request, resource string, err error) {
	setUncounted(w, resource)
	rejection, ok := errors.AsType[*subjects.Error](err)
	if !ok { // The request's context has ended.
		httpcall.Problem(w, http.StatusServiceUnavailable, httpcall.Unavailable)
		return
	}
	l.cfg.Logger.ErrorContext(r.Context(), "Weir rejected a check", "resource", resource, "error", err)
	httpcall.Problem(w, http.StatusBadRequest, "cannot check the rate limit: "+rejection.Message)
}
