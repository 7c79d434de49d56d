package promises

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir/internal/testenv"
)

// The windows are so long that no count changes while the test runs.
const policy = `
extends: platform
rules:
  - {name: fixed, match: {resource: fixed_window}, per: [user], limit: 100/365d, algorithm: fixed_window}
  - {name: sliding, match: {resource: sliding_window}, per: [user], limit: 100/365d, algorithm: sliding_window}
  - {name: log, match: {resource: sliding_log}, per: [user], limit: 100/365d, algorithm: sliding_log}
  - {name: bucket, match: {resource: token_bucket}, per: [user], limit: 100/365d, algorithm: token_bucket}
  - {name: words, match: {resource: write}, per: [user], limit: 5000/365d, unit: words}
  - {name: streams, match: {resource: stream}, per: [user], limit: 1, algorithm: concurrency, ttl: 1h}
  - {name: tries, match: {resource: login}, per: [user], limit: 1/second, algorithm: sliding_log, block: 1h}
outbound:
  allow_networks: [127.0.0.1/32]
alerts:
  token_hits: {above: 2}
`

// planRules use what came with the second formats.
const planRules = `tiers: {pro: {}}
rules:
  - {name: calls, match: {resource: plan}, per: [tenant], limit: {default: 1000/month, pro: 2000/month}, algorithm: fixed_window, meter: true}
  - {name: pages, match: {resource: print}, per: [tenant], limit: 5000/month, unit: pages, algorithm: fixed_window, meter: true}
  - {name: scrape, match: {resource: scrape}, per: [user], limit: 1/365d, cooldown: {after: 3, for: [1h]}}
`

const (
	meteredReservation = `{"resource": "print", "tenant": "acme", "id": "p1", "units": {"pages": 4000}}`
	reservation        = `{"resource": "write", "user": "ada", "id": "w1", "units": {"words": 4000}}`
	stream             = `{"resource": "stream", "user": "ada", "id": "s1"}`
	broadcast          = `{"check": {"resource": "broadcast.send", "user": "ada", "tenant": "slovan", "id": %q}, "recipients": ["bob", "eve"], "payload": 1}`
)

var (
	firstRoles = []string{"audit", "alerts", "limiter", "outbound", "broadcast"}
	roles      = []string{"audit", "alerts", "usage", "limiter", "outbound", "broadcast"}
	algorithms = []string{"fixed_window", "sliding_window", "sliding_log", "token_bucket"}
)

// upgrade is a deployment that goes from a release to this checkout.
type upgrade struct {
	*deployment
	released, current build

	receiver *httptest.Server
	secret   *standardwebhooks.Webhook
	mu       sync.Mutex
	received map[string]bool
}

func TestAnUpgradeKeepsAllThatTheFirstFormatsStored(t *testing.T) {
	u := newUpgrade(t, releases(t)[0], policy)
	old := u.start(u.released, firstRoles...)
	u.store()

	u.replace(old)
	u.expectStoredChanges()
	u.expectStoredCounts()
	u.expectMessagesSentOnce("b2")
	u.expectStoredWebhooks()
}

func TestAnUpgradeKeepsAllThatTheSecondFormatsStoredAndWhatProgramsSee(t *testing.T) {
	t.Setenv("WEIR_SECRETS_KEY", "a key that only this test knows")
	u := newUpgrade(t, releases(t)[1], strings.Replace(policy, "rules:\n", planRules, 1))
	old := u.start(u.released, roles...)
	u.store()
	u.storePlansAndHistories()
	manual := u.released.manual(t)
	before := u.observe(old, manual)

	upgraded := u.replace(old)
	u.expectPlansAndHistories()
	u.sendWebhook("after", "/gone")
	u.operate(u.current, "webhook dead --tenant after", "after")
	u.expectStoredChanges()
	u.expectStoredCounts()
	u.expectMessagesSentOnce("b2")
	after := u.observe(upgraded, manual)
	u.expectStoredWebhooks()
	expectKept(t, "route", before.routes, after.routes)
	expectKept(t, "metric", before.metrics, after.metrics)
	expectKept(t, "reply field", before.fields, after.fields)
}

func TestTheReleasesPolicyFilesStillLoad(t *testing.T) {
	_, current := builds(t)
	for _, released := range releases(t) {
		for _, pattern := range []string{"internal/policy/*/*.yaml", "*/*demo/policy.yaml", "docker/policy/*.yaml"} {
			files, _ := filepath.Glob(filepath.Join(released.source, pattern))
			if len(files) == 0 {
				t.Errorf("%s has no %s", released.source, pattern)
			}
			for _, file := range files {
				run(t, filepath.Dir(file), current.program, "policy", "check", file)
			}
		}
	}
}

func newUpgrade(t *testing.T, released build, policy string) *upgrade {
	_, current := builds(t)
	u := &upgrade{deployment: deploy(t, released, policy), released: released, current: current, received: map[string]bool{}}
	u.receiver = httptest.NewServer(http.HandlerFunc(u.receive))
	t.Cleanup(u.receiver.Close)
	return u
}

// replace takes the steps of an upgrade: it stops the old processes, gives the permissions that this
// checkout asks for, and starts its processes.
func (u *upgrade) replace(old map[string]replica) map[string]replica {
	for _, role := range slices.Backward(roles) {
		if r, ran := old[role]; ran {
			u.stop(r)
		}
	}
	u.startNATS(u.current)
	u.setRedisACL(u.current)
	u.t.Cleanup(func() {
		if denied := u.redis.Client.ACLLog(context.Background(), 10).Val(); len(denied) > 0 {
			u.t.Errorf("the manual's Redis ACL does not allow %s", denied[0].Object)
		}
	})
	return u.start(u.current, roles...)
}

// store has the release write every kind of state that the first formats have.
func (u *upgrade) store() {
	for _, algorithm := range algorithms {
		u.expect("caller", "check", fmt.Sprintf(`{"resource": %q, "user": "ada", "cost": 30}`, algorithm), "remaining", 70.0)
	}
	u.expect("caller", "check", reservation, "remaining", 1000.0)
	u.expect("caller", "lease.acquire", stream, "allowed", true)
	for range 8 {
		u.ask("caller", "check", `{"resource": "login", "user": "mallory", "tenant": "slovan"}`)
	}
	u.expect("caller", "broadcast", fmt.Sprintf(broadcast, "b1"), "recipients", 2.0)

	u.operate(u.released, "tier set sparta premium", "premium")
	u.operate(u.released, "block 192.0.2.0/24", "192.0.2.0/24")
	u.operate(u.released, "alerts", "token_hits")
	u.operate(u.released, "alerts silence subnet_surge --for 1h", "subnet_surge")
	u.operate(u.released, "audit --person mallory", "rate_limited")

	secret, err := standardwebhooks.NewWebhook(regexp.MustCompile(`whsec_\S+`).FindString(u.operate(u.released, "webhook secret paused", "whsec_")))
	testenv.Must(u.t, err)
	u.mu.Lock()
	u.secret = secret
	u.mu.Unlock()
	u.operate(u.released, "limit set paused webhooks 0/minute", "0/minute")
	u.operate(u.released, "webhook send "+u.receiver.URL+"/gone --tenant before --id dead --payload 1", "queued")
	u.operate(u.released, "webhook dead --tenant before", "before")
	u.sendWebhook("paused", "/queued")
	u.operate(u.released, "webhook send "+u.receiver.URL+"/cancelled --tenant paused --id unwanted --payload 1", "queued")
	u.operate(u.released, "webhook queues --tenant paused", "paused")
}

// storePlansAndHistories has the release write what the second formats added.
func (u *upgrade) storePlansAndHistories() {
	u.operate(u.released, "tier set acme pro --cycle-day 17", "17")
	u.operate(u.released, "grant acme calls 500 --id order-1", "500")
	u.expect("caller", "check", `{"resource": "plan", "tenant": "acme", "cost": 700}`, "remaining", 1800.0)
	u.expect("caller", "check", meteredReservation, "remaining", 1000.0)
	u.operate(u.released, "usage report "+aroundToday()+" --rule calls", "700")

	testenv.Eventually(u.t, "a cooldown", func() bool {
		return u.ask("caller", "check", `{"resource": "scrape", "user": "bot"}`)["reason"] == "blocked"
	})
	u.operate(u.released, "cooldown list", "user:bot")

	u.operate(u.released, "webhook send "+u.receiver.URL+"/ --tenant done --id arrived --payload 1", "queued")
	u.operate(u.released, "webhook status arrived --tenant done", "delivered")
}

func (u *upgrade) expectPlansAndHistories() {
	u.operate(u.current, "grant acme calls 500 --id order-1", "500") // A repeat, which must add nothing.
	u.expect("caller", "check", `{"resource": "plan", "tenant": "acme", "cost": 11}`, "remaining", 1789.0)
	u.operate(u.current, "usage --tenant acme", "-16T2") // The 17th begins then in the preset's time zone.
	u.expect("caller", "settle", `{"check": `+meteredReservation+`, "units": {"pages": 1234}}`, "settled", true)
	u.operate(u.current, "usage report "+aroundToday()+" --rule calls", "711")
	u.operate(u.current, "usage report "+aroundToday()+" --rule pages", "1234")

	u.operate(u.current, "cooldown list", "user:bot")
	u.expect("caller", "check", `{"resource": "scrape", "user": "bot"}`, "reason", "blocked")

	u.operate(u.current, "webhook status arrived --tenant done", "delivered")
	u.operate(u.current, "webhook status dead --tenant before", "HTTP 410")
}

// aroundToday returns the flags of a report that covers today in any time zone.
func aroundToday() string {
	day := func(offset int) string { return time.Now().AddDate(0, 0, offset).Format(time.DateOnly) }
	return "--from " + day(-2) + " --to " + day(2)
}

func (u *upgrade) expectStoredCounts() {
	for _, algorithm := range algorithms {
		u.expect("caller", "check", fmt.Sprintf(`{"resource": %q, "user": "ada"}`, algorithm), "remaining", 69.0)
	}
	u.expect("caller", "settle", `{"check": `+reservation+`, "units": {"words": 1500}}`, "settled", true)
	u.expect("caller", "peek", `{"resource": "write", "user": "ada", "units": {"words": 0}}`, "remaining", 3500.0)
	u.expect("caller", "lease.acquire", `{"resource": "stream", "user": "ada", "id": "s2"}`, "allowed", false)
	u.expect("caller", "lease.renew", stream, "held", true)
	u.expect("caller", "check", `{"resource": "login", "user": "mallory"}`, "reason", "blocked")
}

func (u *upgrade) expectStoredChanges() {
	u.expect("caller", "check", `{"resource": "sliding_window", "user": "eve", "tenant": "sparta"}`, "limit", 500.0)
	u.expect("caller", "check", `{"resource": "anything", "ip": "192.0.2.9"}`, "reason", "blocked")
	u.operate(u.current, "alerts", "mallory")
	u.operate(u.current, "alerts", "subnet_surge")
	u.operate(u.current, "audit --person mallory", "rate_limited")
	u.operate(u.current, "audit --action admin", "sparta")
}

// expectMessagesSentOnce repeats the release's broadcast, sends a new one, and counts the notifications.
func (u *upgrade) expectMessagesSentOnce(id string) {
	for range 10 {
		u.expect("caller", "broadcast", fmt.Sprintf(broadcast, "b1"), "duplicate", true)
		u.expect("caller", "broadcast", fmt.Sprintf(broadcast, id), "allowed", true)
	}
	js, err := jetstream.New(u.connect("dispatcher"))
	testenv.Must(u.t, err)
	consumer, err := js.CreateOrUpdateConsumer(u.t.Context(), "WEIR_NOTIFICATIONS", jetstream.ConsumerConfig{Durable: id})
	testenv.Must(u.t, err)
	notifications := map[string]int{}
	for notifications[id] < 2 {
		msg, err := consumer.Next(jetstream.FetchMaxWait(testenv.Patience))
		testenv.Must(u.t, err)
		notifications[regexp.MustCompile(`"broadcast": ?"(\w+)"`).FindStringSubmatch(string(msg.Data()))[1]]++
	}
	if notifications["b1"] != 2 {
		u.t.Errorf("the release's broadcast to two recipients made %d notifications", notifications["b1"])
	}
}

func (u *upgrade) expectStoredWebhooks() {
	u.expect("dispatcher", "webhook.send", fmt.Sprintf(`{"tenant": "paused", "id": "unwanted", "url": %q, "payload": 1}`, u.receiver.URL), "duplicate", true)
	u.operate(u.current, "webhook dead --tenant before", "before")
	u.operate(u.current, "webhook cancel unwanted --tenant paused", "cancelled")
	u.operate(u.current, "limit unset paused webhooks", "")
	u.awaitWebhook("/queued")
	u.operate(u.current, "webhook queues --tenant paused", "No webhooks are waiting")
}

func (u *upgrade) sendWebhook(tenant, path string) {
	u.expect("dispatcher", "webhook.send", fmt.Sprintf(`{"tenant": %q, "url": %q, "payload": 1}`, tenant, u.receiver.URL+path), "duplicate", false)
}

func (u *upgrade) receive(w http.ResponseWriter, r *http.Request) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.received[r.URL.Path] = true
	body, _ := io.ReadAll(r.Body) // A body that was cut short fails the signature's check.
	switch {
	case strings.HasPrefix(r.URL.Path, "/gone"):
		w.WriteHeader(http.StatusGone)
	case r.URL.Path == "/cancelled":
		u.t.Error("a webhook that was cancelled after the upgrade has been sent")
	case r.URL.Path == "/queued":
		if err := u.secret.Verify(body, r.Header); err != nil {
			u.t.Errorf("the webhook that the release queued is not signed with the release's secret: %v", err)
		}
	}
}

func (u *upgrade) awaitWebhook(path string) {
	u.t.Helper()
	testenv.Eventually(u.t, "the webhook to "+path, func() bool {
		u.mu.Lock()
		defer u.mu.Unlock()
		return u.received[path]
	})
}
