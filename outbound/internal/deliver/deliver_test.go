package deliver

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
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

func TestURLsAreSentAsABrowserWouldSendThem(t *testing.T) {
	for typed, want := range map[string]string{
		"https://example.com/h?text=gól":          "https://example.com/h?text=g%C3%B3l",
		"https://example.com/h?text=g%C3%B3l+1%":  "https://example.com/h?text=g%C3%B3l+1%",
		`https://example.com/a b?q="it's" <b>&{}`: "https://example.com/a%20b?q=%22it%27s%22%20%3Cb%3E&{}",
		"https://example.com/a%2Fb/gól/{id}":      "https://example.com/a%2Fb/g%C3%B3l/%7Bid%7D",
		"https://example.com/a/./b/../c//d/?#top": "https://example.com/a/c//d/?",
		"HTTPS://Bücher.Example:443":              "https://xn--bcher-kva.example",
		"http://rené:heslo@faß.example:8080/":     "http://ren%C3%A9:heslo@xn--fa-hia.example:8080/",
		"http://My_Service.example:/":             "http://my_service.example/",
		"http://[2001:DB8::80]:80/":               "http://[2001:db8::80]/",
	} {
		for _, text := range []string{typed, want} {
			if got, err := NormalizeURL(text); got != want {
				t.Errorf("%s is sent as %s (%v), want %s", text, got, err, want)
			}
		}
	}
}

func TestOnlyTheOldestBacklogsAreReportedAndOnlyIfThePolicyHasTheAlert(t *testing.T) {
	var backlogs []Backlog
	for i := range int64(maxBacklogEvents + 50) {
		backlogs = append(backlogs, Backlog{Counts: admin.Counts{Pending: 1}, Oldest: time.UnixMilli(5000 - i)})
	}
	now, oldest := time.UnixMilli(10_000), backlogs[len(backlogs)-1].Oldest
	if got := tooOld(&policy.LastingAlert{For: time.Second}, backlogs, now); len(got) != maxBacklogEvents || !got[0].Oldest.Equal(oldest) {
		t.Errorf("%d are reported, the first since %v", len(got), got[0].Oldest)
	}
	if got := tooOld(nil, backlogs, now); len(got) > 0 {
		t.Errorf("%d are reported without an alert", len(got))
	}
}
