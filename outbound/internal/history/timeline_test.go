package history

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/subjects"
)

func TestTheTimelineDoesNotDependOnTheOrderOfRecords(t *testing.T) {
	accepted := time.Unix(1e9, 0).UTC()
	attempt := func(second time.Duration) subjects.WebhookAttempt {
		return subjects.WebhookAttempt{Time: accepted.Add(second * time.Second)}
	}
	pending, retrying, dead := Place{subjects.WebhookPending, 7}, Place{subjects.WebhookRetrying, 7}, Place{subjects.WebhookDead, 3}
	records := []Record{
		{Accepted: accepted.Add(-time.Hour), Place: Place{State: subjects.WebhookDelivered}, Attempt: attempt(9)}, // An older webhook.
		{Accepted: accepted, Place: pending},
		{Accepted: accepted, Place: retrying, From: pending, Attempt: attempt(1)},
		{Accepted: accepted, Place: retrying, From: pending, Attempt: attempt(1)}, // A move that was repeated.
		{Accepted: accepted, Place: dead, From: retrying, Attempt: attempt(2)},
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		random.Shuffle(len(records), func(i, j int) { records[i], records[j] = records[j], records[i] })
		got := timelineOf(slices.Clone(records))
		if got.Latest.Place != dead || !got.Complete || !slices.Equal(got.Attempts, []subjects.WebhookAttempt{attempt(1), attempt(2)}) {
			t.Fatalf("%+v makes %+v", records, got)
		}
	}
}
