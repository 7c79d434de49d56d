package policy

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
)

const (
	defaultMaxPending = 100_000
	maxQueues         = 32
)

func defaultOutbound() Outbound {
	return Outbound{
		Retry:   []time.Duration{5 * time.Second, time.Minute, 5 * time.Minute, 30 * time.Minute, 2 * time.Hour, 5 * time.Hour, 10 * time.Hour},
		Timeout: 15 * time.Second,
		Queues: map[string]Queue{DefaultQueue: {
			Name: DefaultQueue, Rate: Limit{Count: 100, Window: time.Minute}, PerTenant: true, MaxPending: defaultMaxPending,
		}},
	}
}

func (r *reading) readOutbound(n *node) {
	outbound := &r.policy.Outbound
	r.section(n, keys{
		"allow_networks": intoList(r, &outbound.AllowNetworks, parseAllowedNetwork),
		"retry":          intoList(r, &outbound.Retry, parsePositiveDuration),
		"timeout":        into(r, &outbound.Timeout, parsePositiveDuration),
		"queues": func(n *node) {
			r.named(n, check.Name, func(name string, e entry) { r.within(name, func() { r.readQueue(name, e) }) })
			if len(outbound.Queues) > maxQueues {
				r.faultAt(n.line, "%d queues is more than the %d allowed", len(outbound.Queues), maxQueues)
			}
		},
	})
}

// parseAllowedNetwork takes a lone address for itself alone: what webhooks may reach is never widened.
func parseAllowedNetwork(text string) (netip.Prefix, error) {
	if addr, err := check.ParseAddress(text); err == nil {
		return addr.Prefix(addr.BitLen())
	}
	return check.ParseNetwork(text)
}

// readQueue changes the keys that are given, and keeps the rest of a queue that already exists.
func (r *reading) readQueue(name string, e entry) {
	if !validName.MatchString(name) || strings.Contains(name, ".") {
		r.faultAt(e.line, "a queue's name is up to 64 of a-z 0-9 _ -")
	}
	queue, exists := r.policy.Outbound.Queues[name]
	if !exists {
		queue = Queue{Name: name, PerTenant: true, MaxPending: defaultMaxPending}
	}
	var per []string
	lines := r.section(e.value, keys{
		"rate":        into(r, &queue.Rate, parseRate),
		"per":         intoList(r, &per, oneOf(tenantField)),
		"max_pending": into(r, &queue.MaxPending, countBetween[int64](1, 100_000_000)),
		"final":       intoList(r, &queue.Final, countBetween(300, 599)),
	})
	if lines["per"] != 0 {
		queue.PerTenant = len(per) > 0
	}
	if !exists && lines["rate"] == 0 {
		r.faultAt(e.line, "needs a rate, such as 80/second")
	}
	r.policy.Outbound.Queues[name] = queue
}

func parseRate(text string) (Limit, error) {
	rate, err := ParseLimit(text)
	if err != nil {
		return rate, err
	}
	if rate.Window == 0 {
		return rate, fmt.Errorf("the rate needs a window, such as %d/minute", rate.Count)
	}
	return rate, nil
}
