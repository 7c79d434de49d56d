package overrides

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// killed is the auditor of a limiter that dies before any event leaves it.
type killed struct{}

func (killed) Emit(events.Event)               {}
func (killed) StoreActs(context.Context) error { return errors.New("killed") }

func TestTheActsOfAKilledLimiterAreAuditedOnceByOthers(t *testing.T) {
	t.Parallel()
	dying, running, _ := startReplicas(t)
	ctx := t.Context()
	stop := dying.Audit(killed{}, func(events.Event, Change) {})
	block := Change{Kind: Block, Setting: Setting{User: "mallory", By: "ada"}}
	testenv.Must(t, dying.Put(ctx, block))
	block.By = "bob"
	_, err := dying.Remove(ctx, block)
	testenv.Must(t, errors.Join(err, dying.Put(ctx, tierOf(1))))
	for range 2 {
		_, err = dying.Grant(ctx, quotaPolicy(t), GrantRequest{Tenant: "1", Rule: "calls", Amount: policy.Amount{Count: 5}, ID: "once", By: "eve"})
		testenv.Must(t, err)
	}
	stop()
	testenv.Must(t, running.catchUp(ctx))
	if blocks := running.List(Block, "", testenv.Epoch).Changes; len(blocks) != 0 {
		t.Errorf("a removal that is not audited yet leaves %v in force", blocks)
	}

	// One was running all along, and one starts afterwards.
	var stops []func()
	for _, live := range []*Live{running, replicaOver(t, running, running.js)} {
		publisher, err := events.Start(ctx, live.cfg, fmt.Sprint(len(stops)))
		testenv.Must(t, err)
		defer publisher.Close()
		stops = append(stops, live.Audit(publisher, nil))
	}
	testenv.Eventually(t, "a bucket with only the tier and the grant, and no events", func() bool {
		running.mu.RLock()
		defer running.mu.RUnlock()
		return len(running.unaudited) == 0 && len(running.byKey) == 2
	})
	for _, stop := range stops {
		stop()
	}

	stream, err := running.js.Stream(ctx, events.StreamName)
	testenv.Must(t, err)
	var acts []string
	for seq := range stream.CachedInfo().State.LastSeq {
		msg, err := stream.GetMsg(ctx, seq+1)
		testenv.Must(t, err)
		var act events.Event
		testenv.Must(t, json.Unmarshal(msg.Data, &act))
		acts = append(acts, act.Act+" "+act.User+act.Tenant+" "+act.By)
	}
	if want := []string{"block.set mallory ada", "block.unset mallory bob", "tier.set 1 ", "grant 1 eve"}; !slices.Equal(acts, want) {
		t.Errorf("got %q, want %q", acts, want)
	}
}
