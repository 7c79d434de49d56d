package httpcall

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/realclientip/realclientip-go"

	"github.com/weir/weir/internal/retry"
)

// cloudFrontHeader always ends in a port, and has no brackets round an IPv6 address.
const cloudFrontHeader = "Cloudfront-Viewer-Address"

// AddressResolver reads the header in which trusted proxies name their client.
type AddressResolver struct {
	trusted  []netip.Prefix
	header   string
	log      *slog.Logger
	warnings retry.Sometimes
}

// ParseTrusted reads a list of addresses and CIDRs. The error names the entry that is neither.
func ParseTrusted(entries []string) ([]netip.Prefix, error) {
	var trusted []netip.Prefix
	for _, entry := range entries {
		networks, err := realclientip.AddressesAndRangesToIPNets(strings.TrimSpace(entry))
		if err != nil {
			return nil, fmt.Errorf("%q is neither an IP address nor a CIDR such as 10.0.0.0/8", entry)
		}
		trusted = append(trusted, netip.MustParsePrefix(networks[0].String()))
	}
	return trusted, nil
}

// NewAddressResolver takes the networks of the trusted proxies, and the name of their header. An empty
// name means X-Forwarded-For.
func NewAddressResolver(trusted []netip.Prefix, header string, log *slog.Logger) *AddressResolver {
	return &AddressResolver{trusted: trusted, header: http.CanonicalHeaderKey(cmp.Or(strings.TrimSpace(header), "X-Forwarded-For")), log: log}
}

// Client is the peer's address, unless the peer is a trusted proxy that names its client.
func (a *AddressResolver) Client(r *http.Request) string {
	if peer := peerOf(r); !a.trusts(peer) {
		return peer.String()
	}
	return a.Forwarded(r)
}

// Forwarded is the client that the header names, for a peer that is already known to be a proxy. If
// the header names none, it logs a warning and returns the peer's address.
func (a *AddressResolver) Forwarded(r *http.Request) string {
	client, err := a.forwardedFor(r.Header)
	if err == nil {
		return client.String()
	}
	proxy := peerOf(r).String()
	a.warnings.Do(func() {
		a.log.WarnContext(r.Context(), "a trusted proxy did not give its client's address, so all of its clients share the proxy's limits",
			"proxy", proxy, "header", a.header, "error", err)
	})
	return proxy
}

// peerOf gives 127.0.0.1 for a peer on a Unix socket, which has no address.
func peerOf(r *http.Request) net.IP {
	if peer := parseAddress(r.RemoteAddr); peer != nil {
		return peer
	}
	return net.IPv4(127, 0, 0, 1)
}

// forwardedFor reads the header from right to left. Each proxy adds the address of its own peer at
// the right, so the first one that is not a trusted proxy is the client. Whatever stands to the left
// of that came from the client, and is never read.
func (a *AddressResolver) forwardedFor(header http.Header) (net.IP, error) {
	lines := header.Values(a.header)
	if len(lines) > 1 && a.header != "X-Forwarded-For" && a.header != "Forwarded" {
		// Only those two continue over several lines. In any other, a client may have sent the earlier ones.
		lines = lines[len(lines)-1:]
	}
	var client net.IP
	for rest := strings.Join(lines, ","); rest != ""; {
		comma := strings.LastIndexByte(rest, ',')
		entry := strings.TrimSpace(rest[comma+1:])
		rest = rest[:max(comma, 0)]
		if entry == "" {
			continue
		}
		client = a.parseEntry(entry)
		if client == nil {
			return nil, fmt.Errorf("%.60q is not an address", entry)
		}
		if !a.trusts(client) {
			break
		}
	}
	if client == nil {
		return nil, errors.New("the header is missing or empty")
	}
	// If every entry is trusted, the leftmost is a client inside the trusted networks.
	return client, nil
}

// parseEntry reads one entry of the header. It returns nil if that is not an address.
func (a *AddressResolver) parseEntry(entry string) net.IP {
	if a.header == "Forwarded" {
		entry = forParameter(entry)
	}
	entry = strings.Trim(entry, `"`)
	if address := parseAddress(entry); address != nil && a.header != cloudFrontHeader {
		return address
	}
	// Some proxies add a port to an IPv6 address without putting brackets round it.
	if colon := strings.LastIndexByte(entry, ':'); colon >= 0 {
		entry = entry[:colon]
	}
	return parseAddress(entry)
}

// forParameter picks the client out of an entry of Forwarded, such as for=192.0.2.7;proto=https.
func forParameter(entry string) string {
	for parameter := range strings.SplitSeq(entry, ";") {
		name, value, _ := strings.Cut(parameter, "=")
		if strings.EqualFold(strings.TrimSpace(name), "for") {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// parseAddress drops any port, brackets and zone. It returns nil for anything but a host's address.
func parseAddress(text string) net.IP {
	address, err := realclientip.ParseIPAddr(text)
	if err != nil || address.IP.IsUnspecified() {
		return nil
	}
	return address.IP
}

// Trusts says whether a peer is one of the trusted proxies.
func (a *AddressResolver) Trusts(peer netip.Addr) bool {
	return slices.ContainsFunc(a.trusted, func(network netip.Prefix) bool { return network.Contains(peer) })
}

func (a *AddressResolver) trusts(address net.IP) bool {
	peer, _ := netip.AddrFromSlice(address) // An address that is not valid is in no network.
	return a.Trusts(peer.Unmap())
}
