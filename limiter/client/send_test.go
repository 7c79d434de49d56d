package client_test

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

// replicas passes batches on to a real Weir, and notes the form of each. While old is set, it acts as a
// replica that does not know the compact form.
type replicas struct {
	old   atomic.Bool
	forms chan string
}

func startReplicas(t *testing.T, behind *limitertest.Weir) (*replicas, *client.Client) {
	broker, r := testenv.StartNATS(t), &replicas{forms: make(chan string, 100)}
	nc := broker.Connect()
	_, err := nc.Subscribe(subjects.BatchSubject, func(msg *nats.Msg) {
		r.forms <- map[bool]string{true: "compact", false: "JSON"}[compact.Is(msg.Data)]
		passed := &nats.Msg{Subject: msg.Subject, Data: msg.Data, Header: msg.Header}
		if r.old.Load() { // No JSON starts with a question mark either.
			passed.Header, passed.Data = nil, append(bytes.Replace(msg.Data[:1], compact.StartList(nil), []byte("?"), 1), msg.Data[1:]...)
		}
		reply, err := behind.NATS.RequestMsg(passed, testenv.Patience)
		if err != nil {
			t.Error(err)
			return
		}
		_ = msg.Respond(reply.Data)
	})
	testenv.Must(t, errors.Join(err, nc.Flush()))
	return r, newClient(t, broker.Connect(), longTimeout)
}

func (r *replicas) expectForms(t *testing.T, want ...string) {
	t.Helper()
	var got []string
	for len(r.forms) > 0 {
		got = append(got, <-r.forms)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the batches went as %v, want %v", got, want)
	}
}

func TestBatchesAreCompactOnlyWhileTheReplicasKnowTheForm(t *testing.T) {
	t.Parallel()
	service, weir := startReplicas(t, limitertest.Start(t, rules))
	remaining := int64(100)
	expectChargedOnce := func(forms ...string) {
		t.Helper()
		decisions, errs := weir.CheckTogether(t.Context(), call, call)
		if remaining -= 2; errors.Join(errs...) != nil || decisions[1].Remaining != remaining {
			t.Errorf("got %+v, %v; want %d remaining", decisions, errs, remaining)
		}
		service.expectForms(t, forms...)
	}
	service.old.Store(true)
	expectChargedOnce("JSON")
	expectChargedOnce("JSON")
	service.old.Store(false)
	expectChargedOnce("JSON")
	expectChargedOnce("compact")
	service.old.Store(true)
	expectChargedOnce("compact", "JSON")
	service.old.Store(false)
	expectChargedOnce("JSON")
	expectChargedOnce("JSON")
	weir.EndCompactPause()
	expectChargedOnce("compact")
}

func TestBatchesAreDecidedOverAServerThatTakesNoHeaders(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t, func(o *server.Options) { o.NoHeaderSupport = true })
	startFakeWeir(t, broker.Connect())
	decisions, errs := newClient(t, broker.Connect(), longTimeout).CheckTogether(t.Context(), call, call)
	if err := errors.Join(errs...); err != nil || !decisions[0].Allowed || !decisions[1].Allowed {
		t.Errorf("got %+v, %v; want both allowed by Weir", decisions, err)
	}
}

func TestACompactBatchGetsTheAnswersOfAJSONOne(t *testing.T) {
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
	var answers [2][]string
	for i, form := range []string{"JSON", "compact"} {
		service, weir := startReplicas(t, limitertest.Start(t, policy))
		service.old.Store(form == "JSON")
		weir.CheckTogether(t.Context(), checks[6], checks[6])
		decisions, errs := weir.CheckTogether(t.Context(), checks...)
		service.expectForms(t, "JSON", form)
		for j := range decisions {
			answers[i] = append(answers[i], fmt.Sprintf("%+v, %v", decisions[j], errs[j]))
		}
	}
	if !reflect.DeepEqual(answers[0], answers[1]) || !strings.Contains(answers[1][3], "Reason:limited") {
		t.Errorf("as JSON:\n%s\ncompact:\n%s", strings.Join(answers[0], "\n"), strings.Join(answers[1], "\n"))
	}
}
