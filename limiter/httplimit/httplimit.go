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
	"path"
	"slices"
	"strings"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/pace"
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
	// ProxyHeader is X-Forwarded-For (the default), Forwarded, or a header that holds one address,
	// such as CF-Connecting-IP. The proxies must set it on every request.
	ProxyHeader string
	// Node names this process in the leases of streams. The default is the host name.
	Node string
	// Logger is told of checks that Weir rejects as malformed. The default is [slog.Default].
	Logger *slog.Logger
}

// Limiter wraps handlers. Wrap each request once: two layers charge twice.
type Limiter struct {
	weir    *client.Client
	cfg     Config
	proxies proxies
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
	trusted, err := newProxies(cfg.TrustedProxies, cfg.ProxyHeader)
	if err != nil {
		return nil, fmt.Errorf("httplimit.Config.%w", err)
	}
	if cfg.Node == "" {
		if cfg.Node, err = os.Hostname(); err != nil {
			return nil, fmt.Errorf("httplimit.Config.Node: is needed, since the host has no name: %w", err)
		}
	}
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	return &Limiter{weir: weir, cfg: cfg, proxies: trusted}, nil
}

// Handler charges each request once, before next sees it, and puts the rate-limit headers on the
// response. It passes the ResponseWriter on as it is, so flushing and hijacking work.
func (l *Limiter) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.serve(w, r, next, l.describe(r, route(r, next), operation(r.Method)))
	})
}

// Stream is [Limiter.Handler] for long responses such as SSE. The request counts once, and also holds
// a lease until next returns; if the lease is lost, the request's context ends. The resource defaults
// to "sse".
func (l *Limiter) Stream(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l.stream(w, r, next, l.describe(r, streamResource, operation(r.Method)))
	})
}

const streamResource = "sse"

type reservationKey struct{}

// Settle corrects the units that Identify reserved for the request that ctx belongs to: a login
// reserves one failure, and settles none when the password is right.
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

func (l *Limiter) stream(w http.ResponseWriter, r *http.Request, next http.Handler, check subjects.Check) {
	admitted := l.admit(w, r, check)
	if admitted == nil {
		return
	}
	if !l.exempt(r) {
		check.Node, check.Cost, check.Units, check.ID = cmp.Or(check.Node, l.cfg.Node), 0, nil, ""
		lease, err := l.weir.Acquire(admitted.Context(), check)
		if err != nil {
			l.fail(w, r, check.Resource, err)
			return
		}
		defer lease.Release()
		if !lease.Decision.Allowed {
			refuse(w, &lease.Decision)
			return
		}
		if w.Header().Get(limitHeader) == "" {
			setHeaders(w, &lease.Decision)
		}
		admitted = admitted.WithContext(lease.Context())
	}
	next.ServeHTTP(w, admitted)
}

// admit returns the request to serve, or nil if it has answered it.
func (l *Limiter) admit(w http.ResponseWriter, r *http.Request, check subjects.Check) *http.Request {
	if l.exempt(r) {
		setUncounted(w, check.Resource)
		return r
	}
	ctx, decision, err := l.charge(r.Context(), check)
	if err == nil && decision.Allowed {
		err = pace.Sleep(ctx, pace.Millis(decision.DelayMS))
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

// charge reserves only what can be settled, since Weir has to remember each reservation.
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

func (l *Limiter) describe(r *http.Request, resource, operation string) subjects.Check {
	var check subjects.Check
	if l.cfg.Identify != nil && !l.exempt(r) {
		check = l.cfg.Identify(r)
	}
	check.Resource, check.Operation = cmp.Or(check.Resource, resource), cmp.Or(check.Operation, operation)
	check.Service, check.Headers = cmp.Or(check.Service, l.cfg.Service), true
	if check.IP == "" {
		check.IP = l.proxies.clientAddress(r)
	}
	return check
}

// exempt accepts only a path's plain spelling, because routers differ on where /static/../api and
// /static%2Fapi lead.
func (l *Limiter) exempt(r *http.Request) bool {
	listed := slices.ContainsFunc(l.cfg.Exempt, func(exempt string) bool {
		written := r.URL.EscapedPath()
		return written == exempt || (strings.HasSuffix(exempt, "/") && strings.HasPrefix(written, exempt))
	})
	return listed && path.Clean(r.URL.Path) == strings.TrimSuffix(r.URL.Path, "/")
}

// route names a request by its pattern. Its path could carry personal data into the audit log.
func route(r *http.Request, next http.Handler) string {
	pattern := r.Pattern
	// For a CONNECT that it would redirect, the mux gives a path in place of a pattern.
	if mux, ok := next.(*http.ServeMux); ok && r.Method != http.MethodConnect {
		_, pattern = mux.Handler(r)
	}
	return cmp.Or(pattern, "http")
}

func operation(method string) string {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions:
		return "read"
	case http.MethodDelete:
		return "mutate"
	default:
		return "write"
	}
}
