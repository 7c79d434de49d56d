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
		b, err := parse([]byte(request))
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
		b, err := parse(data)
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
