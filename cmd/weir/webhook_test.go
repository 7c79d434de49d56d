package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

// serveWebhooks runs the outbound role with loopback allowed, and returns a way to run `weir webhook`.
func serveWebhooks(t *testing.T, flags ...string) (app.Addresses, func(args ...string) outcome) {
	policyFile := filepath.Join(t.TempDir(), "policy.yaml")
	testenv.Must(t, os.WriteFile(policyFile, []byte(`
extends: platform
outbound:
  allow_networks: [127.0.0.1]
  queues: {hourly: {rate: 1/hour}}
`), 0o600))
	addresses := serve(t, app.Host{}, append(flags, "--roles=outbound", "--policy", policyFile)...)
	return addresses, func(args ...string) outcome {
		return weir(t, append(append([]string{"webhook"}, args...), "--nats", addresses.NATS)...)
	}
}

func TestWebhookCommands(t *testing.T) {
	t.Parallel()
	_, webhook := serveWebhooks(t)
	requests := make(chan string, 10)
	var gone atomic.Bool
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if gone.Load() {
			w.WriteHeader(http.StatusGone)
		}
		body, _ := io.ReadAll(r.Body)
		requests <- r.Header.Get("X-Kind") + "|" + string(body)
	}))
	t.Cleanup(receiver.Close)
	await := func(piece string, args ...string) {
		t.Helper()
		testenv.Eventually(t, piece, func() bool { return strings.Contains(strings.Join(strings.Fields(webhook(args...).out), " "), piece) })
	}
	expectRequest := func(want string) {
		t.Helper()
		testenv.Eventually(t, "a request", func() bool { return len(requests) > 0 })
		if got := <-requests; got != want {
			t.Errorf("the receiver got %q, want %q", got, want)
		}
	}

	webhook("queues").expect(t, 0, "No webhooks are waiting")
	gone.Store(true)
	send := []string{"send", receiver.URL, "--tenant", "slovan", "--id", "m1", "--payload", `{"a": "<b>"}`, "--header", "x-kind: goal, late"}
	webhook(send...).expect(t, 0, "queued m1")
	webhook(append(send, "--json")...).expect(t, 0, `{"id":"m1","duplicate":true}`)
	expectRequest(`goal, late|{"a": "<b>"}`)
	await("1 final_status HTTP 410 Gone", "dead", "--tenant", "slovan")
	webhook("send", receiver.URL, "--tenant", "slovan", "--id", "m0", "--body", "later").expect(t, 0)
	expectRequest("|later")
	await("m0", "dead")
	if first := webhook("dead", "--limit=1").out; !strings.Contains(first, "m1") || strings.Contains(first, "m0") {
		t.Errorf("the oldest dead letter is:\n%s", first)
	}
	gone.Store(false)
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests <- "elsewhere" }))
	t.Cleanup(elsewhere.Close)
	webhook("redeliver", "m0", "--tenant", "slovan", "--url", elsewhere.URL).expect(t, 0)
	expectRequest("elsewhere")
	webhook("replay").expect(t, exitError, "--all")
	webhook("replay", "--id", "m2").expect(t, exitError, `no dead letter has the id "m2"`)
	webhook("replay", "--id", "m1").expect(t, 0, "Replayed 1")
	expectRequest(`goal, late|{"a": "<b>"}`)
	webhook("dead").expect(t, 0, "No dead letters")

	file := filepath.Join(t.TempDir(), "body")
	testenv.Must(t, os.WriteFile(file, []byte("a\r\nb\n"), 0o600))
	webhook("send", receiver.URL, "--tenant", "slovan", "--queue", "Hourly", "--file", file, "-n", "4", "--ttl", "1 day").expect(t, 0, "queued msg_")
	expectRequest("|a\r\nb\n")
	await("hourly slovan 3 0 0 1/hour", "queues")
	webhook("queues", "--queue", "hourly").expect(t, 0, "DRAINS IN", " 3h")
	webhook("purge", "--tenant", "slovan").expect(t, exitError, "--backlog")
	webhook("purge", "--backlog").expect(t, exitError, "--all")
	webhook("purge", "--queue", "hourly", "--backlog").expect(t, 0, "Deleted 3 pending")
}

func TestWebhookSecretsAndWrongSends(t *testing.T) {
	t.Parallel()
	_, webhook := serveWebhooks(t)
	secret := webhook("secret", "slovan")
	secret.expect(t, 0, "whsec_")
	webhook("secret", "slovan").expect(t, 0, secret.out)
	rotated := webhook("secret", "slovan", "--rotate", "--grace", "1h")
	if rotated.expect(t, 0, "whsec_", "also signs until"); rotated.out == secret.out {
		t.Error("the secret did not change")
	}

	const url = "https://hooks.example/in"
	webhook("send", url, "--tenant", "a").expect(t, exitError, "--payload")
	webhook("send", url, "--tenant", "a", "--payload", "{").expect(t, exitError, "not valid JSON")
	webhook("send", url, "--tenant", "a", "--body", "x", "-H", "Host: b").expect(t, exitError, "Host is set by Weir")
}

func TestStalledLinkFailsReadinessAndTheBacklogDrainsAfterwards(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartNATS(t).Address)
	addresses, webhook := serveWebhooks(t, "--nats", "nats://"+link.Address)
	var delivered atomic.Int64
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { delivered.Add(1) }))
	t.Cleanup(receiver.Close)
	awaitReadiness := func(want int) {
		t.Helper()
		testenv.Eventually(t, "/ready to answer "+http.StatusText(want), func() bool {
			response, err := http.Get(addresses.HTTP + "/ready")
			testenv.Must(t, err)
			defer response.Body.Close()
			return response.StatusCode == want
		})
	}

	webhook("send", receiver.URL, "--tenant", "a", "--body", "x", "-n", "8").expect(t, 0)
	link.Stall()
	awaitReadiness(http.StatusServiceUnavailable)
	link.Resume()
	awaitReadiness(http.StatusOK)
	testenv.Eventually(t, "the backlog to drain", func() bool { return strings.Contains(webhook("queues").out, "No webhooks") })
	if delivered.Load() != 8 {
		t.Errorf("%d requests for 8 webhooks", delivered.Load())
	}
}
