package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

// guideReceiver answers as the receiver in the dispatcher's guide does.
func guideReceiver(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/old":
		http.Error(w, "this endpoint has moved to /in", http.StatusGone)
	case "/busy":
		w.Header().Set("Retry-After", "3000")
		http.Error(w, "down for maintenance", http.StatusServiceUnavailable)
	case "/escape":
		http.Error(w, "\x1b[2Jforged\nState: delivered", http.StatusGone)
	}
}

func TestTheDispatchersGuideAnswersWhatHappenedToAWebhook(t *testing.T) {
	t.Parallel()
	_, webhook := serveWebhooks(t)
	receiver := httptest.NewServer(http.HandlerFunc(guideReceiver))
	t.Cleanup(receiver.Close)
	guide, err := os.ReadFile("../../docs/guides/webhook-dispatcher.md")
	testenv.Must(t, err)
	_, section, _ := strings.Cut(string(guide), "## What happened to this webhook?")
	section, _, _ = strings.Cut(strings.ReplaceAll(section, "127.0.0.1:9000", receiver.Listener.Addr().String()), "\n## ")

	times := regexp.MustCompile(`\d{4}-\S+Z|\d+ms`)
	normalized := func(text string) string {
		return strings.Join(strings.Fields(times.ReplaceAllString(text, "TIME")), " ")
	}
	steps := regexp.MustCompile("(?m)^\\$ weir webhook (.*)\n([^$`]*)").FindAllStringSubmatch(section, -1)
	if len(steps) < 6 {
		t.Fatalf("the guide has only %d commands", len(steps))
	}
	for _, step := range steps {
		args, want := strings.Fields(strings.ReplaceAll(step[1], "'", "")), normalized(step[2])
		got := webhook(args...)
		// A command that only reads is repeated until the attempts that the guide shows have ended.
		onlyReads := args[0] == "status" || args[0] == "queues"
		for deadline := time.Now().Add(testenv.Patience); onlyReads && normalized(got.out) != want && time.Now().Before(deadline); {
			time.Sleep(50 * time.Millisecond)
			got = webhook(args...)
		}
		if got.code != 0 || normalized(got.out) != want {
			t.Fatalf("weir webhook %s printed:\n%s%s\nThe guide shows:\n%s", step[1], got.out, got.err, step[2])
		}
	}
	webhook("cancel", "goal-1", "--tenant", "slovan").expect(t, exitRefused, "already delivered")
	webhook("status", "goal-1", "--tenant", "sparta").expect(t, exitError, "no such webhook")
}

func TestAReceiversTextStaysTextAndParkingIsExplained(t *testing.T) {
	t.Parallel()
	_, webhook := serveWebhooks(t, "--secrets-key", "a key that is only for tests")
	receiver := httptest.NewServer(http.HandlerFunc(guideReceiver))
	t.Cleanup(receiver.Close)
	await := func(piece string, args ...string) (got outcome) {
		t.Helper()
		testenv.Eventually(t, piece, func() bool {
			got = webhook(args...)
			return strings.Contains(got.out, piece)
		})
		return got
	}
	for _, tenant := range []string{"a", "b"} {
		webhook("send", receiver.URL+"/escape", "--tenant", tenant, "--id", "m", "--body", "x", "--priority", "high").expect(t, 0)
	}
	for _, args := range [][]string{{"status", "m", "--tenant", "a"}, {"dead"}} {
		if out := await("forged", args...).out; strings.Contains(out, "\x1b") || strings.Contains(out, "\nState: delivered") {
			t.Errorf("%s printed %q", args[0], out)
		}
	}
	webhook("status", "m").expect(t, exitError, "--tenant: a, b")
	webhook("encrypt-secrets").expect(t, 0, "Encrypted 0")

	webhook("send", receiver.URL+"/busy", "--tenant", "c", "--body", "x", "-n", "10").expect(t, 0)
	await("parked until at least", "queues").expect(t, 0, "asked for a wait (HTTP 503 Service Unavailable)", " parked\n")
}

func TestBlockingATenantSaysHowToPauseItsWebhooks(t *testing.T) {
	t.Parallel()
	nats := serve(t, app.Host{}, "--roles=limiter").NATS
	weir(t, "block", "tenant:o'hara", "--nats", nats).expect(t, 0, "does not stop this tenant's webhooks", `weir limit set 'o'\''hara' webhooks 0/minute`)
	weir(t, "limit", "set", "o'hara", "webhooks", "0/minute", "--nats", nats).expect(t, 0)
	if got := weir(t, "block", "user:ada", "--nats", nats); got.code != 0 || got.err != "" {
		t.Errorf("blocking a user printed %q", got.err)
	}
}
