package check

import (
	"fmt"
	"net/netip"
	"strings"
)

// ParseAddress reads an address with or without a port, brackets or a zone. IPv4-mapped is IPv4.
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

// ParseNetwork reads a CIDR. A lone address stands for what it is counted with: itself, or its IPv6 /64.
func ParseNetwork(text string) (netip.Prefix, error) {
	if addr, err := ParseAddress(text); err == nil {
		return network(addr, 32, 64), nil
	}
	prefix, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil {
		return prefix, fmt.Errorf("%.60q is neither an IP address nor a CIDR such as 192.0.2.0/24", text)
	}
	const mappedBits = 96
	if prefix.Addr().Is4In6() && prefix.Bits() >= mappedBits {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-mappedBits)
	}
	return prefix.Masked(), nil
}

// Subnet is the /24 or /48 around an address.
func Subnet(addr netip.Addr) netip.Prefix { return network(addr, 24, 48) }

// counted is the text under which an address is counted.
func counted(addr netip.Addr) string {
	if addr.Is4() {
		return addr.String()
	}
	return network(addr, 32, 64).String()
}

func network(addr netip.Addr, v4Bits, v6Bits int) netip.Prefix {
	if addr.Is4() {
		return netip.PrefixFrom(addr, v4Bits).Masked()
	}
	return netip.PrefixFrom(addr, v6Bits).Masked()
}
