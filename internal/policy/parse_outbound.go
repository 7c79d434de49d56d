package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/secreturl"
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

func (r *fileReader) readOutbound(n *node) {
	outbound := &r.policy.Outbound
	r.readKeys(n, keyReaders{
		"allow_networks": intoList(r, &outbound.AllowNetworks, parseAllowedNetwork),
		"retry":          intoList(r, &outbound.Retry, parsePositiveDuration),
		"timeout":        into(r, &outbound.Timeout, parsePositiveDuration),
		"proxy":          into(r, &outbound.Proxy, parseProxy),
		"queues": func(n *node) {
			r.eachEntry(n, check.Name, func(name string, e entry) { r.inSection(name, func() { r.readQueue(name, e) }) })
			if len(outbound.Queues) > maxQueues {
				r.faultAt(n.line, "%d queues is more than the %d allowed", len(outbound.Queues), maxQueues)
			}
		},
	})
}

// parseAllowedNetwork reads a network that is given some trust. Unlike [check.ParseNetwork], it does
// not widen a single IPv6 address to its /64.
func parseAllowedNetwork(text string) (netip.Prefix, error) {
	if addr, err := check.ParseAddress(text); err == nil {
		return addr.Prefix(addr.BitLen())
	}
	return check.ParseNetwork(text)
}

// readQueue changes the keys that are given, and keeps the rest of a queue that already exists.
func (r *fileReader) readQueue(name string, e entry) {
	if !validName.MatchString(name) || strings.Contains(name, ".") {
		r.faultAt(e.line, "a queue's name is up to 64 of a-z 0-9 _ -")
	}
	queue, exists := r.policy.Outbound.Queues[name]
	if !exists {
		queue = Queue{Name: name, PerTenant: true, MaxPending: defaultMaxPending}
	}
	var per []string
	lines := r.readKeys(e.value, keyReaders{
		"rate":           into(r, &queue.Rate, parseRate),
		"per":            intoList(r, &per, oneOf(tenantField)),
		"max_pending":    into(r, &queue.MaxPending, countBetween[int64](1, 100_000_000)),
		"final":          intoList(r, &queue.Final, countBetween(300, 599)),
		"keep_delivered": into(r, &queue.KeepDelivered, parseKeepDelivered),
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
	if rate.Dollars {
		return rate, fmt.Errorf("%q is dollars, but a queue counts webhooks", text)
	}
	if err == nil && rate.Window == 0 {
		return rate, fmt.Errorf("the rate needs a window, such as %d/minute", rate.Count)
	}
	return rate, err
}

// parseProxy reads the URL of an egress proxy. Its errors quote no part of it, since it may hold a password.
func parseProxy(text string) (string, error) {
	if err := secreturl.Check(text); err != nil {
		return "", err
	}
	proxy, err := url.Parse(text)
	if err != nil || !slices.Contains([]string{"http", "https", "socks5", "socks5h"}, proxy.Scheme) ||
		proxy.Hostname() == "" || strings.Trim(proxy.Path, "/") != "" || proxy.RawQuery != "" {
		return "", errors.New("must be an http, https or socks5 URL without a path, such as http://egress:3128")
	}
	return proxy.String(), nil
}

func parseKeepDelivered(text string) (time.Duration, error) {
	keep, err := ParseDuration(text)
	if err == nil && keep != 0 && keep < time.Second {
		err = errors.New("must be 0, or at least 1s")
	}
	return keep, err
}
