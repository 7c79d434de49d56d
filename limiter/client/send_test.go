package client_test

import (
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/internal/testenv"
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
