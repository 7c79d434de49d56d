package queue

import (
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/formattest"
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
	formattest.Expect(t, hook, body, accepted+"}\n"+body)
	hook.Attempts, hook.Error, hook.HTTPStatus, hook.Due = 2, "HTTP 502 Bad Gateway", 502, testenv.Epoch.Add(1500*time.Millisecond)
	formattest.Expect(t, hook, body, failed+`,"due":"2027-01-04T00:00:01.5Z"}`+"\n"+body)
	hook.Due, hook.Died, hook.Reason = time.Time{}, testenv.Epoch.Add(time.Minute), "expired"
	formattest.Expect(t, hook, body, failed+`,"died":"2027-01-04T00:01:00Z","reason":"expired"}`+"\n"+body)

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
