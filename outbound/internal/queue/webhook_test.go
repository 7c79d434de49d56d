package queue

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

func TestStoredFormOfAWebhookInEachState(t *testing.T) {
	const (
		body     = "a\r\nb\n"
		accepted = `1 {"queue":"webhooks","tenant":"ŠK.a","id":"m","url":"https://example.com/?a&b","headers":{"X-Kind":"goal"},` +
			`"accepted":"2027-01-04T00:00:00Z","ttl_ms":90000`
		failed = accepted + `,"attempts":2,"error":"HTTP 502 Bad Gateway","http_status":502`
	)
	hook := Webhook{
		Key: Key{Queue: "webhooks", Tenant: "ŠK.a"}, ID: "m", URL: "https://example.com/?a&b",
		Headers: map[string]string{"X-Kind": "goal"}, Accepted: testenv.Epoch, TTLMS: 90_000,
	}
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, hook, body, accepted+"}\n"+body)
	hook.Attempts, hook.Error, hook.HTTPStatus, hook.Due = 2, "HTTP 502 Bad Gateway", 502, testenv.Epoch.Add(1500*time.Millisecond)
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, hook, body, failed+`,"due":"2027-01-04T00:00:01.5Z"}`+"\n"+body)
	hook.Due, hook.Died, hook.Reason = time.Time{}, testenv.Epoch.Add(time.Minute), "expired"
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, hook, body, failed+`,"died":"2027-01-04T00:01:00Z","reason":"expired"}`+"\n"+body)

	for state, want := range map[State]string{
		Pending:  "ratelimit.v1.internal.webhook.pending.webhooks.=C5=A0K=2Ea",
		Retrying: "ratelimit.v1.internal.webhook.retrying.webhooks.=C5=A0K=2Ea",
		Dead:     "ratelimit.v1.internal.webhook.dead.webhooks.=C5=A0K=2Ea",
	} {
		if got := state.subject(hook.Key); got != want || keyOf(want) != hook.Key {
			t.Errorf("%s is stored on %s, and %s is read as %v", hook.Key, got, want, keyOf(want))
		}
	}
}

func TestTheTimelineDoesNotDependOnTheOrderOfRecords(t *testing.T) {
	accepted := time.Unix(1e9, 0).UTC()
	attempt := func(second time.Duration) subjects.WebhookAttempt {
		return subjects.WebhookAttempt{Time: accepted.Add(second * time.Second)}
	}
	pending, retrying, dead := Place{subjects.WebhookPending, 7}, Place{subjects.WebhookRetrying, 7}, Place{subjects.WebhookDead, 3}
	records := []HistoryRecord{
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
