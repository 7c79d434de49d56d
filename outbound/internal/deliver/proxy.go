package deliver

import (
	"context"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
)

// proxyLookupTimeout bounds the lookup of a name that the proxy will look up again. Where only the proxy can
// reach the outside, the lookup may get no answer at all.
const proxyLookupTimeout = 2 * time.Second

// numericHost matches a host whose last label is a number, such as 2130706433 or 0x7f.1.
// That is an address to many proxies, although it is not to Go.
var numericHost = regexp.MustCompile(`(?i)(^|\.)(\d+|0x[0-9a-f]*)\.?$`)

type lookupFunc func(ctx context.Context, network, host string) ([]netip.Addr, error)

// throughProxy returns the function with which a transport chooses the policy's proxy for each request.
//
// It is the proxy that dials the receiver, so Weir cannot check the address that is really used. It refuses
// what it can see: an address in the URL, and a name that it resolves itself to any address that is not
// allowed. A name that it cannot resolve is left to the proxy.
func throughProxy(settings *policy.Outbound, lookup lookupFunc) func(*http.Request) (*url.URL, error) {
	proxy, _ := url.Parse(settings.Proxy) // The policy has checked it.
	return func(request *http.Request) (*url.URL, error) {
		var addresses []netip.Addr
		host := request.URL.Hostname()
		if literal, err := netip.ParseAddr(host); err == nil {
			addresses = append(addresses, literal)
		} else if numericHost.MatchString(host) {
			return nil, errNotPublic
		} else {
			ctx, cancel := context.WithTimeout(request.Context(), min(proxyLookupTimeout, settings.Timeout/2))
			defer cancel()
			addresses, _ = lookup(ctx, "ip", host)
		}
		if slices.ContainsFunc(addresses, func(addr netip.Addr) bool { return !reachable(addr, settings.AllowNetworks) }) {
			return nil, errNotPublic
		}
		return proxy, nil
	}
}
