package httplimit

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/realclientip/realclientip-go"
)

// proxies finds a request's client behind the proxies that are trusted.
type proxies struct {
	networks  []net.IPNet
	forwarded realclientip.Strategy
}

// newProxies returns an error that begins with the name of the wrong setting.
func newProxies(trusted []string, header string) (proxies, error) {
	var p proxies
	for _, entry := range trusted {
		network, err := realclientip.AddressesAndRangesToIPNets(strings.TrimSpace(entry))
		if err != nil {
			return p, fmt.Errorf("TrustedProxies: %q is neither an IP address nor a CIDR such as 10.0.0.0/8", entry)
		}
		p.networks = append(p.networks, network...)
	}
	if header != "" && len(trusted) == 0 {
		return p, errors.New("ProxyHeader: is believed only from TrustedProxies, and there are none")
	}
	var err error
	switch header = http.CanonicalHeaderKey(cmp.Or(strings.TrimSpace(header), "X-Forwarded-For")); header {
	case "X-Forwarded-For", "Forwarded":
		p.forwarded, err = realclientip.NewRightmostTrustedRangeStrategy(header, p.networks)
	default:
		p.forwarded, err = realclientip.NewSingleIPHeaderStrategy(header)
	}
	if err != nil {
		return p, fmt.Errorf("ProxyHeader: %w", err)
	}
	return p, nil
}

// clientAddress judges the peer first: the library's strategies look only at headers. A peer on a
// Unix socket has no address, and counts as 127.0.0.1.
func (p proxies) clientAddress(r *http.Request) string {
	peer, err := realclientip.ParseIPAddr(r.RemoteAddr)
	if err != nil {
		peer.IP = net.IPv4(127, 0, 0, 1)
	}
	if !slices.ContainsFunc(p.networks, func(network net.IPNet) bool { return network.Contains(peer.IP) }) {
		return peer.IP.String()
	}
	// Parsing again drops a zone, which can be any text.
	if forwarded, err := realclientip.ParseIPAddr(p.forwarded.ClientIP(r.Header, r.RemoteAddr)); err == nil {
		return forwarded.IP.String()
	}
	return peer.IP.String()
}
