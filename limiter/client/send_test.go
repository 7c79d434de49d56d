package client_test

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

func TestBatchesAreDecidedOverAServerThatTakesNoHeaders(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t, func(o *server.Options) { o.NoHeaderSupport = true })
	startFakeWeir(t, broker.Connect())
	decisions, errs := newClient(t, broker.Connect(), longTimeout).CheckTogether(t.Context(), call, call)
	if err := errors.Join(errs...); err != nil || !decisions[0].Allowed || !decisions[1].Allowed {
		t.Errorf("got %+v, %v; want both allowed by Weir", decisions, err)
	}
}

func TestACompactBatchGetsTheAnswersOfLoneChecks(t *testing.T) {
	t.Parallel()
	const policy = `
rules: [{name: twice, match: {resource: call}, per: [account], limit: 2/day, algorithm: fixed_window}]
bypass: [{name: health, match: {resource: health}}]`
	checks := []subjects.Check{
		{Resource: "call", Account: "Ada"}, {Resource: "call", Account: " ada", ID: "1"}, {Resource: "call", Account: " ada", ID: "1"},
		{Resource: "call", Account: "ada", Headers: true}, {Resource: "call", Account: strings.Repeat("b", 200), Detail: true},
		{Resource: "call", Account: "\xff", Cost: 2}, {Resource: "health"}, {Resource: `"error"`},
		{Resource: "call", Account: "c", Headers: true, Detail: true, Scopes: []string{"b", "a"}}, {Resource: "call", Account: "ada", Detail: true},
		{Resource: "call", IP: "nowhere"}, {Resource: "call", Tier: "unknown"}, {},
	}
	alone, together := limitertest.Start(t, policy).Client, limitertest.Start(t, policy).Client
	decisions, errs := together.CheckTogether(t.Context(), checks...)
	for i, c := range checks {
		decision, err := alone.Check(t.Context(), c)
		if !reflect.DeepEqual(decision, decisions[i]) || !reflect.DeepEqual(err, errs[i]) {
			t.Errorf("%+v\nas JSON: %+v, %v\ncompact: %+v, %v", c, decision, err, decisions[i], errs[i])
		}
	}
	if decisions[3].Reason != subjects.Limited {
		t.Errorf("the third call got %+v", decisions[3])
	}
}

func TestConcurrentSettlementsShareMessagesAndEachHasItsOwnAnswer(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: tokens, per: [], unit: tokens, limit: 10000/day, algorithm: fixed_window}]").Client
	const calls = 200
	reservations := make([]*client.Reservation, calls)
	for i := range reservations {
		var err error
		reservations[i], err = weir.Reserve(t.Context(), subjects.Check{Resource: "r", Units: map[string]int64{"tokens": 20}})
		testenv.Must(t, err)
	}
	weir.HoldSettlementsUntil(calls)
	sentBefore := weir.Conn().Stats().OutMsgs
	var callers sync.WaitGroup
	for i, reservation := range reservations {
		unit := map[bool]string{true: "unreserved", false: "tokens"}[i == 7]
		callers.Go(func() {
			if err := reservation.Settle(t.Context(), client.Usage{Units: map[string]int64{unit: 3}}); (err != nil) != (i == 7) {
				t.Errorf("settlement %d: %v", i, err)
			}
		})
	}
	callers.Wait()
	sent := weir.Conn().Stats().OutMsgs - sentBefore
	left, err := weir.Peek(t.Context(), subjects.Check{Resource: "r", Units: map[string]int64{"tokens": 0}})
	if want := int64(10000 - 3*(calls-1) - 20); err != nil || left.Remaining != want || sent > calls/2 {
		t.Errorf("%d tokens are left after %d messages (%v); want %d, after a few", left.Remaining, sent, err, want)
	}
}

func TestChecksAreDecidedByALimiterThatRejectsTheFormOfTheirBatch(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	nc := broker.Connect()
	_, err := nc.Subscribe(subjects.Prefix+"*", func(msg *nats.Msg) {
		if msg.Subject == subjects.BatchSubject {
			_ = msg.Respond([]byte(`{"error":{"code":"bad_request","message":"not valid JSON"}}`))
		} else {
			_ = msg.Respond([]byte(`{"allowed":false,"reason":"limited"}`))
		}
	})
	testenv.Must(t, errors.Join(err, nc.Flush()))
	decisions, errs := newClient(t, broker.Connect(), longTimeout).CheckTogether(t.Context(), call, call, call)
	if want := slices.Repeat([]subjects.Decision{{Reason: subjects.Limited}}, 3); errors.Join(errs...) != nil || !reflect.DeepEqual(decisions, want) {
		t.Errorf("got %+v, %v", decisions, errs)
	}
}
