package deliver

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/queue"
)

func TestOnlyPublicAndAllowedAddressesAreReachable(t *testing.T) {
	expect := func(want bool, allowed []netip.Prefix, addresses string) {
		t.Helper()
		for _, text := range strings.Fields(addresses) {
			if reachable(netip.MustParseAddr(text), allowed) != want {
				t.Errorf("%s with %v allowed: reachable is %v", text, allowed, !want)
			}
		}
	}
	expect(false, nil, `0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.127.255.255 127.0.0.1 127.255.0.9 168.63.129.16 169.254.169.254
		172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.18.0.1 198.19.255.255 198.51.100.1 203.0.113.1
		224.0.0.1 240.0.0.1 255.255.255.255
		:: ::1 ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::ffff:0:a00:1 64:ff9b::7f00:1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 100::1
		2001::1 2001:db8::1 2002:7f00:1:: 3fff::1 5f00::1 fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1`)
	expect(true, nil, `1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 192.169.0.1 198.20.0.0
		223.255.255.255 ::ffff:8.8.8.8 64:ff9b::808:808 2001:200::1 2001:4860:4860::8888 2a00::1`)
	allowed := prefixes("10.1.0.0/16", "fe80::/64")
	expect(true, allowed, "10.1.2.3 ::ffff:10.1.2.3 64:ff9b::a01:203 fe80::1%eth0 1.1.1.1")
	expect(false, allowed, "10.2.0.1 127.0.0.1 fe80:0:0:1::1")
	if reachable(netip.Addr{}, allowed) {
		t.Error("no address is reachable")
	}
}

func TestPausesFollowTheScheduleWithJitter(t *testing.T) {
	now, settings := time.Now(), &policy.Outbound{Retry: []time.Duration{5 * time.Second, 10 * time.Hour}}
	for i, pause := range settings.Retry {
		shortest, longest := 2*pause, time.Duration(0)
		for range 500 {
			due, _ := planRetry(&queue.Webhook{Attempts: i + 1}, attemptResult{status: 500}, settings, now)
			shortest, longest = min(shortest, due.Sub(now)), max(longest, due.Sub(now))
		}
		if shortest < pause*8/10 || shortest > pause*9/10 || longest < pause*11/10 || longest > pause*12/10+1 {
			t.Errorf("a pause of %v ranges from %v to %v", pause, shortest, longest)
		}
	}
	if due, _ := planRetry(&queue.Webhook{Attempts: 1}, attemptResult{status: 429, retryAfter: time.Minute}, settings, now); due.Sub(now) != time.Minute {
		t.Errorf("with Retry-After, the pause is %v", due.Sub(now))
	}
	if due, _ := planRetry(&queue.Webhook{Attempts: 1}, attemptResult{status: 429, retryAfter: 1000 * time.Hour}, settings, now); due.Sub(now) != maxRetryAfter {
		t.Errorf("with a very long Retry-After, the pause is %v", due.Sub(now))
	}
}
