package policy

import (
	"strings"
	"testing"
)

func TestAProxysPasswordIsNeverShown(t *testing.T) {
	for _, bad := range []string{"weir:hunter2@egress:3128", "ftp://weir:hunter2@egress", "http://weir:hunter2@egress/path", "http://weir:hunter2/x@egress"} {
		if _, err := parseProxy(bad); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v", bad, err)
		}
	}
	proxy, err := parseProxy("HTTP://weir:hunter2@egress:3128")
	if shown := (Outbound{Proxy: proxy}).document().Proxy; err != nil || shown != "http://egress:3128" {
		t.Errorf("it is shown as %q: %v", shown, err)
	}
}
