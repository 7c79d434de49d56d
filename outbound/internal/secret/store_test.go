package secret

import (
	"errors"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/secretkey"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/store"
)

func TestARunningWorkerWithTheWrongKeyMakesNoSecret(t *testing.T) {
	client := store.NewClient(streams.New(testenv.StartNATS(t).Connect(), "", streams.Budget{}), 1, zap.NewNop())
	open := func(keys ...string) *Store {
		ring, err := secretkey.NewKeyring(keys)
		testenv.Must(t, err)
		secrets, err := Open(t.Context(), client, ring)
		testenv.Must(t, err)
		return secrets
	}
	right := open("the right key, for tests")
	stored, err := right.Read(t.Context(), "a")
	testenv.Must(t, err)
	for _, wrong := range []*Store{open(), open("the wrong key, for tests")} {
		for _, tenant := range []string{"a", "new"} {
			_, readErr := wrong.Read(t.Context(), tenant)
			_, rotateErr := wrong.Rotate(t.Context(), tenant, Random(), time.Now(), 0)
			if !errors.Is(readErr, secretkey.ErrWrongKey) || !errors.Is(rotateErr, secretkey.ErrWrongKey) {
				t.Errorf("tenant %s: %v, %v", tenant, readErr, rotateErr)
			}
		}
	}
	if keys, err := right.Read(t.Context(), "a"); err != nil || keys.Current.Text() != stored.Current.Text() {
		t.Errorf("the secret has changed: %v", err)
	}
	if _, _, err := right.decode(prefix+"b", right.encode(prefix+"a", stored)); err == nil {
		t.Error("one tenant's record opens as another's")
	}
}

func TestStoredFormOfATenantsSecrets(t *testing.T) {
	keys := Keys{Current: Key("old")}
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, keys, "", `1 {"current":"b2xk"}`+"\n")
	testenv.ExpectStoredForm(t, store.Encode, store.Decode, keys.rotated(Key("new"), testenv.Epoch, time.Hour), "",
		`1 {"current":"bmV3","retired":[{"key":"b2xk","until":"2027-01-04T01:00:00Z"}]}`+"\n")
}
