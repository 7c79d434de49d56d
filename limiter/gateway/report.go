package gateway

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/secreturl"
	"github.com/weir/weir/limiter/internal/identity"
)

var outcomes = []admin.Outcome{
	admin.Allowed, admin.Refused, admin.Degraded, admin.Rejected, admin.Failed,
}

// counts holds the totals that the metrics and the status both report.
type counts struct {
	requests map[admin.Entry]*entryCounts
	// unanswered counts the checks that no limiter answered.
	unanswered     atomic.Int64
	rejectedTokens atomic.Int64
	// unfilledClaims counts, by the field, the tokens whose claim gave nothing for it.
	unfilledClaims map[string]*atomic.Int64
}

type entryCounts struct {
	byOutcome map[admin.Outcome]*atomic.Int64
}

func (e *entryCounts) add(outcome admin.Outcome) { e.byOutcome[outcome].Add(1) }

func newCounts() *counts {
	c := &counts{requests: map[admin.Entry]*entryCounts{}, unfilledClaims: map[string]*atomic.Int64{}}
	for _, field := range identity.ClaimFields {
		c.unfilledClaims[field] = new(atomic.Int64)
	}
	for _, entry := range []admin.Entry{admin.API, admin.ForwardAuth, admin.Proxy, admin.GRPC} {
		c.requests[entry] = &entryCounts{byOutcome: map[admin.Outcome]*atomic.Int64{}}
		for _, outcome := range outcomes {
			c.requests[entry].byOutcome[outcome] = new(atomic.Int64)
		}
	}
	return c
}

// counter returns the function that counts the requests of one entry.
func (c *counts) counter(entry admin.Entry) func(admin.Outcome) {
	return c.requests[entry].add
}

// addresses lists the entries that are served. The API and forward auth share a port.
func (g *gateway) addresses() map[admin.Entry]string {
	addresses := map[admin.Entry]string{}
	for entry, listener := range g.listeners {
		addresses[entry] = listener.Addr().String()
		if entry == admin.API {
			addresses[admin.ForwardAuth] = addresses[entry]
		}
	}
	return addresses
}

func (g *gateway) status(context.Context, struct{}) (admin.GatewayStatus, error) {
	status := admin.GatewayStatus{
		Replica: g.replica, Started: g.started.UTC(), Addresses: g.addresses(), Unanswered: g.counts.unanswered.Load(),
		Requests: map[admin.Entry]map[admin.Outcome]int64{}, KeySet: g.keySetStatus(), Upstream: g.upstreamStatus(),
	}
	if listener := g.listeners[admin.API]; listener != nil {
		status.APIOff = g.Token == "" && !listener.IsLoopback()
	}
	for entry := range status.Addresses {
		status.Requests[entry] = map[admin.Outcome]int64{}
		for outcome, total := range g.counts.requests[entry].byOutcome {
			status.Requests[entry][outcome] = total.Load()
		}
	}
	return status, nil
}

func (g *gateway) keySetStatus() *admin.KeySet {
	rules := g.current.Load()
	if rules.keys.set == nil {
		return nil
	}
	state, jwt := rules.keys.set.State(), rules.policy.Gateway.JWT
	status := &admin.KeySet{Source: jwt.JWKS, Up: state.Err == nil, Keys: state.Keys, Fetched: state.Fetched.UTC()}
	if jwt.JWKSIsURL() {
		status.Source = secreturl.Redact(jwt.JWKS)
	}
	if state.Err != nil {
		status.Error = state.Err.Error()
	}
	return status
}

func (g *gateway) registerMetrics() {
	factory := promauto.With(g.Metrics)
	counter := func(name, help string, labels prometheus.Labels, read func() int64) {
		factory.NewCounterFunc(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(read()) })
	}
	gauge := func(name, help string, labels prometheus.Labels, read func() int64) {
		factory.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels}, func() float64 { return float64(read()) })
	}
	for entry := range g.addresses() {
		for outcome, total := range g.counts.requests[entry].byOutcome {
			labels := prometheus.Labels{"entry": string(entry), "outcome": string(outcome)}
			counter("weir_gateway_requests_total", "Requests to the gateway, by how they came in and what became of them.", labels, total.Load)
		}
	}
	for entry, listener := range g.listeners {
		labels := prometheus.Labels{"entry": string(entry)}
		gauge("weir_gateway_connections", "Open connections of clients.", labels, listener.OpenConnections)
		counter("weir_gateway_connections_dropped_total", "Connections closed at once because too many were open.", labels, listener.DroppedConnections)
	}
	counter("weir_gateway_unanswered_total", "Checks and lease renewals that no limiter answered.", nil, g.counts.unanswered.Load)
	counter("weir_gateway_tokens_rejected_total", "Requests whose token did not verify.", nil, g.counts.rejectedTokens.Load)
	for field, total := range g.counts.unfilledClaims {
		counter("weir_gateway_claims_missing_total", "Verified tokens whose claim for a field is missing, or names no tier.", prometheus.Labels{"field": field}, total.Load)
	}
	gauge("weir_gateway_jwks_up", "0 while the policy's key set cannot be read.", nil, func() int64 {
		if status := g.keySetStatus(); status != nil && !status.Up {
			return 0
		}
		return 1
	})
	if g.Proxy != "" {
		counter("weir_gateway_upstream_failures_total", "Requests that the app behind the proxy did not answer.", nil, func() int64 { return g.upstreamStatus().Failures })
		gauge("weir_gateway_streams", "Streams and WebSockets that are open through the proxy.", nil, func() int64 { return g.upstreamStatus().Streams })
	}
}

// warnings logs each message at most once a minute, since clients can cause most of them at will.
type warnings struct {
	log *zap.Logger
	// throttles holds a *rate.Sometimes for each message. There are only a few.
	throttles sync.Map
}

func newWarnings(log *zap.Logger) *warnings { return &warnings{log: log} }

func (w *warnings) warn(message string, fields ...zap.Field) {
	throttle, _ := w.throttles.LoadOrStore(message, &rate.Sometimes{Interval: time.Minute})
	throttle.(*rate.Sometimes).Do(func() { w.log.Warn(message, fields...) })
}
