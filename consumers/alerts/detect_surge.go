package alerts

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
)

// surgeDetector detects subnet_surge: a subnet has too many anonymous hits, from enough different addresses.
type surgeDetector struct {
	*windowSums[subnet]
	minAddresses int
	// blockFor is how long a surging subnet is blocked. It is zero if the policy asks for no block.
	blockFor time.Duration
}

// subnet is what is kept about a subnet besides the sum of its hits.
type subnet struct {
	// rule is that of the latest hit.
	rule string
	// addresses has the addresses with the most recent hits, and no more than minAddresses of them.
	addresses []addressHit
	// operatorsBlockSeen is when the limiter last answered that an operator has blocked the subnet,
	// and operatorsBlockEnds is when that block ends, or zero if it is for good.
	operatorsBlockSeen, operatorsBlockEnds time.Time
}

// addressHit is an address and the time of its latest hit.
type addressHit struct {
	address  netip.Addr
	unixNano int64
}

func (d *surgeDetector) observe(event *events.Event, now time.Time) {
	text, _, _ := strings.Cut(event.IP, "/") // An event gives an IPv6 address as its /64.
	address, err := netip.ParseAddr(text)
	at := eventTime(event, now)
	if err != nil || now.Sub(at) >= d.window {
		return
	}
	sum := d.add(check.Subnet(address).String(), "", event.Count, at, now)
	sum.detail.rule = event.Rule
	sum.detail.noteAddress(addressHit{address, at.UnixNano()}, d.minAddresses)
}

// noteAddress records an address's hit. If the list is full, it replaces the address whose hit is the oldest.
func (n *subnet) noteAddress(hit addressHit, capacity int) {
	oldest := 0
	for i, known := range n.addresses {
		if known.address == hit.address {
			n.addresses[i].unixNano = max(known.unixNano, hit.unixNano)
			return
		}
		if known.unixNano < n.addresses[oldest].unixNano {
			oldest = i
		}
	}
	if len(n.addresses) < capacity {
		n.addresses = append(n.addresses, hit)
	} else if hit.unixNano > n.addresses[oldest].unixNano {
		n.addresses[oldest] = hit
	}
}

func (d *surgeDetector) breaching(now time.Time) tenantBySubject {
	subjects := tenantBySubject{}
	expired := func(hit addressHit) bool { return hit.unixNano <= now.Add(-d.window).UnixNano() }
	for cidr, sum := range d.aboveThreshold(now) {
		if len(sum.detail.addresses) == d.minAddresses && !slices.ContainsFunc(sum.detail.addresses, expired) {
			subjects[cidr] = ""
		}
	}
	return subjects
}

func (d *surgeDetector) describe(alert *admin.Alert, now time.Time) {
	if sum := d.bySubject[alert.Subject]; sum != nil {
		alert.Count, alert.Rule = d.total(sum, now), sum.detail.rule
		alert.Summary = surgeSummary(alert, d.window, d.minAddresses, sum.detail.blockedByOperator(sum.latest, now), now)
	}
}

// needsBlock says whether an alert's subnet has had a hit since it was last known to be blocked. A
// blocked subnet has no hits, because its checks are refused before any rule counts them.
func (d *surgeDetector) needsBlock(alert *admin.Alert) bool {
	sum := d.bySubject[alert.Subject]
	return sum != nil && sum.latest.After(alert.BlockedUntil) && sum.latest.After(sum.detail.operatorsBlockSeen)
}

// blockedByOperator says whether an operator's block is thought to be in force. A hit after the
// block was seen means that it has been lifted.
func (n *subnet) blockedByOperator(latestHit, now time.Time) bool {
	return !latestHit.After(n.operatorsBlockSeen) && (n.operatorsBlockEnds.IsZero() || n.operatorsBlockEnds.After(now))
}

// noteBlock records the block that the limiter says is in force. That is the one that we asked for,
// unless an operator's block lasts longer.
func (d *surgeDetector) noteBlock(alert *admin.Alert, block overrides.Change, now time.Time) {
	if block.Automatic {
		alert.BlockedUntil = block.Until
	} else if sum := d.bySubject[alert.Subject]; sum != nil {
		sum.detail.operatorsBlockSeen, sum.detail.operatorsBlockEnds = now, block.Until
	}
	d.describe(alert, now)
}
