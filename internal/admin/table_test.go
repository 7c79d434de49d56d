package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestEveryLineHasTheFieldsThatItsTraitsNeed(t *testing.T) {
	seen := map[string]bool{}
	for _, spec := range Table() {
		if seen[spec.Subject] {
			t.Errorf("%s is declared twice", spec.Name)
		}
		seen[spec.Subject] = true
		after, hasAfter := spec.In.FieldByName("After")
		next, hasNext := spec.Out.FieldByName("Next")
		if spec.Paged != hasNext || spec.Paged != hasAfter || after.Type != next.Type {
			t.Errorf("%s: paged is %v, After is %v and Next is %v", spec.Name, spec.Paged, after.Type, next.Type)
		}
		_, hasBy := spec.In.FieldByName("By")
		if _, hasReason := spec.In.FieldByName("Reason"); spec.Changes != (hasBy && hasReason) {
			t.Errorf("%s: an act, and nothing else, has By and Reason", spec.Name)
		}
	}
}

func TestPagesAreJoinedUpToTheirBound(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	_, err := Guard{NATS: nc}.Serve(ListCooldowns.HandledBy(func(_ context.Context, r CooldownsRequest) (page Cooldowns, _ error) {
		number, _ := strconv.Atoi(r.After)
		if page.Cooldowns = []Cooldown{{Step: number}}; number < 3 {
			page.Next = fmt.Sprint(number + 1)
		}
		return page, nil
	}))
	testenv.Must(t, err)
	for bound, want := range map[int]Cooldowns{
		0: {Cooldowns: []Cooldown{{}, {Step: 1}, {Step: 2}, {Step: 3}}},
		2: {Cooldowns: []Cooldown{{}, {Step: 1}}, Next: "2"},
	} {
		got, err := ListCooldowns.UpTo(t.Context(), Over(nc), CooldownsRequest{}, bound)
		if err != nil || got.Next != want.Next || !slices.Equal(got.Cooldowns, want.Cooldowns) {
			t.Errorf("up to %d pages: got %+v, %v", bound, got, err)
		}
	}
}

func TestAnActIsAnsweredAsDoneOnlyOnceItIsConfirmedAndItsRecordIsStored(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	env := role.Env{NATS: nc}
	testenv.Must(t, env.Start("limiter"))
	defer env.Heart.Stop()
	audit, err := events.Start(t.Context(), env, "limiter")
	testenv.Must(t, err)
	defer audit.Close()
	confirmations := make(chan error, 1)
	guard := Guard{NATS: nc, Audit: audit, Confirm: func(context.Context) error { return <-confirmations }}
	_, err = guard.Serve(LiftCooldown.HandledBy(func(_ context.Context, r LiftRequest) (Cooldown, error) {
		audit.Emit(events.OperatorAct("cooldown.lift", r.By, r.Reason))
		return Cooldown{}, nil
	}))
	testenv.Must(t, err)
	js, err := jetstream.New(nc)
	testenv.Must(t, err)
	stream, err := js.Stream(t.Context(), events.Stream(1).Name)
	testenv.Must(t, err)
	stored := func() uint64 {
		info, err := stream.Info(t.Context())
		testenv.Must(t, err)
		return info.State.Msgs
	}
	act := func(request LiftRequest, confirmation error, wantCode subjects.Code, wantStored uint64) {
		t.Helper()
		if wantCode != subjects.TooLarge {
			confirmations <- confirmation
		}
		_, err := LiftCooldown.Call(t.Context(), Over(nc), request)
		var code subjects.Code
		if refusal, ok := errors.AsType[*subjects.Error](err); ok {
			code, err = refusal.Code, nil
		}
		if err != nil || code != wantCode || stored() != wantStored {
			t.Fatalf("got %q, %v and %d records; want %q and %d", code, err, stored(), wantCode, wantStored)
		}
	}
	act(LiftRequest{Reason: strings.Repeat("r", 1000)}, nil, subjects.TooLarge, 0)
	act(LiftRequest{By: "ada"}, nil, "", 1)
	act(LiftRequest{By: "ada"}, rpc.Errorf(subjects.Unavailable, "a replica is frozen"), subjects.Unavailable, 2)

	config := stream.CachedInfo().Config
	full := config
	full.MaxMsgs, full.Discard = 2, jetstream.DiscardNew
	_, err = js.UpdateStream(t.Context(), full)
	testenv.Must(t, err)
	act(LiftRequest{By: "bob"}, nil, subjects.Unavailable, 2)
	_, err = js.UpdateStream(t.Context(), config)
	testenv.Must(t, err)
	testenv.Eventually(t, "the record that waited", func() bool { return stored() == 3 })
}
