package secret

import (
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/golden"
)

func TestStoredFormOfATenantsSecrets(t *testing.T) {
	keys := Keys{Current: Key("old")}
	golden.Expect(t, keys, "", `1 {"current":"b2xk"}`+"\n")
	golden.Expect(t, keys.rotated(Key("new"), testenv.Epoch, time.Hour), "",
		`1 {"current":"bmV3","retired":[{"key":"b2xk","until":"2027-01-04T01:00:00Z"}]}`+"\n")
}
