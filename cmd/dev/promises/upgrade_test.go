package promises

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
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

const (
	reservation = `{"resource": "write", "user": "ada", "id": "w1", "units": {"words": 4000}}`
	stream      = `{"resource": "stream", "user": "ada", "id": "s1"}`
	broadcast   = `{"check": {"resource": "broadcast.send", "user": "ada", "tenant": "slovan", "id": %q}, "recipients": ["bob", "eve"], "payload": 1}`
)

var (
	roles      = []string{"audit", "alerts", "limiter", "outbound", "broadcast"}
	algorithms = []string{"fixed_window", "sliding_window", "sliding_log", "token_bucket"}
)

// upgrade is a deployment that goes from the release to this checkout, one process at a time.
type upgrade struct {
	*deployment
	released, current build

	receiver *httptest.Server
	secret   *standardwebhooks.Webhook
	mu       sync.Mutex
	received map[string]bool
}

func TestAnUpgradeKeepsAllThatWasStoredAndServesBesideTheRelease(t *testing.T) {
	released, current := builds(t)
	u := &upgrade{deployment: deploy(t, released, policy), released: released, current: current, received: map[string]bool{}}
	u.receiver = httptest.NewServer(http.HandlerFunc(u.receive))
	t.Cleanup(u.receiver.Close)

	old := u.start(released, roles...)
	u.store()
	before := u.observe(old)

	// Only one process may write the audit files, so that role is replaced and not doubled.
	u.stop(old["audit"])
	delete(old, "audit")
	upgraded := u.start(current, roles...)
	u.serveSideBySide()
	for _, r := range old {
		u.stop(r)
	}

	u.expectStoredChanges()
	u.expectStoredCounts()
	u.expectMessagesSentOnce("b3")
	u.sendWebhook("after", "/gone")
	u.operate(current, "webhook dead --tenant after", "after")
	after := u.observe(upgraded)
	u.expectStoredWebhooks()

	expectKept(t, "route", before.routes, after.routes)
	expectKept(t, "metric", before.metrics, after.metrics)
	expectKept(t, "reply field", before.fields, after.fields)
	u.goBack(upgraded)
	if denied := u.redis.Client.ACLLog(t.Context(), 10).Val(); len(denied) > 0 {
		t.Errorf("the release's Redis ACL does not allow %s", denied[0].Object)
	}
}

func TestTheReleasesPolicyFilesStillLoad(t *testing.T) {
	released, current := builds(t)
	for _, file := range []string{
		"internal/policy/testdata/version1.yaml", "internal/policy/presets/platform.yaml", "internal/policy/presets/simple.yaml",
		"internal/demo/policy.yaml", "docker/policy/policy.yaml",
	} {
		run(t, released.source, current.program, "policy", "check", file)
	}
}

// store has the release write every kind of state that it keeps.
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
	u.operate(u.released, "webhook queues --tenant paused", "paused")
}

// serveSideBySide runs while both builds answer, each request going to either.
func (u *upgrade) serveSideBySide() {
	for _, algorithm := range algorithms {
		admitted := 0
		for range 100 {
			if u.ask("caller", "check", fmt.Sprintf(`{"resource": %q, "user": "bob", "tenant": "slovan", "cost": 2}`, algorithm))["allowed"] == true {
				admitted++
			}
		}
		if admitted != 50 {
			u.t.Errorf("%s: the two builds admitted %d checks of cost 2 under a limit of 100", algorithm, admitted)
		}
	}
	for range 20 {
		u.expect("caller", "check", reservation, "duplicate", true)
	}
	u.expectBatchesCountedOnce()
	u.expectCompactChecksCountedOnce()
	u.expectMessagesSentOnce("b2")
	for i := range 20 {
		u.sendWebhook(fmt.Sprint("tenant", i), fmt.Sprint("/beside/", i))
	}
	for i := range 20 {
		u.awaitWebhook(fmt.Sprint("/beside/", i))
	}
	// Each build's commands must work whichever build answers them.
	for i := range 8 {
		for _, b := range []build{u.released, u.current} {
			run(u.t, "", b.program, append([]string{"tier", "set", fmt.Sprint("club", i), "premium"}, u.access("operator")...)...)
			run(u.t, "", b.program, append([]string{"audit", "--tenant", "slovan"}, u.access("operator")...)...)
		}
	}
	u.operate(u.released, "status", "redis")
	u.operate(u.current, "status", "redis")
}

// expectBatchesCountedOnce sends checks with ids through this checkout's client, several times over.
// Whichever build left a receipt, the other must know the repeat by it, and be able to settle it.
func (u *upgrade) expectBatchesCountedOnce() {
	weir, err := client.New(u.connect("caller"), client.Config{Timeout: testenv.Patience})
	testenv.Must(u.t, err)
	const groups, checksInGroup, repeats = 10, 5, 4
	for round := range groups * repeats {
		var callers sync.WaitGroup
		for i := range checksInGroup {
			check := subjects.Check{Resource: "write", User: "cyril", ID: fmt.Sprint(round%groups, "-", i), Units: map[string]int64{"words": 10}}
			callers.Go(func() {
				if d, err := weir.Check(u.t.Context(), check); err != nil || !d.Allowed || d.Degraded || d.Duplicate != (round >= groups) {
					u.t.Errorf("round %d of check %s: %+v, %v", round/groups, check.ID, d, err)
				}
			})
		}
		callers.Wait()
	}
	for group := range groups {
		reserved := fmt.Sprintf(`{"resource": "write", "user": "cyril", "id": "%d-0", "units": {"words": 10}}`, group)
		u.expect("caller", "settle", `{"check": `+reserved+`, "units": {"words": 0}}`, "settled", true)
	}
	u.expect("caller", "peek", `{"resource": "write", "user": "cyril", "units": {"words": 0}}`, "remaining", 4600.0)
}

// expectCompactChecksCountedOnce sends checks that have a compact form, which the release refuses.
// Each client sends compact batches only until its first refusal, so there are several.
func (u *upgrade) expectCompactChecksCountedOnce() {
	const clients, rounds, checksInRound = 4, 6, 4
	check := subjects.Check{Resource: "fixed_window", User: "dora"}
	for range clients {
		weir, err := client.New(u.connect("caller"), client.Config{Timeout: testenv.Patience})
		testenv.Must(u.t, err)
		for range rounds {
			var callers sync.WaitGroup
			for range checksInRound {
				callers.Go(func() {
					if d, err := weir.Check(u.t.Context(), check); err != nil || !d.Allowed || d.Degraded {
						u.t.Errorf("got %+v, %v; want it allowed by Weir", d, err)
					}
				})
			}
			callers.Wait()
		}
	}
	u.expect("caller", "check", `{"resource": "fixed_window", "user": "dora"}`, "remaining", float64(100-clients*rounds*checksInRound-1))
}

// goBack replaces this checkout's processes by the release's, which must go on from what they stored.
func (u *upgrade) goBack(upgraded map[string]replica) {
	u.operate(u.current, "tier set dukla premium", "premium")
	u.operate(u.current, "limit set held webhooks 0/minute", "0/minute")
	u.sendWebhook("held", "/held")
	for _, r := range upgraded {
		u.stop(r)
	}

	old := u.start(u.released, roles...)
	for _, algorithm := range algorithms {
		u.expect("caller", "check", fmt.Sprintf(`{"resource": %q, "user": "ada"}`, algorithm), "remaining", 68.0)
	}
	u.expect("caller", "check", `{"resource": "sliding_window", "user": "eve", "tenant": "dukla"}`, "limit", 500.0)
	u.expectMessagesSentOnce("b4")
	u.operate(u.released, "audit --action admin", "dukla")
	u.operate(u.released, "alerts", "subnet_surge")
	u.operate(u.released, "webhook dead --tenant after", "after")
	u.operate(u.released, "limit unset held webhooks", "")
	u.awaitWebhook("/held")
	for _, r := range old {
		u.stop(r)
	}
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
	for _, b := range []build{u.current, u.released} {
		u.operate(b, "alerts", "mallory")
		u.operate(b, "alerts", "subnet_surge")
		u.operate(b, "audit --person mallory", "rate_limited")
		u.operate(b, "audit --person bob", "rate_limited")
		u.operate(b, "audit --action admin", "sparta")
	}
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
	u.operate(u.current, "webhook send "+u.receiver.URL+"/gone --tenant before --id dead --payload 1", "duplicate")
	u.operate(u.current, "webhook dead --tenant before", "before")
	u.operate(u.current, "limit unset paused webhooks", "")
	u.awaitWebhook("/queued")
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
