package gateway

import (
	"errors"
	"net/http"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// admission is the judging of one HTTP request, for the proxy or for forward auth. A method that
// returns false has answered the request.
type admission struct {
	*gateway
	rules *ruleset
	w     http.ResponseWriter
	r     *http.Request
	// count records the request's outcome. It is called once, when that is known.
	count func(admin.Outcome)

	caller caller
	// shown is the decision that the response's headers describe.
	shown subjects.Decision
	// lease is held while the response is open. It is nil for anything but a stream.
	lease *client.Lease
	// upstream is the app that the request is for. It is nil for forward auth.
	upstream *upstream.Upstream
	// places are the leases of a request that is not a stream, and counted is what its route's count has reserved.
	places  []*client.Lease
	counted []counted
	// asked is the latest check for a call to a model, which its refusal describes.
	asked *subjects.Check
	// answered says that the gateway has given an answer of its own.
	answered bool
	// bodyInMemory says that the body has been read whole, as it is on an MCP route.
	bodyInMemory bool
}

func (g *gateway) newAdmission(w http.ResponseWriter, r *http.Request, entry admin.Entry) *admission {
	return &admission{gateway: g, rules: g.current.Load(), w: w, r: r, count: g.counts.counter(entry)}
}

// match finds who makes the request and what it is for. It charges every reading of the path but the
// last, and returns that one, which is nearly always the only one.
func (a *admission) match(request route.Request, address string) (route.Match, bool) {
	caller, keyBesideToken, err := a.rules.identifier.Identify(a.r.Context(), a.r.Header)
	var matches []route.Match
	if err == nil {
		caller.IP, caller.Headers = address, true
		if a.caller.check = caller; a.vetKeyBesideToken(keyBesideToken) {
			matches, err = a.matchRoutes(request)
		}
	}
	switch {
	case a.answered: // The body could not be read, or the key is not valid.
		return route.Match{}, false
	case errors.Is(err, route.ErrPathTooLong):
		return route.Match{}, a.reject(http.StatusRequestURITooLong, err.Error())
	case err != nil:
		return route.Match{}, a.reject(http.StatusBadRequest, err.Error())
	}
	for _, other := range matches[:len(matches)-1] {
		if (request.Proxied && !a.takePlace(other.Check)) || !a.chargeMatch(other) {
			return route.Match{}, false
		}
	}
	return matches[len(matches)-1], true
}

// charge makes a check, and waits for as long as a bucket says.
func (a *admission) charge(check subjects.Check) bool {
	decision, err := a.rules.client.Check(a.r.Context(), check)
	return a.accept(&decision, err) && a.hold(&check, &decision)
}

func (a *admission) wait(delayMS int64) bool {
	if err := retry.Sleep(a.r.Context(), time.Duration(delayMS)*time.Millisecond); err != nil {
		return a.fail(err)
	}
	return true
}

// takeLease comes before the charge, since a lease can be given back and a charge cannot.
func (a *admission) takeLease(check subjects.Check) bool {
	check.Node, check.Cost = a.host, 0
	// A stream can outlive its handler, so the lease must not end with the request's context.
	lease, err := a.rules.client.Acquire(withSpanOf(a.background, a.r), check)
	if err != nil {
		return a.fail(err)
	}
	a.lease = lease
	decision := lease.Decision
	lease.Decision.Headers = nil // The lease may be kept for hours, and thousands of these maps add up.
	return a.accept(&decision, nil)
}

func (a *admission) accept(decision *subjects.Decision, err error) bool {
	if err != nil {
		return a.fail(err)
	}
	if !decision.Allowed {
		a.end(admin.Refused)
		a.writeRefusal(decision)
		return false
	}
	a.caller.learn(decision)
	a.show(decision)
	return true
}

// show keeps the latest decision for the headers, unless no rule counted it and one counted an earlier.
func (a *admission) show(decision *subjects.Decision) {
	if decision.Reset != 0 || a.shown.Reset == 0 {
		a.shown = *decision
	}
}

// showUncounted is for a request that no rule is asked about.
func (a *admission) showUncounted(resource string) {
	a.show(&subjects.Decision{Allowed: true, Resource: resource, Headers: map[string]string{"X-RateLimit-Resource": resource}})
}

// fail answers a request that could not be judged. Letting it pass would be a way round the limits.
func (a *admission) fail(err error) bool {
	rejection, rejected := errors.AsType[*subjects.Error](err)
	if rejected {
		a.warnings.warn("the limiter rejected a check", zap.Error(err))
		return a.reject(http.StatusBadRequest, "cannot check the rate limit: "+rejection.Message)
	}
	a.end(admin.Failed)
	a.writeProblem(http.StatusServiceUnavailable, httpcall.Unavailable)
	return false
}

// reject answers a request that is wrong as it was written. It always returns false.
func (a *admission) reject(status int, detail string) bool {
	a.end(admin.Rejected)
	a.writeProblem(status, detail)
	return false
}

// end prepares for an answer of the gateway's own.
func (a *admission) end(outcome admin.Outcome) {
	a.count(outcome)
	a.answered = true
	a.releasePlaces()
	if a.r.Context().Err() == nil {
		a.settleCount(unanswered)
	}
	if a.lease != nil {
		a.lease.Release()
	}
	if a.shown.Headers == nil {
		a.showUncounted(route.HTTPResource)
	}
	httpcall.SetHeaders(a.w.Header(), &a.shown)
	a.allowOrigin(a.w.Header())
}
