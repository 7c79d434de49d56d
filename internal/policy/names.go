package policy

import (
	"fmt"
	"maps"
	"slices"

	"github.com/weir/weir/internal/suggest"
)

// CheckTier returns an error unless the policy has the tier.
func (p *Policy) CheckTier(name string) error {
	if _, ok := p.Tiers[name]; !ok {
		return fmt.Errorf("no tier is named %.64q%s", name, hintAmong(name, p.Tiers))
	}
	return nil
}

// CheckRule returns an error unless the policy has the rule.
func (p *Policy) CheckRule(name string) error {
	if p.byName[name] == nil {
		return fmt.Errorf("no rule is named %.64q%s", name, hintAmong(name, p.byName))
	}
	return nil
}

// hintAmong suggests one of a map's keys in place of an unknown name. It does not search a large map,
// because a file can hold a thousand wrong names, and callers can send any number.
func hintAmong[T any](unknown string, known map[string]T) string {
	const maxSearched = 1000
	if len(known) > maxSearched {
		return ""
	}
	return suggest.Hint(unknown, slices.Sorted(maps.Keys(known)))
}

// CheckLimit returns an error unless a tenant can be given this limit for the rule or queue of that name.
func (p *Policy) CheckLimit(name string, limit Limit) error {
	if queue, ok := p.Outbound.Queues[name]; ok {
		if !queue.PerTenant {
			return fmt.Errorf("queue %q has one bucket for all, so a tenant cannot have a rate of its own", name)
		}
		if !limit.IsAmount() {
			return fmt.Errorf("queue %q needs a rate, such as 100/minute; 0 pauses it", name)
		}
		return checkWindow(limit, LeakyBucket)
	}
	if err := p.CheckRule(name); err != nil {
		return err
	}
	if !p.byName[name].Limited {
		return fmt.Errorf("rule %q has no limit to replace", name)
	}
	return checkWindow(limit, p.byName[name].Algorithm)
}

func checkWindow(limit Limit, algorithm Algorithm) error {
	switch {
	case algorithm == Concurrency && limit.Window != 0:
		return fmt.Errorf("a concurrency limit is a bare number, such as %d", limit.Count)
	case algorithm != Concurrency && limit.Window == 0 && limit.Count != 0:
		return fmt.Errorf("the limit needs a window, such as %d/minute", limit.Count)
	}
	return nil
}
