package check

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// ParseAddress reads an address with or without a port, brackets or a zone. An IPv4 address that is
// written as IPv6, such as ::ffff:192.0.2.7, comes back as IPv4.
func ParseAddress(text string) (netip.Addr, error) {
	text = strings.TrimSpace(text)
	bare := text
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		bare = text[1 : len(text)-1]
	}
	addr, err := netip.ParseAddr(bare)
	if err != nil {
		withPort, err := netip.ParseAddrPort(text)
		if err != nil {
			return addr, fmt.Errorf("%.60q is not an IP address", text)
		}
		addr = withPort.Addr()
	}
	return addr.Unmap().WithZone(""), nil
}

// ParseNetwork reads a CIDR or a single address. A single IPv6 address stands for its /64, because
// that is how Weir counts it.
func ParseNetwork(text string) (netip.Prefix, error) {
	if addr, err := ParseAddress(text); err == nil {
		return ClientNetwork(addr), nil
	}
	prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil {
		return prefix, fmt.Errorf("%.60q is neither an IP address nor a CIDR such as 192.0.2.0/24", text)
	}
	const mappedBits = 96 // The length of the ::ffff: prefix before an IPv4 address.
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	return prefix.Masked(), nil
}

// ClientNetwork is the network that counts as one client: an IPv4 address, or an IPv6 /64.
func ClientNetwork(addr netip.Addr) netip.Prefix { return network(addr, 32, 64) }

// Subnet is the /24 or /48 around an address.
func Subnet(addr netip.Addr) netip.Prefix { return network(addr, 24, 48) }

// countedAs returns the text under which an address is counted. One subscriber usually has a whole
// IPv6 /64, and could otherwise use a new address for every call.
func countedAs(addr netip.Addr, written string) string {
	if !addr.Is4() {
		return ClientNetwork(addr).String()
	}
	// An IPv4 address has only one spelling in digits and points, since leading zeros do not parse.
	if written != "" && !slices.ContainsFunc([]byte(written), func(b byte) bool { return b != '.' && (b < '0' || b > '9') }) {
		return written
	}
	return addr.String()
}

func network(addr netip.Addr, v4Bits, v6Bits int) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(addr, v4Bits).Masked()
	}
	return netip.PrefixFrom(addr, v6Bits).Masked()
}
