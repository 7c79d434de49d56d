package httpcall_test

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/weir/weir/limiter/internal/httpcall"
)

// proxy is the peer of every request that httptest makes.
const proxy = "192.0.2.1"

// resolve sends the same request twice. Each line of value is a header line of its own.
func resolve(t *testing.T, header, value string) (address string, warnings int) {
	t.Helper()
	var logged strings.Builder
	trusted, err := httpcall.ParseTrusted([]string{proxy, " 10.0.0.0/8 ", "::ffff:198.18.0.0/112", "2001:db8:ffff::1"})
	if err != nil {
		t.Fatal(err)
	}
	resolver := httpcall.NewAddressResolver(trusted, header, slog.New(slog.NewTextHandler(&logged, nil)))
	request := httptest.NewRequest(http.MethodGet, "/", nil)
	for line := range strings.Lines(value) {
		request.Header.Add(header, strings.TrimSuffix(line, "\n"))
	}
	resolver.Client(request)
	return resolver.Client(request), strings.Count(logged.String(), "level=WARN")
}

func TestTheFormsThatProxiesSendAreRead(t *testing.T) {
	for _, c := range []struct{ header, value, want string }{
		{"X-Forwarded-For", "203.0.113.7", "203.0.113.7"},
		{"x-forwarded-for", "198.51.100.1,203.0.113.7:4711 , 10.1.1.1", "203.0.113.7"},
		{"X-Forwarded-For", "198.51.100.1, 203.0.113.7\n10.1.1.1", "203.0.113.7"},
		{"X-Forwarded-For", "forged, 203.0.113.7, ", "203.0.113.7"},
		{"X-Forwarded-For", "10.2.2.2, 10.1.1.1", "10.2.2.2"},
		{"X-Forwarded-For", "::ffff:203.0.113.7", "203.0.113.7"},
		{"X-Forwarded-For", "[2001:db8::1]:4711", "2001:db8::1"},
		{"X-Forwarded-For", "2001:db8::1:46532", "2001:db8::1"},
		{"X-Forwarded-For", "2001:db8::1%" + strings.Repeat("z", 600), "2001:db8::1"},
		{"Forwarded", `for=198.51.100.1, for="[2001:db8::1]:80"`, "2001:db8::1"},
		{"Forwarded", `proto=https; For="203.0.113.7:_port";by=10.1.1.1`, "203.0.113.7"},
		{"CF-Connecting-IP", "203.0.113.7", "203.0.113.7"},
		{"X-Real-IP", "198.51.100.1\n10.2.2.2", "10.2.2.2"},
		{"X-Original-Forwarded-For", "198.51.100.1, 203.0.113.7, 10.1.1.1", "203.0.113.7"},
		{"CloudFront-Viewer-Address", "203.0.113.7:46532", "203.0.113.7"},
		{"CloudFront-Viewer-Address", "2001:db8:85a3:0:0:8a2e:370:7334:46532", "2001:db8:85a3::8a2e:370:7334"},
		{"CloudFront-Viewer-Address", "2001:db8::1:4711", "2001:db8::1"},
		{"CloudFront-Viewer-Address", "[2001:db8::1]:4711", "2001:db8::1"},
	} {
		if got, warnings := resolve(t, c.header, c.value); got != c.want || warnings != 0 {
			t.Errorf("%s: %.60q gave %s and %d warnings, want %s", c.header, c.value, got, warnings, c.want)
		}
	}
}

func TestAnyOtherFormIsLoggedAndTheProxyIsCharged(t *testing.T) {
	for _, c := range []struct{ header, value string }{
		{"X-Forwarded-For", ""},
		{"X-Forwarded-For", "198.51.100.1, unknown"},
		{"X-Forwarded-For", "0.0.0.0"},
		{"Forwarded", "for=198.51.100.1, for=_hidden"},
		{"Forwarded", "for=198.51.100.1, proto=https"},
		{"CF-Connecting-IP", "client.example"},
	} {
		if got, warnings := resolve(t, c.header, c.value); got != proxy || warnings != 1 {
			t.Errorf("%s: %q gave %s and %d warnings", c.header, c.value, got, warnings)
		}
	}
}

func FuzzWhatAClientSendsIsNeverBelieved(f *testing.F) {
	f.Add("198.51.100.1")
	f.Add(`for="[::1]:1",`)
	f.Fuzz(func(t *testing.T, sent string) {
		for header, added := range map[string]string{"X-Forwarded-For": ", 203.0.113.7", "Forwarded": ", for=203.0.113.7"} {
			if got, _ := resolve(t, header, sent+added); got != "203.0.113.7" {
				t.Errorf("%s: got %s", header, got)
			}
			if got, _ := resolve(t, header, sent); netip.MustParseAddr(got).Zone() != "" {
				t.Errorf("%s: got %s", header, got)
			}
		}
	})
}
