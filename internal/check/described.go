package check

import (
	"net/netip"

	"github.com/weir/weir/subjects"
)

// Described returns the request that [Parse] would make of a check from an address. It is for a check
// that Weir itself put together from a policy's route, and so validates nothing.
func Described(c subjects.Check, from netip.Addr) *Request {
	c.IP, c.Cost = countedAs(from, ""), max(c.Cost, 1)
	return &Request{Check: c, Addr: from}
}
