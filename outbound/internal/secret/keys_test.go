package secret

import (
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/formattest"
)

func TestStoredFormOfATenantsSecrets(t *testing.T) {
	keys := Keys{Current: Key("old")}
	formattest.Expect(t, keys, "", `1 {"current":"b2xk"}`+"\n")
	formattest.Expect(t, keys.rotated(Key("new"), testenv.Epoch, time.Hour), "",
		`1 {"current":"bmV3","retired":[{"key":"b2xk","until":"2027-01-04T01:00:00Z"}]}`+"\n")
}
