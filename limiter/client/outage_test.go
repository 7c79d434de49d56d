package client_test

import (
	"context"
	"errors"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

func answerWith(t *testing.T, reply string) *nats.Conn {
	nc := testenv.StartNATS(t).Connect()
	_, err := nc.Subscribe(subjects.Prefix+">", func(msg *nats.Msg) {
		if reply != "" {
			_ = msg.Respond([]byte(reply))
		}
	})
	testenv.Must(t, err)
	return nc
}

func TestWithoutWeirTheClientDecidesAndSaysSo(t *testing.T) {
	t.Parallel()
	outages := map[string]func(*testing.T) *nats.Conn{
		"no replica":      func(t *testing.T) *nats.Conn { return testenv.StartNATS(t).Connect() },
		"a hung replica":  func(t *testing.T) *nats.Conn { return answerWith(t, "") },
		"a foreign reply": func(t *testing.T) *nats.Conn { return answerWith(t, `{"stream":"ALL","seq":1}`) },
		"unavailable":     func(t *testing.T) *nats.Conn { return answerWith(t, `{"error":{"code":"unavailable"}}`) },
		"NATS is down": func(t *testing.T) *nats.Conn {
			broker := testenv.StartNATS(t)
			defer broker.Stop()
			return broker.Connect()
		},
	}
	for name, start := range outages {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			nc := start(t)
			for closed, reason := range map[bool]subjects.Reason{false: "", true: subjects.StoreUnavailable} {
				var told atomic.Int64
				weir := newClient(t, nc, client.Config{Timeout: 50 * time.Millisecond, FailClosed: closed, OnUnreachable: func(err error) {
					if errors.Is(err, client.ErrUnreachable) {
						told.Add(1)
					}
				}})
				var callers sync.WaitGroup
				for range 20 {
					for _, ask := range []func(context.Context, subjects.Check) (subjects.Decision, error){weir.Check, weir.Peek} {
						callers.Go(func() {
							d, err := ask(t.Context(), subjects.Check{Resource: "r", Headers: true})
							if err != nil || d.Allowed == closed || d.Reason != reason || !d.Degraded || d.Headers["X-RateLimit-Resource"] != "r" {
								t.Errorf("failing closed=%v: got %+v, %v", closed, d, err)
							}
						})
					}
				}
				callers.Wait()
				_, err := weir.Check(t.Context(), subjects.Check{Resource: "r", IP: "not an address"})
				wantCode(t, err, subjects.BadRequest)
				if told.Load() != 40 {
					t.Errorf("told of %d outages, want 40", told.Load())
				}
			}
		})
	}
}

func TestAStalledSocketHoldsNoCallerPastTheTimeOut(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartNATS(t).Address)
	nc, err := nats.Connect(link.Address, nats.FlusherTimeout(time.Hour))
	testenv.Must(t, err)
	defer nc.Close()
	link.Stall()
	defer link.Resume()
	var published atomic.Int64
	go func() {
		for range 64 {
			_ = nc.Publish("filler", make([]byte, 1<<20))
			published.Add(1)
		}
	}()
	weir := newClient(t, nc, client.Config{Timeout: 100 * time.Millisecond, OnUnreachable: func(error) {}})
	// The last round runs wholly while the publisher is stuck, holding the connection's lock.
	for before := int64(-1); before != published.Load(); {
		before = published.Load()
		checked, _ := weir.Check(t.Context(), subjects.Check{Resource: "r"})
		peeked, _ := weir.Peek(t.Context(), subjects.Check{Resource: "r"})
		if !checked.Degraded || !peeked.Degraded {
			t.Fatalf("got %+v and %+v", checked, peeked)
		}
	}
}

func TestChecksDecidedDuringAnOutageAreNotChargedAfterIt(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	nc := broker.Connect()
	service := startFakeWeir(t, nc)
	broker.Stop()
	testenv.Eventually(t, "the disconnection", nc.IsReconnecting)
	weir := newClient(t, nc, longTimeout)
	if d, err := weir.Check(t.Context(), subjects.Check{Resource: "during"}); err != nil || !d.Degraded {
		t.Fatalf("got %+v, %v", d, err)
	}
	broker.Start()
	testenv.Eventually(t, "the reconnection", nc.IsConnected)
	expectAllowed(t, weir, subjects.Check{Resource: "after"})
	if service.checks.Load() != 1 {
		t.Errorf("%d checks arrived, want only the later one", service.checks.Load())
	}
}

func TestOverloadNeverFailsOpen(t *testing.T) {
	t.Parallel()
	weir := newClient(t, answerWith(t, `{"allowed":false,"reason":"overloaded"}`), longTimeout)
	if d, err := weir.Check(t.Context(), subjects.Check{Resource: "r"}); err != nil || d.Allowed || d.Reason != subjects.Overloaded {
		t.Errorf("got %+v, %v", d, err)
	}
}

func TestTheCallersOwnDeadlineIsAnError(t *testing.T) {
	t.Parallel()
	weir := newClient(t, answerWith(t, ""), longTimeout)
	for _, ask := range []func(context.Context, subjects.Check) (subjects.Decision, error){weir.Check, weir.Peek, weir.Wait} {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		if d, err := ask(ctx, subjects.Check{Resource: "r"}); d.Allowed || !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %+v, %v", d, err)
		}
		cancel()
	}
}

func TestABroadcastNeverFailsOpen(t *testing.T) {
	t.Parallel()
	weir := newClient(t, testenv.StartNATS(t).Connect(), longTimeout)
	d, err := weir.Broadcast(t.Context(), subjects.Broadcast{Check: subjects.Check{Tenant: "t"}, Recipients: []string{"a"}})
	if d.Allowed || !errors.Is(err, client.ErrUnreachable) {
		t.Errorf("got %+v, %v", d, err)
	}
}

func TestBadSettingsAreNamed(t *testing.T) {
	for field, cfg := range map[string]client.Config{"Timeout": {Timeout: 500}, "Attempts": {Attempts: -1}} {
		if _, err := client.New(new(nats.Conn), cfg); err == nil || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: got %v", field, err)
		}
	}
}

func TestCallersImportNeitherRedisNorTheNATSServer(t *testing.T) {
	t.Parallel()
	output, err := exec.Command("go", "list", "-deps", ".", "../httplimit", "../mcplimit", "../../outbound/webhook").CombinedOutput()
	if err != nil || !strings.Contains(string(output), "github.com/nats-io/nats.go\n") {
		t.Fatalf("go list: %v\n%s", err, output)
	}
	for _, heavy := range []string{"redis", "nats-server", "prometheus", "mongo", "otel/sdk", "otel/exporters", "grpc"} {
		if strings.Contains(string(output), heavy) {
			t.Errorf("callers import %s", heavy)
		}
	}
}
