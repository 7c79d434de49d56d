package deliver

import (
	"net/netip"
	"slices"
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
