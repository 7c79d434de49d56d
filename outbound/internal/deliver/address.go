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

var (
	// specialIPv4 lists what IANA's special-purpose registry marks as not globally reachable. It adds multicast,
	// and the address at which Azure serves its virtual machines.
	specialIPv4 = prefixes(
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16", "172.16.0.0/12",
		"192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24",
		"203.0.113.0/24", "224.0.0.0/3",
	)
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	// specialIPv6 lists the parts of globalIPv6 that are not public: protocol assignments such as Teredo,
	// documentation and 6to4.
	specialIPv6 = prefixes("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20")
	// nat64 addresses lead to the IPv4 address in their last four bytes.
	nat64 = netip.MustParsePrefix("64:ff9b::/96")
)

func prefixes(texts ...string) (parsed []netip.Prefix) {
	for _, text := range texts {
		parsed = append(parsed, netip.MustParsePrefix(text))
	}
	return parsed
}

// reachable says whether a webhook may connect to the address, because it is public or in an allowed network.
func reachable(addr netip.Addr, allowed []netip.Prefix) bool {
	addr = addr.Unmap().WithZone("")
	within := func(networks []netip.Prefix) bool {
		return slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(addr) })
	}
	switch {
	case within(allowed):
		return true
	case nat64.Contains(addr):
		return reachable(netip.AddrFrom4([4]byte(addr.AsSlice()[12:])), allowed)
	case addr.Is4():
		return !within(specialIPv4)
	default:
		return globalIPv6.Contains(addr) && !within(specialIPv6)
	}
}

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
