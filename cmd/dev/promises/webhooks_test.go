package promises

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// webhookPolicy takes the rate of the default queue.
const webhookPolicy = "outbound: {allow_networks: [127.0.0.1/32], retry: [1s], queues: {webhooks: {rate: %s}}}"

// webhookUpgrade is a deployment of outbound workers, and a receiver that fails the first request for each id.
type webhookUpgrade struct {
	*deployment
	url string

	mu       sync.Mutex
	requests map[string]int
}

func deployForWebhooks(t *testing.T, released build) *webhookUpgrade {
	u := &webhookUpgrade{deployment: deploy(t, released, fmt.Sprintf(webhookPolicy, "0/second")), requests: map[string]int{}}
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		u.mu.Lock()
		defer u.mu.Unlock()
		id := r.Header.Get("Webhook-Id")
		if u.requests[id]++; u.requests[id] == 1 {
			w.WriteHeader(http.StatusConflict) // This status parks no URL.
		}
	}))
	t.Cleanup(receiver.Close)
	u.url = receiver.URL
	return u
}

func (u *webhookUpgrade) send(tenant, id, priority string) {
	u.t.Helper()
	_, err := webhook.Publisher{NATS: u.connect("dispatcher")}.Send(u.t.Context(),
		subjects.Webhook{Tenant: tenant, ID: id, URL: u.url, Body: "x", Priority: priority})
	testenv.Must(u.t, err)
}

// drain lifts the pause, and returns how many requests each id has had once no webhook is left.
func (u *webhookUpgrade) drain(b build) map[string]int {
	u.t.Helper()
	testenv.Must(u.t, os.WriteFile(u.policy, fmt.Appendf(nil, webhookPolicy, "50/second"), 0o600))
	u.operate(b, "webhook queues", "No webhooks are waiting")
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.requests
}

func TestWebhooksThatTheReleaseQueuedAreDeliveredAndCanBeCancelled(t *testing.T) {
	released, current := builds(t)
	u := deployForWebhooks(t, released)
	old := u.start(released, "outbound")["outbound"]
	u.send("a", "cancelled", "")
	u.send("a", "kept", "")
	u.send("a", "urgent", subjects.HighPriority) // The release refuses the field, so the publisher leaves it out.
	u.stop(old)

	u.start(current, "outbound")
	if status := u.operate(current, "webhook status kept --tenant a", "pending"); !strings.Contains(status, "no history") {
		t.Errorf("the status does not say that there is no history:\n%s", status)
	}
	u.operate(current, "webhook cancel cancelled --tenant a", "cancelled cancelled")
	if got, want := fmt.Sprint(u.drain(current)), "map[kept:2 urgent:2]"; got != want {
		t.Errorf("requests by id: %s, want %s", got, want)
	}
	u.operate(current, "webhook status kept --tenant a", "HTTP 409 Conflict")
	u.operate(current, "webhook status cancelled --tenant a --json", `"state":"cancelled"`)
}

func TestAReleasedWorkerBesideANewOneLosesNoWebhook(t *testing.T) {
	const tenants = 24
	released, current := builds(t)
	u := deployForWebhooks(t, released)
	upgraded := u.start(current, "outbound")["outbound"]
	sendToEach := func(round string) {
		for i := range tenants {
			u.send(fmt.Sprint(i), fmt.Sprint(round, "-ordinary-", i), "")
			u.send(fmt.Sprint(i), fmt.Sprint(round, "-high-", i), subjects.HighPriority)
		}
	}
	sendToEach("before")
	old := u.start(released, "outbound")["outbound"]
	testenv.Eventually(t, "both workers to own shards", func() bool {
		_, oldMetrics := u.http(old, "GET /metrics", "")
		_, newMetrics := u.http(upgraded, "GET /metrics", "")
		return !strings.Contains(oldMetrics+newMetrics, "weir_webhook_shards 0\n")
	})
	sendToEach("beside")

	requests := u.drain(current)
	for id, count := range requests {
		if count != 2 {
			t.Errorf("%s had %d requests, want one that failed and one that was delivered", id, count)
		}
	}
	if len(requests) != 4*tenants {
		t.Errorf("%d of %d webhooks arrived", len(requests), 4*tenants)
	}
	for _, r := range []replica{old, upgraded} {
		if _, metrics := u.http(r, "GET /metrics", ""); !strings.Contains(metrics, `result="delivered"`) {
			t.Error("one of the workers delivered nothing, so the two did not share the work")
		}
	}
}
