// Package dashboard serves a read-only page about the whole deployment. It learns everything by the
// admin requests that the roles answer over NATS.
package dashboard

import (
	"context"
	"embed"
	"net/http"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

//go:embed index.html assets
var files embed.FS

// How often each role is asked at most, however many pages are open.
const (
	// briskly is a little under the 2 s between a page's requests, so that each finds a new answer.
	briskly = 1500 * time.Millisecond
	// sparingly is for answers that take a role some work.
	sparingly = 5 * time.Second
	// unwatched is how often the limiters are asked while no page is open. Nobody else is asked then.
	unwatched = 10 * time.Second
)

// Config configures a [Dashboard].
type Config struct {
	NATS *nats.Conn
	// Token, if set, must come with every request.
	Token string
	// Loopback says that only this machine can connect, which makes the token optional.
	Loopback bool
}

// Dashboard is the page and its API.
type Dashboard struct {
	nc      *nats.Conn
	access  access
	history *history
	// explaining holds a place for each explanation under way.
	explaining chan struct{}

	replicas *source[[]replica]
	alerts   *source[alertadmin.Status]
	webhooks *source[webhooks]
	changes  *source[changes]
	policy   *source[policy.Document]
}

// New makes a dashboard, which asks nothing more once ctx has ended.
func New(ctx context.Context, cfg Config) *Dashboard {
	d := &Dashboard{
		nc: cfg.NATS, access: access{token: strings.TrimSpace(cfg.Token), loopback: cfg.Loopback},
		history: newHistory(), explaining: make(chan struct{}, maxExplaining),
	}
	d.replicas = newSource(ctx, d.nc, briskly, d.askReplicas)
	d.alerts = newSource(ctx, d.nc, briskly, d.askAlerts)
	d.webhooks = newSource(ctx, d.nc, sparingly, d.askWebhooks)
	d.changes = newSource(ctx, d.nc, sparingly, d.askChanges)
	d.policy = newSource(ctx, d.nc, sparingly, d.askPolicy)
	return d
}

// Off says that the dashboard needs a token and has none. It then only says how to set one.
func (d *Dashboard) Off() bool { return d.access.off() }

// Mount adds the dashboard's routes.
func (d *Dashboard) Mount(mux *http.ServeMux) {
	static := http.FileServerFS(files)
	for pattern, handler := range map[string]http.Handler{
		"GET /{$}":           static,
		"GET /assets/{file}": static,
		"GET /api/state":     http.HandlerFunc(d.serveState),
		"GET /api/policy":    http.HandlerFunc(d.servePolicy),
		"POST /api/explain":  http.NewCrossOriginProtection().Handler(http.HandlerFunc(d.serveExplain)),
	} {
		mux.Handle(pattern, d.access.guard(handler))
	}
}

// Record keeps the history of traffic until ctx ends, so that a page opens on a chart.
func (d *Dashboard) Record(ctx context.Context) {
	for tick := time.Tick(unwatched); ; {
		if !d.Off() {
			d.replicas.read(ctx)
		}
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}
