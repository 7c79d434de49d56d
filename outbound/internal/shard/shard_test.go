package shard

import (
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/store"
)

func TestStoredFormOfALease(t *testing.T) {
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, leaseRecord{Owner: "w1"}, "", `1 {"owner":"w1"}`+"\n")
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, leaseRecord{InFlight: []uint64{7, 9}, InFlightMS: 7000}, "", `1 {"unfinished":[7,9],"unfinished_ms":7000}`+"\n")
	if got := leaseSubject(31); got != "ratelimit.v1.internal.webhook.lease.shard.31" {
		t.Errorf("stored on %s", got)
	}
}

// During an upgrade, two releases that disagreed would both send one bucket, or neither would.
func TestReleasesAgreeOnShardsAndTheirOwners(t *testing.T) {
	for name, want := range map[string]int{"webhooks.slovan": 6, "webhooks.a": 28, "payments.*": 29} {
		if got := Of(name); got != want {
			t.Errorf("%s is in shard %d, want %d", name, got, want)
		}
	}
	var owners string
	for shard := range Count {
		owners += assignedOwner(shard, []string{"c", "a", "b"})
	}
	if want := "ccbbbbaacaccbabacabbabcbcbcbbaaa"; owners != want {
		t.Errorf("the owners are %s, want %s", owners, want)
	}
}
