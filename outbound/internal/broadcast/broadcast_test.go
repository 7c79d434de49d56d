package broadcast

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

func TestStoredFormOfABroadcast(t *testing.T) {
	const admitted = `1 {"accepted":"2027-01-04T00:00:00Z","decision":{"allowed":true,"rule":"message-send","resource":"broadcast.send",` +
		`"limit":60,"remaining":59,"reset":1799020860,"delay_ms":600,"recipients":2}`
	a := admission{testenv.Epoch, subjects.Decision{
		Allowed: true, Rule: "message-send", Resource: "broadcast.send", Limit: 60, Remaining: 59, Reset: 1799020860, DelayMS: 600, Recipients: 2,
	}}
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, job{admission: a, ID: "b1", Tenant: "slovan", Recipients: []string{"ana", "bo"}}, `{ "a": 1 }`,
		admitted+`,"id":"b1","tenant":"slovan","recipients":["ana","bo"]}`+"\n"+`{ "a": 1 }`)
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, broadcastReceipt{admission: a, Job: 7, Notified: 2}, "", admitted+`,"job":7,"notified":2}`+"\n")
}

// With another key, a resend across an upgrade would be charged and delivered again.
func TestReleasesAgreeOnABroadcastsKey(t *testing.T) {
	b, err := parse([]byte(`{"check":{"resource":"r","tenant":"t","user":"u","id":"1"},"recipients":["b","a"],"payload":{"z": 1, "a": "é"}}`), nil)
	testenv.Must(t, err)
	if want := "22be57c6651e86bf99d5878a8d415d65"; b.key != want {
		t.Errorf("the key is %s, want %s", b.key, want)
	}
}

func TestDifferentBroadcastsHaveDifferentKeys(t *testing.T) {
	seen := map[string]string{}
	for _, request := range []string{
		`{"check":{"resource":"r","tenant":"t","user":"u","id":"1"},"recipients":["a","bc"],"payload":9007199254740992}`,
		`{"check":{"resource":"r","tenant":"t","user":"u","id":"1"},"recipients":["a","bc"],"payload":9007199254740993}`,
		`{"check":{"resource":"r","tenant":"t","user":"u","id":"1"},"recipients":["ab","c"],"payload":9007199254740992}`,
		`{"check":{"resource":"r","tenant":"t","user":"u","id":"2"},"recipients":["a","bc"],"payload":9007199254740992}`,
		`{"check":{"resource":"r","tenant":"t","user":"v","id":"1"},"recipients":["a","bc"],"payload":9007199254740992}`,
		`{"check":{"resource":"r","tenant":"s","user":"u","id":"1"},"recipients":["a","bc"],"payload":9007199254740992}`,
	} {
		b, err := parse([]byte(request), nil)
		testenv.Must(t, err)
		if other, taken := seen[b.key]; taken {
			t.Errorf("one key for\n%s\n%s", other, request)
		}
		seen[b.key] = request
	}
}

// FuzzParse demands that whatever is accepted can be charged and stored.
func FuzzParse(f *testing.F) {
	f.Add([]byte(`{"check":{"resource":"r","tenant":1,"id":"i","cost":0,"units":{"a":1}},"recipients":["a",2],"payload":{"b":[1],"a":"\n"}}`))
	f.Add([]byte(`{"check":[],"recipients":[null],"payload":null}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		b, err := parse(data, nil)
		if err != nil {
			if _, coded := errors.AsType[*subjects.Error](err); !coded {
				t.Fatalf("an error without a code: %v", err)
			}
			return
		}
		text, err := json.Marshal(b.charge)
		testenv.Must(t, err)
		charge, err := check.Parse(text)
		testenv.Must(t, err)
		stored, payload, err := store.Decode[job](store.Encode(b.job, b.payload))
		testenv.Must(t, err)
		if charge.ID != "broadcast-"+b.key || stored.Tenant != charge.Tenant || string(payload) != string(b.payload) {
			t.Fatalf("charged as %+v, stored as %+v %s", charge, stored, payload)
		}
	})
}
