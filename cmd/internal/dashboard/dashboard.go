// Package dashboard serves a read-only page about the whole deployment. It learns everything by the
// admin requests that the roles answer over NATS.
package dashboard

import (
	"cmp"
	"context"
	"embed"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/problems"
	"github.com/weir/weir/subjects"
)

//go:embed index.html assets
var files embed.FS

// How often each role is asked at most, however many pages are open.
const (
	// cheapInterval is a little under the 2 s between a page's requests, so that each gets a new answer.
	cheapInterval = 1500 * time.Millisecond
	// costlyInterval is for answers that take a role some work.
	costlyInterval = 5 * time.Second
	// hitsInterval is for a search of the audit log, and reportInterval for one of the history of use,
	// which reads the records of all tenants.
	hitsInterval   = 10 * time.Second
	reportInterval = 5 * time.Minute
	// idleInterval is how often the limiters are asked while no page is open. Nobody else is asked then.
	idleInterval = 10 * time.Second
)

// Config configures a [Dashboard].
type Config struct {
	// NATS must be the dashboard's own connection, because it takes over the connection's error handler.
	NATS *nats.Conn
	// CommandNATS is the --nats that the page adds to the commands that it offers. It is empty if they
	// need none, and must hold no secret.
	CommandNATS string
	// Domain is that of JetStream, which is read only while no outbound role answers.
	Domain string
	// ReplicaWait is how long replicas have to answer a poll. Their number is unknown, so a poll always lasts this long.
	ReplicaWait time.Duration
	// Token, if set, must come with every request.
	Token string
	// Loopback says that only this machine can connect, which makes the token optional.
	Loopback bool
}

// Dashboard is the page and its API.
type Dashboard struct {
	nc          *nats.Conn
	denials     *denials
	access      access
	js          jetstream.JetStream
	natsFlag    string
	replicaWait time.Duration
	// opened is closed when the first page is served.
	opened  chan struct{}
	history *history
	// now is the clock of the history.
	now func() time.Time
	// explaining holds a place for each explanation under way.
	explaining chan struct{}

	// These are about the whole deployment.
	replicas  *cachedAnswer[[]replica]
	roster    *cachedAnswer[admin.Roster]
	gateways  *cachedAnswer[[]admin.GatewayStatus]
	alerts    *cachedAnswer[admin.AlertStatus]
	webhooks  *cachedAnswer[webhooks]
	changes   *cachedAnswer[changeIndex]
	cooldowns *cachedAnswer[cooldownList]
	policy    *cachedAnswer[admin.PolicyPage]
	stranded  *cachedAnswer[[]admin.Bucket]
	spend     *cachedAnswer[usageHistory]
	keyNames  *cachedAnswer[map[string]string]

	// These are about whatever has been searched for.
	calls           *cachedAnswers[admin.CallsRequest, judgedCalls]
	keys            *cachedAnswers[subject, admin.Keys]
	usageHistory    *cachedAnswers[subject, usageHistory]
	hits            *cachedAnswers[subject, recentHits]
	tenantWebhooks  *cachedAnswers[string, tenantWebhooks]
	webhookStatuses *cachedAnswers[subjects.WebhookRef, webhookStatuses]
}

// New makes a dashboard, which asks nothing more once ctx has ended.
func New(ctx context.Context, cfg Config) *Dashboard {
	d := &Dashboard{
		nc: cfg.NATS, denials: watchDenials(cfg.NATS), js: streams.New(cfg.NATS, cfg.Domain, streams.Budget{}),
		replicaWait: cmp.Or(cfg.ReplicaWait, defaultReplicaWait), opened: make(chan struct{}),
		access:  access{token: strings.TrimSpace(cfg.Token), loopback: cfg.Loopback},
		history: newHistory(), now: time.Now, explaining: make(chan struct{}, maxExplaining),
	}
	if cfg.CommandNATS != "" {
		d.natsFlag = admin.Flag("--nats", cfg.CommandNATS)
	}
	d.replicas = newCachedAnswer(ctx, d.nc, cheapInterval, d.askReplicas)
	d.roster = newCachedAnswer(ctx, d.nc, cheapInterval, d.askRoster)
	d.gateways = newCachedAnswer(ctx, d.nc, cheapInterval, d.askGateways)
	d.alerts = newCachedAnswer(ctx, d.nc, cheapInterval, d.askAlerts)
	d.webhooks = newCachedAnswer(ctx, d.nc, costlyInterval, d.askWebhooks)
	d.changes = newCachedAnswer(ctx, d.nc, costlyInterval, d.askChanges)
	d.cooldowns = newCachedAnswer(ctx, d.nc, costlyInterval, d.askCooldowns)
	d.policy = newCachedAnswer(ctx, d.nc, costlyInterval, d.askPolicy)
	d.stranded = newCachedAnswer(ctx, d.nc, costlyInterval, d.askStranded)
	d.spend = newCachedAnswer(ctx, d.nc, time.Minute, func(ctx context.Context) (usageHistory, error) { return d.askUsageHistory(ctx, everyone) })
	d.keyNames = newCachedAnswer(ctx, d.nc, costlyInterval, d.askKeyNames)

	d.calls = newCachedAnswers(ctx, d.nc, cheapInterval, d.askCalls)
	d.keys = newCachedAnswers(ctx, d.nc, costlyInterval, d.askKeys)
	d.usageHistory = newCachedAnswers(ctx, d.nc, reportInterval, d.askUsageHistory)
	d.hits = newCachedAnswers(ctx, d.nc, hitsInterval, d.askHits)
	d.tenantWebhooks = newCachedAnswers(ctx, d.nc, costlyInterval, d.askTenantWebhooks)
	d.webhookStatuses = newCachedAnswers(ctx, d.nc, costlyInterval, d.askWebhookStatuses)
	return d
}

// Off says that the dashboard needs a token and has none. It then only says how to set one.
func (d *Dashboard) Off() bool { return d.access.off() }

// Mount adds the dashboard's routes.
func (d *Dashboard) Mount(mux *http.ServeMux) {
	open := sync.OnceFunc(func() {
		d.denials.quiet.Store(false)
		close(d.opened)
	})
	static := http.FileServerFS(files)
	for pattern, handler := range map[string]http.Handler{
		"GET /{$}":           static,
		"GET /assets/{file}": static,
		"GET /api/state":     http.HandlerFunc(d.serveState),
		"GET /api/policy":    http.HandlerFunc(d.servePolicy),
		"GET /api/find":      http.HandlerFunc(d.serveFind),
		"POST /api/explain":  http.NewCrossOriginProtection().Handler(http.HandlerFunc(d.serveExplain)),
	} {
		mux.Handle(pattern, d.access.guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			open()
			handler.ServeHTTP(w, r)
		})))
	}
}

// Record keeps the history of traffic until ctx ends. It begins when a page is first opened, or with eager at
// once, so that the first page opens on a chart. If NATS denies that, it says nothing and waits for a page after all.
func (d *Dashboard) Record(ctx context.Context, eager bool) {
	for tick := time.Tick(idleInterval); ; {
		if !eager || d.Off() {
			select {
			case <-ctx.Done():
				return
			case <-d.opened:
			}
		}
		eager = d.replicas.read(ctx).Trouble != problems.Denied
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
	}
}
