// Package httpcall holds what the middleware and the gateway do alike with an HTTP request: they find its
// client's address, which may be behind proxies, and write a decision as its response.
package httpcall

import (
	"cmp"
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/weir/weir/subjects"
)

// Unavailable is the detail of a 503.
const Unavailable = "service unavailable; try again later"

// limitHeaders are those that a decision has only if a rule counted it. They are written as
// net/http keeps them, so that they need not be converted for every response.
var limitHeaders = [...]string{"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset", "Ratelimit", "Ratelimit-Policy"}

// canonicalNames gives the usual headers of a decision as net/http keeps them, for the same reason.
var canonicalNames = map[string]string{
	"X-RateLimit-Limit": "X-Ratelimit-Limit", "X-RateLimit-Remaining": "X-Ratelimit-Remaining", "X-RateLimit-Reset": "X-Ratelimit-Reset",
	"X-RateLimit-Resource": "X-Ratelimit-Resource", "RateLimit": "Ratelimit", "RateLimit-Policy": "Ratelimit-Policy",
}

// problem is the body of every response that Weir gives in place of the application's.
type problem struct {
	Detail string `json:"detail"`
	Action string `json:"action,omitempty"`
}

// SetHeaders copies a decision's Headers into a response. It first removes those of any earlier
// decision, so that the response describes one rule.
func SetHeaders(header http.Header, decision *subjects.Decision) {
	for _, name := range limitHeaders {
		delete(header, name)
	}
	values := make([]string, 0, len(decision.Headers)) // One allocation serves all the headers.
	for name, value := range decision.Headers {
		values = append(values, value)
		header[canonical(name)] = slices.Clip(values[len(values)-1:])
	}
}

func canonical(name string) string {
	if usual, known := canonicalNames[name]; known {
		return usual
	}
	return http.CanonicalHeaderKey(name)
}

// SetTighterHeaders is [SetHeaders] for a response to which an app's headers will be added. The app may have limits of
// its own. If it says that no more remains than Weir does, its headers stay, since it will be the first to refuse.
func SetTighterHeaders(header, ofApp http.Header, decision *subjects.Decision) {
	if remaining, stated := remainingIn(ofApp); stated && (decision.Reset == 0 || decision.Remaining >= remaining) {
		if ofApp["X-Ratelimit-Resource"] == nil {
			header.Set("X-Ratelimit-Resource", decision.Resource)
		}
		return
	}
	SetHeaders(header, decision)
	for _, name := range limitHeaders {
		delete(ofApp, name)
	}
	for name := range decision.Headers {
		delete(ofApp, canonical(name))
	}
}

// draftRemaining finds what remains in the header RateLimit, in either of the IETF's drafts.
var draftRemaining = regexp.MustCompile(`\b(?:r|remaining)=(\d+)`)

// remainingIn is the least that a response's headers say is left.
func remainingIn(header http.Header) (least int64, stated bool) {
	amounts := slices.Concat(header["X-Ratelimit-Remaining"], header["Ratelimit-Remaining"])
	for _, line := range header["Ratelimit"] {
		for _, found := range draftRemaining.FindAllStringSubmatch(line, -1) {
			amounts = append(amounts, found[1])
		}
	}
	for _, text := range amounts {
		if amount, err := strconv.ParseInt(text, 10, 64); err == nil && (!stated || amount < least) {
			least, stated = amount, true
		}
	}
	return least, stated
}

// Refuse writes the headers, status and body of a refusal.
func Refuse(w http.ResponseWriter, decision *subjects.Decision) {
	SetHeaders(w.Header(), decision)
	status, detail := Refusal(decision)
	if status == http.StatusUnauthorized {
		Unauthorized(w, detail)
		return
	}
	write(w, status, problem{Detail: detail, Action: decision.Action})
}

// Refusal returns the status of a refusal, and a few words on its cause.
func Refusal(decision *subjects.Decision) (status int, detail string) {
	switch decision.Reason {
	case subjects.InvalidKey:
		return http.StatusUnauthorized, "invalid API key"
	case subjects.Forbidden:
		return http.StatusForbidden, cmp.Or(decision.Message, "forbidden")
	case subjects.NotInPlan:
		return http.StatusForbidden, "not included in your plan"
	case subjects.Overloaded, subjects.StoreUnavailable:
		return http.StatusServiceUnavailable, Unavailable
	default:
		return http.StatusTooManyRequests, "rate limit exceeded; slow down"
	}
}

// Unauthorized writes a 401, with the challenge that HTTP requires of one.
func Unauthorized(w http.ResponseWriter, detail string) {
	w.Header().Set("WWW-Authenticate", "Bearer")
	Problem(w, http.StatusUnauthorized, detail)
}

// Problem writes an error in the same form as a refusal.
func Problem(w http.ResponseWriter, status int, detail string) {
	write(w, status, problem{Detail: detail})
}

func write(w http.ResponseWriter, status int, body problem) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // If the client has gone, there is nobody to tell.
}
