package outbound_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

const notifications = "WEIR_NOTIFICATIONS"

var coach = subjects.Check{Resource: "broadcast.send", User: "coach", Tenant: "slovan"}

func toFans(id string, fans int) subjects.Broadcast {
	b := subjects.Broadcast{Check: coach, Payload: []byte(`{"text":"goal"}`)}
	b.Check.ID = id
	for len(b.Recipients) < fans {
		b.Recipients = append(b.Recipients, fmt.Sprint("fan", len(b.Recipients)))
	}
	return b
}

// startLimiter starts a limiter whose clock stands still, so that no window moves.
func (s *testbed) startLimiter(cfg limiter.Config) (stop func()) {
	cfg.NATS, cfg.Now = testenv.Connect(s.t, s.url), new(testenv.Clock).Now
	return testenv.Run(s.t, func(ctx context.Context, ready func()) error {
		cfg.Ready = ready
		return limiter.Run(ctx, cfg)
	})
}

func newBroadcastTestbed(t *testing.T) *testbed {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{})
	s.run(outbound.RunBroadcast, outbound.Config{})
	return s
}

// decide sends a request until the limiter has looked at it. It refuses as overloaded whatever a slow machine
// has kept waiting for half a second.
func (s *testbed) decide(subject string, request any) (decision subjects.Decision) {
	s.t.Helper()
	testenv.Eventually(s.t, "a limiter that is not overloaded", func() bool {
		decision = must[subjects.Decision](s, subject, request)
		return decision.Reason != subjects.Overloaded
	})
	return decision
}

func (s *testbed) broadcast(request any) subjects.Decision {
	s.t.Helper()
	return s.decide(subjects.BroadcastSubject, request)
}

// broadcastOnce does not send again after "unavailable".
func (s *testbed) broadcastOnce(request any) (subjects.Decision, error) {
	ctx, cancel := context.WithTimeout(s.t.Context(), testenv.Patience)
	defer cancel()
	for {
		decision, err := rpc.Call[subjects.Decision](ctx, s.nc, subjects.BroadcastSubject, request)
		if decision.Reason != subjects.Overloaded {
			return decision, err
		}
	}
}

func (s *testbed) remaining(check subjects.Check) int64 {
	s.t.Helper()
	return s.decide(subjects.PeekSubject, check).Remaining
}

func (s *testbed) stored(name string) (count int) {
	s.t.Helper()
	testenv.Eventually(s.t, "the stream "+name, func() bool {
		stream, err := s.js.Stream(s.t.Context(), name)
		if err == nil {
			count = int(stream.CachedInfo().State.Msgs)
		}
		return err == nil
	})
	return count
}

// expectNotifications counts them once no fan-out is left.
func (s *testbed) expectNotifications(want int) {
	s.t.Helper()
	testenv.Eventually(s.t, "the fan-outs to end", func() bool { return s.stored("WEIR_BROADCASTS") == 0 })
	expectEqual(s.t, "notifications", s.stored(notifications), want)
}

func (s *testbed) reconfigure(name string, change func(*jetstream.StreamConfig)) {
	s.t.Helper()
	stream, err := s.js.Stream(s.t.Context(), name)
	testenv.Must(s.t, err)
	config := stream.CachedInfo().Config
	change(&config)
	_, err = s.js.UpdateStream(s.t.Context(), config)
	testenv.Must(s.t, err)
}

func TestBroadcastTo500IsChargedOnce(t *testing.T) {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{})
	w := s.run(outbound.RunBroadcast, outbound.Config{})
	b := toFans("b1", 500)
	b.Recipients = append(b.Recipients, "fan7", "fan7")
	before := s.remaining(coach)
	if d := s.broadcast(b); !d.Allowed || d.Duplicate || d.Recipients != 500 || d.Remaining != before-1 {
		t.Fatalf("%+v", d)
	}
	s.expectNotifications(500)
	var got []string
	for _, msg := range s.read(notifications, subjects.NotifyPrefix+"slovan.*", 500) {
		var n subjects.Notification
		testenv.Must(t, json.Unmarshal(msg.Data(), &n))
		expectEqual(t, "notification", n, subjects.Notification{Broadcast: "b1", Tenant: "slovan", Recipient: n.Recipient, Payload: b.Payload})
		expectEqual(t, "subject", msg.Subject(), subjects.Notify("slovan", n.Recipient))
		got = append(got, n.Recipient)
	}
	expectEqual(t, "recipients", got, slices.Sorted(slices.Values(b.Recipients[:500])))
	expectEqual(t, "the publisher's remaining", s.remaining(coach), before-1)
	expectEqual(t, "a fan's remaining", s.remaining(subjects.Check{Resource: "broadcast.send", User: "fan7", Tenant: "slovan"}), before)
	expectEqual(t, "the tenant's remaining", s.remaining(subjects.Check{Resource: "other", Tenant: "slovan"}), 9999)
	testenv.AwaitMetric(t, w.metrics, 1, "weir_broadcasts_total", "admitted")
	testenv.AwaitMetric(t, w.metrics, 500, "weir_notifications_total")
}

func TestBroadcastKeepsIDsAndPayloadAsWritten(t *testing.T) {
	s := newBroadcastTestbed(t)
	const payload = `{ "b": "<é>", "a": 1.50 }`
	testenv.Eventually(t, "a broadcast to two recipients", func() bool {
		msg, err := s.nc.Request(subjects.BroadcastSubject, []byte(
			`{"check": {"resource": "broadcast.send", "user": "coach", "tenant": 7, "id": 1, "cost": 0},
			  "recipients": [12, "12", "a.> *"], "payload": `+payload+`}`), testenv.Patience)
		testenv.Must(t, err)
		return decoded[subjects.Decision](t, msg.Data).Recipients == 2
	})
	s.expectNotifications(2)
	expectEqual(t, "notification", decoded[subjects.Notification](t, s.read(notifications, "ratelimit.v1.notify.7.a=2E=3E=20=2A", 1)[0].Data()),
		subjects.Notification{Broadcast: "1", Tenant: "7", Recipient: "a.> *", Payload: []byte(payload)})
	expectEqual(t, "remaining after a cost of 0", s.remaining(subjects.Check{Resource: "broadcast.send", User: "coach", Tenant: "7"}), 60)
}

func TestRefusedBroadcastSendsNothingAndIsNotRemembered(t *testing.T) {
	s := newBroadcastTestbed(t)
	spend := coach
	spend.Cost, spend.ID = 60, "all"
	s.decide(subjects.CheckSubject, spend)
	if d := s.broadcast(toFans("b1", 3)); d.Allowed || d.Reason != subjects.Limited || d.RetryAfterMS == 0 || d.Recipients != 0 {
		t.Fatalf("%+v", d)
	}
	s.expectNotifications(0)
	must[subjects.Settled](s, subjects.SettleSubject, subjects.Settle{Check: spend, Cost: new(int64)})
	expectEqual(t, "allowed later", s.broadcast(toFans("b1", 3)).Allowed, true)
	s.expectNotifications(3)
}

func TestSameBroadcastIsNeitherChargedNorDeliveredTwice(t *testing.T) {
	s := newBroadcastTestbed(t)
	s.run(outbound.RunBroadcast, outbound.Config{})
	b := toFans("b1", 3)
	b.Payload = []byte(`{"a":1,"b":2}`)
	var racing sync.WaitGroup
	for range 8 {
		racing.Go(func() {
			if d, err := s.broadcastOnce(b); err != nil || !d.Allowed || d.Recipients != 3 {
				t.Errorf("%+v, %v", d, err)
			}
		})
	}
	racing.Wait()
	s.expectNotifications(3)

	s.server.Stop()
	s.server.Start()
	b.Recipients, b.Payload, b.Check.IP = []string{"fan2", "fan0", "fan1", "fan0"}, []byte(`{"b":2,"a":1}`), "192.0.2.7"
	expectEqual(t, "the same, written otherwise, after a NATS restart", s.broadcast(b).Duplicate, true)
	s.expectNotifications(3)
	expectEqual(t, "remaining", s.remaining(coach), 59)

	b.Payload = []byte(`{"a":1,"b":3}`)
	expectEqual(t, "another payload is a duplicate", s.broadcast(b).Duplicate, false)
	b.Recipients = []string{"fan0"}
	expectEqual(t, "other recipients are a duplicate", s.broadcast(b).Duplicate, false)
	s.expectNotifications(7)
	expectEqual(t, "remaining", s.remaining(coach), 57)
}

func TestBroadcastThatTheLimiterForgotIsNotDeliveredTwice(t *testing.T) {
	s := newTestbed(t)
	stop := s.startLimiter(limiter.Config{})
	s.run(outbound.RunBroadcast, outbound.Config{})
	bypassed, counted := toFans("b1", 3), toFans("b2", 3)
	bypassed.Check.Scopes = []string{"bypass_rate_limits"}
	if d := s.broadcast(bypassed); d.Bypass == "" {
		t.Fatalf("%+v", d)
	}
	s.broadcast(counted)
	s.expectNotifications(6)
	stop()
	if _, err := s.broadcastOnce(toFans("b3", 3)); code(err) != subjects.Unavailable || !strings.Contains(err.Error(), "no limiter") {
		t.Errorf("without a limiter: %v", err)
	}
	s.startLimiter(limiter.Config{})
	expectEqual(t, "duplicates", []bool{s.broadcast(bypassed).Duplicate, s.broadcast(counted).Duplicate}, []bool{true, true})
	s.expectNotifications(6)
	expectEqual(t, "remaining", s.remaining(coach), 60)
}

func TestFanOutCutShortIsResumed(t *testing.T) {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{})
	w := s.run(outbound.RunBroadcast, outbound.Config{})
	// The stream takes no more in the middle of a batch, and there the worker dies.
	s.reconfigure(notifications, func(c *jetstream.StreamConfig) { c.MaxMsgs, c.Discard = 1234, jetstream.DiscardNew })
	s.broadcast(toFans("b1", 3000))
	testenv.Eventually(t, "part of the fan-out", func() bool { return s.stored(notifications) == 1234 })
	w.nc.Close()
	w.stop()
	s.reconfigure(notifications, func(c *jetstream.StreamConfig) { c.MaxMsgs = -1 })

	s.run(outbound.RunBroadcast, outbound.Config{})
	s.expectNotifications(3000)
	stream, err := s.js.Stream(t.Context(), notifications)
	testenv.Must(t, err)
	expectEqual(t, "recipients", stream.CachedInfo().State.NumSubjects, 3000)
}

func TestRejectedBroadcastIsRefunded(t *testing.T) {
	s := newBroadcastTestbed(t)
	s.reconfigure("WEIR_BROADCASTS", func(c *jetstream.StreamConfig) { c.MaxBytes = 100 })
	if _, err := s.broadcastOnce(toFans("b1", 50)); code(err) != subjects.Unavailable || !strings.Contains(err.Error(), "given back") {
		t.Fatal(err)
	}
	expectEqual(t, "remaining", s.remaining(coach), 60)
	s.reconfigure("WEIR_BROADCASTS", func(c *jetstream.StreamConfig) { c.MaxBytes = -1 })
	if d := s.broadcast(toFans("b1", 50)); d.Duplicate || d.Remaining != 59 {
		t.Fatalf("%+v", d)
	}
	s.expectNotifications(50)
}

func TestBroadcastOfUnknownOutcomeKeepsItsCharge(t *testing.T) {
	for name, silence := range map[string]func(*jetstream.StreamConfig){
		"stored":     func(c *jetstream.StreamConfig) { c.NoAck = true },
		"not stored": func(c *jetstream.StreamConfig) { c.Subjects = []string{"elsewhere"} },
	} {
		t.Run(name, func(t *testing.T) {
			s := newBroadcastTestbed(t)
			const jobs = "ratelimit.v1.internal.broadcast.job.*"
			_, err := s.nc.Subscribe(jobs, func(*nats.Msg) {}) // With a listener, silence is no "no responders".
			testenv.Must(t, err)
			s.reconfigure("WEIR_BROADCASTS", silence)
			if _, err := s.broadcastOnce(toFans("b1", 50)); code(err) != subjects.Unavailable || !strings.Contains(err.Error(), "send it again") {
				t.Fatal(err)
			}
			expectEqual(t, "remaining", s.remaining(coach), 59)
			s.reconfigure("WEIR_BROADCASTS", func(c *jetstream.StreamConfig) { c.NoAck, c.Subjects = false, []string{jobs} })
			resent := s.broadcast(toFans("b1", 50))
			expectEqual(t, "allowed, duplicate", []bool{resent.Allowed, resent.Duplicate}, []bool{true, name == "stored"})
			s.expectNotifications(50)
			expectEqual(t, "remaining", s.remaining(coach), 59)
		})
	}
}

func TestBroadcastWaitsOutALeakyBucketsDelay(t *testing.T) {
	s := newTestbed(t)
	s.startLimiter(limiter.Config{Env: role.Env{Policy: []byte("rules: [{name: spaced, per: [tenant], limit: 30/minute, algorithm: leaky_bucket, queue: 5}]")}})
	s.run(outbound.RunBroadcast, outbound.Config{})
	s.broadcast(toFans("b1", 1))
	sent := time.Now()
	expectEqual(t, "delay", s.broadcast(toFans("b2", 1)).DelayMS, 2000)
	s.expectNotifications(2)
	if waited := time.Since(sent); waited < 2*time.Second {
		t.Errorf("it went out after %v", waited)
	}
}

func TestBroadcastsWorkAfterNATSComesBackEmpty(t *testing.T) {
	s := newBroadcastTestbed(t)
	s.broadcast(toFans("b1", 5))
	s.expectNotifications(5)
	s.server.RestartEmpty()
	s.expectNotifications(0) // Readers get their stream back without a broadcast.
	expectEqual(t, "allowed", s.broadcast(toFans("b2", 700)).Allowed, true)
	s.expectNotifications(700)
}

func TestBadBroadcastIsNotCharged(t *testing.T) {
	s := newBroadcastTestbed(t)
	for want, spoil := range map[string]func(*subjects.Broadcast){
		"bad_request: check.id":               func(b *subjects.Broadcast) { b.Check.ID = "" },
		"bad_request: check.tenant":           func(b *subjects.Broadcast) { b.Check.Tenant = "" },
		"bad_request: in the check, resource": func(b *subjects.Broadcast) { b.Check.Resource = "" },
		"bad_request: tier":                   func(b *subjects.Broadcast) { b.Check.Tier = "gold" },
		"bad_request: recipients: name":       func(b *subjects.Broadcast) { b.Recipients = nil },
		"bad_request: recipients[1]":          func(b *subjects.Broadcast) { b.Recipients[1] = "" },
		"bad_request: payload":                func(b *subjects.Broadcast) { b.Payload = nil },
		"too_large: recipients[0]":            func(b *subjects.Broadcast) { b.Recipients[0] = strings.Repeat("x", 129) },
		"too_large: recipients: 10001":        func(b *subjects.Broadcast) { *b = toFans("b", 10_001) },
		"too_large: payload":                  func(b *subjects.Broadcast) { b.Payload = []byte(`"` + strings.Repeat("x", 64<<10) + `"`) },
	} {
		b := toFans("b", 2)
		spoil(&b)
		if _, err := s.broadcastOnce(b); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	expectEqual(t, "remaining", s.remaining(coach), 60)
	s.expectNotifications(0)
}
