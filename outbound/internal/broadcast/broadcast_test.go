package broadcast

import (
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/formattest"
	"github.com/weir/weir/subjects"
)

func TestStoredFormOfABroadcast(t *testing.T) {
	const admitted = `1 {"accepted":"2027-01-04T00:00:00Z","decision":{"allowed":true,"rule":"message-send","resource":"broadcast.send",` +
		`"limit":60,"remaining":59,"reset":1799020860,"delay_ms":600,"recipients":2}`
	a := admission{testenv.Epoch, subjects.Decision{
		Allowed: true, Rule: "message-send", Resource: "broadcast.send", Limit: 60, Remaining: 59, Reset: 1799020860, DelayMS: 600, Recipients: 2,
	}}
	formattest.Expect(t, job{admission: a, ID: "b1", Tenant: "slovan", Recipients: []string{"ana", "bo"}}, `{ "a": 1 }`,
		admitted+`,"id":"b1","tenant":"slovan","recipients":["ana","bo"]}`+"\n"+`{ "a": 1 }`)
	formattest.Expect(t, broadcastReceipt{admission: a, Job: 7, Notified: 2}, "", admitted+`,"job":7,"notified":2}`+"\n")
}

// With another key, a resend across an upgrade would be charged and delivered again.
func TestReleasesAgreeOnABroadcastsKey(t *testing.T) {
	b, err := parse([]byte(`{"check":{"resource":"r","tenant":"t","user":"u","id":"1"},"recipients":["b","a"],"payload":{"z": 1, "a": "é"}}`))
	testenv.Must(t, err)
	if want := "22be57c6651e86bf99d5878a8d415d65"; b.key != want {
		t.Errorf("the key is %s, want %s", b.key, want)
	}
}
