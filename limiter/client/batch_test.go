package client_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// fakeWeir stands in for Weir where a test has to hold replies back. It allows each check under its own resource.
type fakeWeir struct {
	messages, checks atomic.Int64
	held             sync.RWMutex // replies wait while a test has it locked
}

func startFakeWeir(t testing.TB, nc *nats.Conn) *fakeWeir {
	f := new(fakeWeir)
	_, err := nc.Subscribe(subjects.Prefix+"*", func(msg *nats.Msg) {
		requests, reply := [][]byte{msg.Data}, []byte(nil)
		if msg.Subject == subjects.BatchSubject {
			requests, _ = compact.Parts(msg.Data, subjects.MaxBatch)
			reply = compact.StartList(nil)
		}
		for _, request := range requests {
			var asked subjects.Check
			if _, ok := compact.ReadCheck(request, &asked); !ok {
				if err := json.Unmarshal(request, &asked); err != nil {
					t.Error(err)
				}
			}
			decision, _ := json.Marshal(subjects.Decision{Allowed: true, Resource: asked.Resource})
			if msg.Subject == subjects.BatchSubject {
				reply = compact.AppendPart(reply, decision)
			} else {
				reply = decision
			}
		}
		f.messages.Add(1)
		f.checks.Add(int64(len(requests)))
		go func() {
			f.held.RLock()
			defer f.held.RUnlock()
			_ = msg.Respond(reply)
		}()
	})
	testenv.Must(t, errors.Join(err, nc.Flush()))
	return f
}

// fillBatchesInFlight holds replies back, and sends lone checks until the next would have to wait.
func (f *fakeWeir) fillBatchesInFlight(t *testing.T, weir *client.Client, callers *sync.WaitGroup) (release func()) {
	f.held.Lock()
	for sent := range int64(client.BatchesInFlight) {
		callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: "lone"}) })
		testenv.Eventually(t, "a lone check to leave", func() bool { return f.messages.Load() > sent })
	}
	return f.held.Unlock
}

func newClient(t testing.TB, nc *nats.Conn, cfg client.Config) *client.Client {
	t.Helper()
	weir, err := client.New(nc, cfg)
	testenv.Must(t, err)
	return weir
}

// longTimeout never holds a batch back for long enough to send it unprompted.
var longTimeout = client.Config{Timeout: time.Hour}

func expectAllowed(t testing.TB, weir *client.Client, check subjects.Check) subjects.Decision {
	t.Helper()
	d, err := weir.Check(context.Background(), check)
	if err != nil || !d.Allowed || d.Degraded || d.Resource != check.Resource {
		t.Errorf("%s: got %+v, %v; want it allowed by Weir", check.Resource, d, err)
	}
	return d
}

func awaitWaiting(t *testing.T, weir *client.Client, checks int) {
	t.Helper()
	testenv.Eventually(t, "checks to gather", func() bool { return weir.Waiting() == checks })
}

func TestWaitingChecksShareOneMessageAndACancelledOneIsLeftOut(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), longTimeout)
	var callers sync.WaitGroup
	release := service.fillBatchesInFlight(t, weir, &callers)

	ctx, cancel := context.WithCancel(t.Context())
	cancelled := make(chan error)
	go func() {
		_, err := weir.Check(ctx, subjects.Check{Resource: "cancelled"})
		cancelled <- err
	}()
	awaitWaiting(t, weir, 1)
	for i := range 200 {
		callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: fmt.Sprint("r", i)}) })
	}
	awaitWaiting(t, weir, 201)
	cancel()
	if err := <-cancelled; !errors.Is(err, context.Canceled) {
		t.Errorf("the cancelled check returned %v", err)
	}
	release()
	callers.Wait()

	messages, checks := service.messages.Load()-client.BatchesInFlight, service.checks.Load()-client.BatchesInFlight
	if messages != 1 || checks != 200 {
		t.Errorf("%d checks went in %d messages, want 200 in 1", checks, messages)
	}
}

func TestUnderLoadASmallBatchWaitsUntilItGrowsOrNothingIsInFlight(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), longTimeout)
	var callers sync.WaitGroup
	call := func(checks int) {
		for range checks {
			callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: "r"}) })
		}
	}
	awaitArrived := func(checks, messages int64) {
		t.Helper()
		testenv.Eventually(t, "the checks to arrive", func() bool { return service.checks.Load() == checks })
		if got := service.messages.Load(); got != messages {
			t.Errorf("%d checks came in %d messages, want %d", checks, got, messages)
		}
	}
	weir.NotePeak(10 * client.BatchesInFlight)
	service.held.Lock()
	call(1)
	awaitArrived(1, 1)
	call(9)
	awaitWaiting(t, weir, 9)
	call(1)
	awaitArrived(11, 2)
	call(2)
	awaitWaiting(t, weir, 2)
	service.held.Unlock()
	callers.Wait()
	awaitArrived(13, 3)
}

func TestAfterABurstConcurrentChecksLeaveAtOnceAgain(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), longTimeout)
	weir.NotePeak(subjects.MaxBatch)
	for range 45 {
		expectAllowed(t, weir, subjects.Check{Resource: "r"})
	}
	service.messages.Store(0)
	var callers sync.WaitGroup
	service.fillBatchesInFlight(t, weir, &callers)()
	callers.Wait()
}

func TestAFullBatchLeavesWithoutWaitingForRoom(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), longTimeout)
	var callers sync.WaitGroup
	release := service.fillBatchesInFlight(t, weir, &callers)
	for i := range subjects.MaxBatch + 5 {
		callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: fmt.Sprint("r", i)}) })
	}
	testenv.Eventually(t, "the full batch", func() bool { return service.checks.Load() == client.BatchesInFlight+subjects.MaxBatch })
	awaitWaiting(t, weir, 5)
	release()
	callers.Wait()
}

func TestSlowRepliesDoNotUseUpTheTimeOfLaterChecks(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), client.Config{Timeout: 20 * time.Second})
	var callers sync.WaitGroup
	release := service.fillBatchesInFlight(t, weir, &callers)
	callers.Go(func() { expectAllowed(t, weir, subjects.Check{Resource: "later"}) })
	testenv.Eventually(t, "the later check to leave", func() bool { return service.checks.Load() > client.BatchesInFlight })
	release()
	callers.Wait()
}

func TestABatchPastMaxPayloadIsSplit(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t, func(o *server.Options) { o.MaxPayload = 4096 })
	service, weir := startFakeWeir(t, broker.Connect()), newClient(t, broker.Connect(), longTimeout)
	var callers sync.WaitGroup
	release := service.fillBatchesInFlight(t, weir, &callers)
	for i := range 100 {
		callers.Go(func() {
			expectAllowed(t, weir, subjects.Check{Resource: fmt.Sprint("r", i), User: strings.Repeat("u", 400)})
		})
	}
	callers.Go(func() {
		_, err := weir.Check(t.Context(), subjects.Check{Resource: strings.Repeat("r", 5000)})
		wantCode(t, err, subjects.TooLarge)
	})
	awaitWaiting(t, weir, 101)
	release()
	callers.Wait()
	if checks := service.checks.Load() - client.BatchesInFlight; checks != 100 {
		t.Errorf("%d checks arrived, want each of the 100 once", checks)
	}
}

func wantCode(t *testing.T, err error, code subjects.Code) {
	t.Helper()
	if coded, ok := errors.AsType[*subjects.Error](err); !ok || coded.Code != code {
		t.Errorf("got the error %v, want %s", err, code)
	}
}
