package alerts

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// surge detects a subnet with too many anonymous hits, from enough addresses.
type surge struct {
	*table[subnet]
	addresses int
	block     time.Duration
}

type subnet struct {
	rule string
	// recent has the addresses seen last, and no more of them than the alert asks for.
	recent []sighting
}

type sighting struct {
	address netip.Addr
	at      int64 // Unix nanoseconds
}

func newSurge(a *policy.SurgeAlert) *surge {
	return &surge{newTable[subnet](a.Within, a.Above), a.Addresses, a.Block}
}

func (s *surge) observe(event *events.Event, now time.Time) {
	text, _, _ := strings.Cut(event.IP, "/")
	address, err := netip.ParseAddr(text)
	at := happened(event, now)
	if err != nil || now.Sub(at) >= s.window {
		return
	}
	seen := &s.add(check.Subnet(address).String(), event.Count, at, now).detail
	seen.rule = event.Rule
	seen.note(sighting{address, at.UnixNano()}, s.addresses)
}

func (n *subnet) note(latest sighting, most int) {
	oldest := 0
	for i, earlier := range n.recent {
		if earlier.address == latest.address {
			n.recent[i].at = max(earlier.at, latest.at)
			return
		}
		if earlier.at < n.recent[oldest].at {
			oldest = i
		}
	}
	if len(n.recent) < most {
		n.recent = append(n.recent, latest)
	} else if latest.at > n.recent[oldest].at {
		n.recent[oldest] = latest
	}
}

func (s *surge) over(now time.Time) (subjects []string) {
	expired := func(seen sighting) bool { return seen.at <= now.Add(-s.window).UnixNano() }
	for cidr, r := range s.table.over(now) {
		if len(r.detail.recent) == s.addresses && !slices.ContainsFunc(r.detail.recent, expired) {
			subjects = append(subjects, cidr)
		}
	}
	return subjects
}

func (s *surge) describe(alert *alertadmin.Alert, now time.Time) {
	if r := s.rows[alert.Subject]; r != nil {
		alert.Count, alert.Rule = s.total(r, now), r.detail.rule
		alert.Summary = surgeSummary(alert, s.window, s.addresses, now)
	}
}

// needsBlock says that the policy blocks, and that the subnet has had hits since its last block ended.
func (s *surge) needsBlock(alert *alertadmin.Alert) bool {
	r := s.rows[alert.Subject]
	return s.block > 0 && r != nil && r.latest.After(alert.BlockedUntil)
}
