package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

const turnRules = `
rules:
  - {name: turns, match: {resource: pay}, per: [], limit: 5/second, wait: 1h}
  - {name: plain, match: {resource: plain}, per: [], limit: 1/second, algorithm: sliding_log}
`

var payment = subjects.Check{Resource: "pay"}

// startWaiting returns a channel that gets the error of a wait.
func startWaiting(ctx context.Context, weir *client.Client, check subjects.Check) <-chan error {
	ended := make(chan error, 1)
	go func() {
		d, err := weir.Wait(ctx, check)
		if err == nil && !d.Allowed {
			err = fmt.Errorf("refused as %s", d.Reason)
		}
		ended <- err
	}()
	return ended
}

func awaitSleepers(t *testing.T, service *limitertest.Weir, count int) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(count, " to sleep"), func() bool { return service.Sleeping() == count })
}

func TestTheTestsClockWakesEachCallerAtItsTurnAndATurnThatIsGivenUpIsUsed(t *testing.T) {
	t.Parallel()
	service := limitertest.Start(t, turnRules)
	testenv.Must(t, <-startWaiting(t.Context(), service.Client, payment))
	impatient, giveUp := context.WithCancel(t.Context())
	second := startWaiting(impatient, service.Client, payment)
	awaitSleepers(t, service, 1)
	third := startWaiting(t.Context(), service.Client, payment)
	awaitSleepers(t, service, 2)
	if giveUp(); !errors.Is(<-second, context.Canceled) {
		t.Fatal("the wait was not cancelled")
	}
	fourth := startWaiting(t.Context(), service.Client, payment)
	awaitSleepers(t, service, 2)
	service.Advance(205 * time.Millisecond)
	testenv.Must(t, <-fourth)
	if service.Advance(204 * time.Millisecond); service.Sleeping() != 1 {
		t.Error("a caller was woken before its turn")
	}
	service.Advance(time.Millisecond)
	testenv.Must(t, <-third)
}

func TestATurnPastTheDeadlineIsGivenBackAtOnce(t *testing.T) {
	t.Parallel()
	service := limitertest.Start(t, "rules: [{name: slow, per: [], limit: 1/hour, wait: 24h}]")
	expectAllowed(t, service.Client, payment)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	for range 2 {
		if d, err := service.Client.Wait(ctx, payment); err != nil || d.Reason != subjects.Limited || d.RetryAfterMS != 3_600_100 {
			t.Errorf("got %+v, %v", d, err)
		}
	}
}

func TestUnderAPlainRuleCallersGoInOrderWhoeverTheyAre(t *testing.T) {
	t.Parallel()
	service := limitertest.Start(t, turnRules)
	expectAllowed(t, service.Client, subjects.Check{Resource: "plain"})
	var waits []<-chan error
	for i := range 6 {
		waits = append(waits, startWaiting(t.Context(), service.Client, subjects.Check{Resource: "plain", User: fmt.Sprint(i % 3)}))
		testenv.Eventually(t, "it to join the line", func() bool { return service.Client.InLineFor("plain") == i+1 })
	}
	for i, wait := range waits {
		awaitSleepers(t, service, 1)
		service.Advance(time.Second)
		select {
		case err := <-wait:
			testenv.Must(t, err)
		case <-time.After(testenv.Patience):
			t.Fatalf("caller %d was overtaken", i)
		}
	}
}

func TestABacklogUnderAPlainRuleMakesOneHit(t *testing.T) {
	t.Parallel()
	service := limitertest.Start(t, turnRules)
	sent, err := service.NATS.SubscribeSync(subjects.CheckSubject)
	testenv.Must(t, err)
	plain := subjects.Check{Resource: "plain"}
	testenv.Must(t, <-startWaiting(t.Context(), service.Client, plain))
	for range 5 {
		startWaiting(t.Context(), service.Client, plain)
	}
	for left := 5; left > 0; left-- {
		testenv.Eventually(t, "the line to move", func() bool { return service.Client.InLineFor("plain") == left && service.Sleeping() == 1 })
		service.Advance(time.Second)
	}
	testenv.Must(t, service.NATS.Flush())
	firstTries := 0
	for msg, err := sent.NextMsg(0); err == nil; msg, err = sent.NextMsg(0) {
		request, err := check.ParseAnyForm(msg.Data)
		if testenv.Must(t, err); !request.Retry {
			firstTries++
		}
	}
	if firstTries != 2 {
		t.Errorf("%d checks could be hits, want the admitted one and the first that was refused", firstTries)
	}
}

// stoppedClock records sleeps, which never end.
type stoppedClock struct {
	mu     sync.Mutex
	sleeps []time.Duration
}

func (*stoppedClock) Now() time.Time { return testenv.Epoch }

func (c *stoppedClock) Sleep(ctx context.Context, d time.Duration) error {
	c.mu.Lock()
	c.sleeps = append(c.sleeps, d)
	c.mu.Unlock()
	<-ctx.Done()
	return ctx.Err()
}

func (c *stoppedClock) sorted() []time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Sorted(slices.Values(c.sleeps))
}

func TestWithoutWeirABacklogKeepsTheLastPace(t *testing.T) {
	t.Parallel()
	const ms = time.Millisecond
	service, clock := limitertest.Start(t, turnRules), new(stoppedClock)
	nc, err := nats.Connect(service.URL)
	testenv.Must(t, err)
	weir := newClient(t, nc, client.Config{Timeout: testenv.Patience, Clock: clock, OnUnreachable: func(error) {}})
	testenv.Must(t, <-startWaiting(t.Context(), weir, payment))
	nc.Close()
	for i := range 100 {
		startWaiting(t.Context(), weir, subjects.Check{Resource: "pay", User: fmt.Sprint(i)})
	}
	// Those within five seconds have their moments. The first of the others sleeps, and will then ask again.
	want := []time.Duration{500 * ms}
	for i := range time.Duration(24) {
		want = append(want, (i+1)*205*ms)
	}
	slices.Sort(want)
	testenv.Eventually(t, "the backlog to settle", func() bool { return weir.InLineFor("turns") == 76 && len(clock.sorted()) >= len(want) })
	if got := clock.sorted(); !slices.Equal(got, want) {
		t.Errorf("the callers sleep for %v, want %v", got, want)
	}
}

func TestHeldCallsAreBoundedAndThoseWithTheMostGiveWay(t *testing.T) {
	weir := limitertest.Start(t, turnRules).Client
	defer client.HoldAtMost(2, 3)()
	ctx, cancel := context.WithCancel(t.Context())
	var held sync.WaitGroup
	defer held.Wait()
	defer cancel()
	refused := make(chan string, 8)
	hold := func(tenant string) {
		check := subjects.Check{Resource: "pay", Tenant: tenant}
		if d, _ := weir.Hold(ctx, check, subjects.Decision{Allowed: true, DelayMS: 3_600_000}); d.Reason == subjects.Overloaded {
			refused <- tenant
		}
	}
	for range 4 {
		held.Go(func() { hold("greedy") })
	}
	<-refused
	<-refused
	held.Go(func() { hold("quiet") })
	cancel()
	if held.Wait(); len(refused) > 0 {
		t.Errorf("%s was refused too", <-refused)
	}
}

// frozenClock oversleeps once, as a process does that is stopped, and records the sleeps after that.
type frozenClock struct {
	stoppedClock
	thawed bool
}

func (c *frozenClock) Sleep(_ context.Context, d time.Duration) error {
	if c.thawed {
		c.sleeps = append(c.sleeps, d)
	} else {
		time.Sleep(d + 300*time.Millisecond)
	}
	c.thawed = true
	return nil
}

func TestAHeldCallThatMissedItsTurnTakesANewOneAndIsChargedOnce(t *testing.T) {
	t.Parallel()
	service, clock := limitertest.Start(t, turnRules+"  - {name: quota, per: [], limit: 2/hour}"), new(frozenClock)
	weir := newClient(t, testenv.Connect(t, service.URL), client.Config{Timeout: testenv.Patience, Clock: clock})
	_, err := weir.Check(t.Context(), payment)
	testenv.Must(t, err)
	second, err := weir.Check(t.Context(), payment)
	testenv.Must(t, err)
	held, err := weir.Hold(t.Context(), payment, second)
	if want := []time.Duration{410 * time.Millisecond}; err != nil || !held.Allowed || !slices.Equal(clock.sleeps, want) {
		t.Errorf("it slept for %v more, want %v, and got %+v, %v", clock.sleeps, want, held, err)
	}
}
