package main

import (
	"context"
	"math/rand/v2"
	"net/http"
	"strconv"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/subjects"
)

// mixed is the load that callers of the platform preset really make, once vary has been at each check. It has
// enough users and tenants to stay within their limits.
var mixed = loadgen.Workload{
	Resource: "mcp.tool.get_person", Service: "registry-mcp", Operation: "read", Identities: 20_000, Tenants: 2000,
}

const (
	reservedOneIn = 5
	refusedOneIn  = 100
	// exporters is how many users keep asking for an export, which each may have once an hour.
	exporters = 20
)

var (
	mixedScopes = []string{"registry.read", "activity.read"}
	estimated   = map[string]int64{"tokens": 20}
	used        = client.Usage{Units: map[string]int64{"tokens": 7}}
)

// vary gives a check scopes, and has it ask for detail or for headers. One in five reserves tokens, to be settled,
// and one in a hundred is refused.
func vary(check subjects.Check) subjects.Check {
	check.Scopes = mixedScopes
	check.Detail = rand.IntN(2) == 0
	check.Headers = !check.Detail
	switch draw := rand.IntN(refusedOneIn); {
	case draw == 0:
		// The address still varies, so Weir cannot refuse it from memory.
		check.Resource, check.User = "data-export", "exporter"+strconv.Itoa(rand.IntN(exporters))
	case draw <= refusedOneIn/reservedOneIn:
		check.Units = estimated
	}
	return check
}

// viaClientAsMixed counts a reservation and its settlement as one call.
func viaClientAsMixed(_ *comparison, s stack) loadgen.Target {
	ask := loadgen.Client(s.client)
	return func(ctx context.Context, check subjects.Check) loadgen.Outcome {
		if check = vary(check); check.Units == nil {
			return ask(ctx, check)
		}
		reservation, err := s.client.Reserve(ctx, check)
		if err != nil || reservation.Settle(ctx, used) != nil {
			return loadgen.Failed
		}
		return loadgen.OutcomeOf(reservation.Decision)
	}
}

// exchange is one request to the middleware and its response, with no HTTP server in between.
type exchange struct {
	check   subjects.Check
	header  http.Header
	outcome loadgen.Outcome
}

type exchangeKey struct{}

func exchangeOf(r *http.Request) *exchange { return r.Context().Value(exchangeKey{}).(*exchange) }

func (e *exchange) Header() http.Header            { return e.header }
func (e *exchange) Write(body []byte) (int, error) { return len(body), nil }

func (e *exchange) WriteHeader(status int) {
	if e.outcome = loadgen.Failed; status == http.StatusTooManyRequests {
		e.outcome = loadgen.Refused
	}
}

func viaMiddleware(c *comparison, s stack) loadgen.Target {
	limiter, err := httplimit.New(s.client, httplimit.Config{Identify: func(r *http.Request) subjects.Check { return exchangeOf(r).check }})
	if c.fail(err); err != nil {
		return nil
	}
	handler := limiter.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch e := exchangeOf(r); {
		case e.check.Units != nil && httplimit.Settle(r.Context(), used) != nil:
			e.outcome = loadgen.Failed
		case w.Header().Get("X-RateLimit-Remaining") == "" && w.Header()["X-RateLimit-Remaining"] == nil: //nolint:staticcheck // Weir keeps this spelling.
			e.outcome = loadgen.Degraded
		}
	}))
	return func(ctx context.Context, check subjects.Check) loadgen.Outcome {
		e := &exchange{check: vary(check), header: http.Header{}}
		e.check.Detail = false // The middleware asks for what it needs.
		request, _ := http.NewRequestWithContext(context.WithValue(ctx, exchangeKey{}, e), http.MethodGet, "/people", nil)
		request.RemoteAddr = check.IP + ":443"
		handler.ServeHTTP(e, request)
		return e.outcome
	}
}
