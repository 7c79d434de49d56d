package consumers_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
)

// secretPath stands for the part of a webhook's URL that must never be logged.
const secretPath = "/services/s3cr3t"

// limits is what a service demands of a post, given the time since the one before.
type limits func(body []byte, gap time.Duration) error

func acceptAny([]byte, time.Duration) error { return nil }

// receiver stands in for an on-call service, on loopback. A post that breaks its limits fails the test.
type receiver struct {
	t      *testing.T
	url    string
	limits limits

	mu       sync.Mutex
	failure  http.HandlerFunc
	attempts []time.Time
	accepted []string
}

func startReceiver(t *testing.T, limits limits) *receiver {
	r := &receiver{t: t, limits: limits}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)
	r.url = server.URL + secretPath
	return r
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	r.mu.Lock()
	gap := time.Hour
	if len(r.attempts) > 0 {
		gap = time.Since(r.attempts[len(r.attempts)-1])
	}
	r.attempts = append(r.attempts, time.Now())
	failure, broken := r.failure, r.limits(body, gap)
	if request.Method != http.MethodPost || request.URL.Path != secretPath || request.Header.Get("Content-Type") != "application/json" {
		broken = errors.New("not JSON posted to the given URL")
	}
	if failure == nil && broken == nil {
		r.accepted = append(r.accepted, string(body))
	}
	r.mu.Unlock()

	switch {
	case broken != nil:
		r.t.Errorf("%v: %s", broken, body)
		w.WriteHeader(http.StatusBadRequest)
	case failure != nil:
		failure(w, request)
	default:
		w.WriteHeader(http.StatusAccepted)
	}
}

func (r *receiver) target() alerts.Target { return alerts.Target{URL: r.url} }

// fail answers every post with the handler. Nil mends the receiver.
func (r *receiver) fail(with http.HandlerFunc) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.failure = with
}

func answer(status int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }
}

func (r *receiver) bodies() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.accepted)
}

func (r *receiver) await(posts int) []string {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(posts, " posts"), func() bool { return len(r.bodies()) >= posts })
	return r.bodies()
}

func (r *receiver) awaitAttempts(count int) (times []time.Time) {
	r.t.Helper()
	testenv.Eventually(r.t, fmt.Sprint(count, " attempts"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		times = slices.Clone(r.attempts)
		return len(times) >= count
	})
	return times
}

func (r *receiver) alerts() []admin.Alert {
	var alerts []admin.Alert
	testenv.Must(r.t, json.Unmarshal([]byte("["+strings.Join(r.bodies(), ",")+"]"), &alerts))
	return alerts
}

const routingKey = "0123456789abcdef0123456789abcdef"

type pagerDutyEvent struct {
	RoutingKey string `json:"routing_key"`
	Action     string `json:"event_action"`
	DedupKey   string `json:"dedup_key"`
	Payload    struct{ Summary, Source, Severity string }
}

// pagerDutyLimits are those of Events API v2. Its 120 calls a minute are taken strictly, as one in half a second.
func pagerDutyLimits(body []byte, gap time.Duration) error {
	var event pagerDutyEvent
	err := json.Unmarshal(body, &event)
	switch payload := event.Payload; {
	case err != nil:
		return err
	case gap < time.Minute/120:
		return errors.New("too fast")
	case len(body) > 512<<10 || event.RoutingKey != routingKey || event.DedupKey == "" || len(event.DedupKey) > 255:
		return errors.New("wrong size, routing_key or dedup_key")
	case event.Action == "resolve":
		return nil
	case event.Action != "trigger" || payload.Source == "" || payload.Summary == "" || len(payload.Summary) > 1024:
		return errors.New("wrong event_action, source or summary")
	case !slices.Contains([]string{"critical", "error", "warning", "info"}, payload.Severity):
		return errors.New("unknown severity")
	}
	return nil
}

// slackLimits are those of an incoming webhook. Any angle bracket is a mention or a link.
func slackLimits(body []byte, gap time.Duration) error {
	var message struct{ Text string }
	err := json.Unmarshal(body, &message)
	switch {
	case err != nil:
		return err
	case gap < time.Second:
		return errors.New("too fast")
	case message.Text == "" || len(message.Text) > 4000:
		return errors.New("no text, or too much")
	case strings.ContainsAny(message.Text, "<>"):
		return errors.New("unescaped text")
	}
	return nil
}

// httpServer returns the address of a server on loopback.
func httpServer(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.Listener.Addr().String()
}
