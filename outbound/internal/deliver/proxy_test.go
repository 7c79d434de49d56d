package deliver

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
)

// The test only asks which proxy would be used. Nothing is looked up or dialled.
func TestWhichHostsArePassedToTheProxy(t *testing.T) {
	allowed, private := netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2")
	choose := throughProxy(
		&policy.Outbound{Proxy: "http://proxy.test:3128", Timeout: time.Minute, AllowNetworks: prefixes("127.0.0.1/32")},
		func(_ context.Context, _, host string) ([]netip.Addr, error) {
			if addresses := map[string][]netip.Addr{"allowed.test": {allowed}, "mixed.test": {allowed, private}}[host]; addresses != nil {
				return addresses, nil
			}
			return nil, errors.New("no such host")
		})
	for host, passed := range map[string]bool{
		"127.0.0.1": true, "allowed.test": true, "1.unresolved.test": true,
		"127.0.0.2": false, "[::1]": false, "[::ffff:127.0.0.2]": false, "mixed.test": false, "2130706434": false, "127.2": false, "0x7f.0X2.": false,
	} {
		proxy, err := choose(httptest.NewRequest(http.MethodPost, "http://"+host+"/", nil))
		if (proxy != nil) != passed || errors.Is(err, errNotPublic) == passed {
			t.Errorf("%s: got %v and %v", host, proxy, err)
		}
	}
}
