package keys

import (
	"encoding/json"
	"slices"
	"testing"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

func TestTheActsOfAKilledLimiterAreAuditedOnceByOthers(t *testing.T) {
	server := testenv.StartNATS(t)
	ctx, dying, running := t.Context(), follow(t, server), follow(t, server)
	key, _ := create(t, dying, admin.CreateKeyRequest{Tenant: "acme", By: "ada"})
	_, _, err := dying.Revoke(ctx, admin.RevokeKeyRequest{ID: key.ID, By: "bob", Reason: "leaked"})
	testenv.Must(t, err)
	testenv.Must(t, running.CatchUp(ctx))

	// One was running all along, and one starts afterwards.
	for name, live := range map[string]*Live{"running": running, "later": follow(t, server)} {
		publisher, err := events.Start(ctx, live.env, name)
		testenv.Must(t, err)
		live.Audit(publisher)()
		publisher.Close()
	}
	stream, err := running.env.JS.Stream(ctx, events.StreamName)
	testenv.Must(t, err)
	var acts []string
	for seq := range stream.CachedInfo().State.LastSeq {
		msg, err := stream.GetMsg(ctx, seq+1)
		testenv.Must(t, err)
		var act events.Event
		testenv.Must(t, json.Unmarshal(msg.Data, &act))
		acts = append(acts, act.Act+" "+act.Tenant+" "+act.By+" "+string(act.Reason))
	}
	if want := []string{"key.create acme ada ", "key.revoke acme bob leaked"}; !slices.Equal(acts, want) {
		t.Errorf("got %q, want %q", acts, want)
	}
	if left, _ := follow(t, server).table.Load().unaudited.toEmit(); len(left) > 0 {
		t.Errorf("a replica that starts now would audit %d acts again", len(left))
	}
}
