package pacer

import (
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/golden"
	"github.com/weir/weir/outbound/internal/queue"
)

func TestStoredFormOfAStamp(t *testing.T) {
	golden.Expect(t, stamp{testenv.Epoch}, "", `1 {"at":"2027-01-04T00:00:00Z"}`+"\n")
	for tenant, want := range map[string]string{
		"":    "ratelimit.v1.internal.webhook.stamp.sms",
		"a.b": "ratelimit.v1.internal.webhook.stamp.sms.a=2Eb",
	} {
		if got := (&bucket{key: queue.Key{Queue: "sms", Tenant: tenant}}).stampSubject(); got != want {
			t.Errorf("stored on %s, want %s", got, want)
		}
	}
}
