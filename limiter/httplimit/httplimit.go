// Package httplimit puts Weir in front of net/http handlers, and has a [Transport] for their callers.
package httplimit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

// Config is the middleware's settings. The zero value limits every request by its peer's address.
type Config struct {
	// Service is the service of checks that name none.
	Service string
	// Identify says who makes a request, from credentials that the application has verified, and may
	// set any other field. What it leaves empty is filled in: the resource with the route's pattern
	// (or "http"), the operation from the method, and the address.
	Identify func(*http.Request) subjects.Check
	// Exempt lists paths that are never checked. One that ends in a slash covers all beneath it.
	Exempt []string
	// TrustedProxies lists the addresses and CIDRs whose ProxyHeader is believed.
	TrustedProxies []string
	// ProxyHeader is X-Forwarded-For (the default), Forwarded, or a header of a CDN's own, such as
	// CF-Connecting-IP or CloudFront-Viewer-Address. The proxies must set it on every request.
	ProxyHeader string
	// Node names this process in the leases of streams. The default is the host name.
	Node string
	// Logger is told of malformed checks, of a ProxyHeader that cannot be read, and of routes that
	// cannot be known. The default is [slog.Default].
	Logger *slog.Logger
	// ReportLoad makes [Limiter.Handler] report, under the name Service, how long responses take to begin
	// and how many have a status of 500 or more. The policy's adaptive limits follow such reports.
	ReportLoad bool
}

// Limiter wraps handlers. A request must pass through it only once, or it is charged twice.
type Limiter struct {
	weir               *client.Client
	cfg                Config
	addresses          *httpcall.AddressResolver
	sessionMessages    *mcpcall.SessionGuard
	warnOfUnknownRoute *sync.Once
}

// New checks the settings.
func New(weir *client.Client, cfg Config) (*Limiter, error) {
	if weir == nil {
		return nil, errors.New("httplimit.New: a client is required")
	}
	for _, exempt := range cfg.Exempt {
		if !strings.HasPrefix(exempt, "/") || exempt == "/" || strings.ContainsAny(exempt, "*{") {
			return nil, fmt.Errorf("httplimit.Config.Exempt: %q is neither a path such as /health nor a folder such as /static/", exempt)
		}
	}
	if cfg.ReportLoad && cfg.Service == "" {
		return nil, errors.New("httplimit.Config.ReportLoad: needs Service, the name to report under")
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	trusted, err := httpcall.ParseTrusted(cfg.TrustedProxies)
	if err != nil {
		return nil, fmt.Errorf("httplimit.Config.TrustedProxies: %w", err)
	}
	if cfg.ProxyHeader != "" && len(cfg.TrustedProxies) == 0 {
		return nil, errors.New("httplimit.Config.ProxyHeader: is believed only from TrustedProxies, and there are none")
	}
	if cfg.Node == "" {
		if cfg.Node, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("httplimit.Config.Node: is needed, since the host has no name: %w", err)
		}
	}
	return &Limiter{
		weir: weir, cfg: cfg, addresses: httpcall.NewAddressResolver(trusted, cfg.ProxyHeader, cfg.Logger),
		sessionMessages: new(mcpcall.SessionGuard), warnOfUnknownRoute: new(sync.Once),
	}, nil
}

// Handler charges each request once, before next sees it, and puts the rate-limit headers on the
// response. Flushing and hijacking work as they do without it.
func (l *Limiter) Handler(next http.Handler) http.Handler {
	reporting := l.reportingLoad(next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		described := l.describe(r, "", check.OperationOf(r.Method))
		if described.Resource == "" {
			described.Resource = l.routeResource(r, next)
		}
		l.serve(w, r, reporting, described)
	})
}

// Stream is [Limiter.Handler] for long responses such as SSE. The request counts once, and also holds
// a lease until next returns; if the lease is lost, the request's context ends. The resource defaults
// to "sse".
func (l *Limiter) Stream(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.serveStream(w, r, next, l.describe(r, streamResource, check.OperationOf(r.Method)))
	})
}

// streamResource is the resource of a stream, unless Identify names another.
const streamResource = "sse"

type reservationKey struct{}

// Settle corrects the units that Identify reserved for the request that ctx belongs to. For example, a
// login reserves one failure, and settles it as zero when the password is right.
func Settle(ctx context.Context, used client.Usage) error {
	reservation, ok := ctx.Value(reservationKey{}).(*client.Reservation)
	if !ok {
		return errors.New("httplimit.Settle: the request reserved nothing; give its check Units in Identify")
	}
	return reservation.Settle(ctx, used)
}

func (l *Limiter) serve(w http.ResponseWriter, r *http.Request, next http.Handler, check subjects.Check) {
	if admitted := l.admit(w, r, check); admitted != nil {
		next.ServeHTTP(w, admitted)
	}
}

// serveStream takes the lease before it charges the request. A lease can be given back whole and a
// charge cannot, so in this order a stream that either refuses has cost its caller nothing.
func (l *Limiter) serveStream(w http.ResponseWriter, r *http.Request, next http.Handler, check subjects.Check) {
	l.withLease(w, r, check, func(leased *http.Request, lease *subjects.Decision) {
		admitted := l.admit(w, leased, check)
		if admitted == nil {
			return
		}
		if w.Header().Get(limitHeader) == "" { // No rate limit counted the request.
			setHeaders(w, lease)
		}
		next.ServeHTTP(w, admitted)
	})
}

// withLease calls serve while it holds a lease for the request, or else answers with a refusal. The
// context of the request that it passes on ends if the lease is lost.
func (l *Limiter) withLease(w http.ResponseWriter, r *http.Request, check subjects.Check, serve func(*http.Request, *subjects.Decision)) {
	if l.exempt(r) {
		serve(r, &subjects.Decision{Allowed: true, Resource: check.Resource})
		return
	}
	check.Node = cmp.Or(check.Node, l.cfg.Node)
	// A lease always counts as one, and needs an id of its own.
	check.Cost, check.Units, check.ID = 0, nil, ""
	lease, err := l.weir.Acquire(r.Context(), check)
	if err != nil {
		l.fail(w, r, check.Resource, err)
		return
	}
	defer lease.Release()
	if !lease.Decision.Allowed {
		refuse(w, &lease.Decision)
		return
	}
	serve(r.WithContext(lease.Context()), &lease.Decision)
}

// admit charges a request and waits out any delay. It returns the request to pass on, or nil if it has
// answered the request itself.
func (l *Limiter) admit(w http.ResponseWriter, r *http.Request, check subjects.Check) *http.Request {
	if l.exempt(r) {
		setUncounted(w, check.Resource)
		return r
	}
	ctx, decision, err := l.charge(r.Context(), check)
	if err != nil {
		l.fail(w, r, check.Resource, err)
		return nil
	}
	if decision.DelayMS > 0 {
		r = r.WithContext(ctx)
		httpcall.WatchForDeparture(r)
		if decision, err = l.weir.Hold(ctx, check, decision); err != nil || !decision.Allowed {
			l.refundUnits(ctx, check)
		}
	}
	switch {
	case err != nil:
		l.fail(w, r, check.Resource, err)
		return nil
	case !decision.Allowed:
		refuse(w, &decision)
		return nil
	}
	setHeaders(w, &decision)
	if len(check.Units) == 0 {
		return r
	}
	return r.WithContext(ctx)
}

// charge asks Weir. If the check has units it is reserved, and the returned context holds the reservation
// for [Settle]. Other checks are not reserved, since Weir has to remember each reservation.
func (l *Limiter) charge(ctx context.Context, check subjects.Check) (context.Context, subjects.Decision, error) {
	if len(check.Units) == 0 {
		decision, err := l.weir.Check(ctx, check)
		return ctx, decision, err
	}
	reservation, err := l.weir.Reserve(ctx, check)
	if err != nil {
		return ctx, subjects.Decision{}, err
	}
	return context.WithValue(ctx, reservationKey{}, reservation), reservation.Decision, nil
}

// refundUnits gives back what was reserved for a request that ended before its handler began.
func (l *Limiter) refundUnits(ctx context.Context, check subjects.Check) {
	if len(check.Units) == 0 {
		return
	}
	none := map[string]int64{}
	for unit := range check.Units {
		none[unit] = 0
	}
	if err := Settle(ctx, client.Usage{Units: none}); err != nil {
		l.cfg.Logger.WarnContext(ctx, "could not refund a request that was not served", "resource", check.Resource, "error", err)
	}
}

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
	completed.Headers = advice.Headers(decision, advice.Quota{}, time.Now())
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
