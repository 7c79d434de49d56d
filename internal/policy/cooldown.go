package policy

import (
	"fmt"
	"slices"
	"time"
)

const (
	// CooldownGrace is how long after a counter's first refusal further ones do not count towards a
	// cooldown. Those calls were on their way before the caller could know of the wait.
	CooldownGrace = 250 * time.Millisecond
	// MaxCooldown bounds each step of a cooldown, and how long its steps are remembered.
	MaxCooldown = 30 * day

	maxCooldownSteps = 16
)

// Cooldown shuts out a counter whose caller ignores its waits, for longer each time.
type Cooldown struct {
	// After is how many calls made too early, within one window, start a cooldown.
	After int64
	// For holds the length of the first cooldown, of the second, and so on. The last one repeats.
	For []time.Duration
	// Forget is how long after a cooldown's end the steps start again from the first.
	Forget time.Duration
}

// CooldownDocument is a rule's cooldown in a [Document].
type CooldownDocument struct {
	After  int64    `json:"after"`
	For    []string `json:"for"`
	Forget string   `json:"forget"`
}

func (c *Cooldown) document() *CooldownDocument {
	if c == nil {
		return nil
	}
	return &CooldownDocument{After: c.After, For: convertEach(c.For, FormatDuration), Forget: FormatDuration(c.Forget)}
}

// HasCooldowns says whether any rule has a cooldown.
func (p *Policy) HasCooldowns() bool { return p.hasCooldowns }

// CountsOneCaller says whether each of the rule's counters belongs to a single caller.
func (r *Rule) CountsOneCaller() bool { return r.countsBy(principalField, "user", "token", "api_key") }

func (r *fileReader) readCooldown(n *node) *Cooldown {
	cooldown, before := &Cooldown{Forget: day}, len(r.faults)
	lines := r.readKeys(n, keyReaders{
		"after":  into(r, &cooldown.After, countBetween[int64](1, 1_000_000)),
		"for":    intoList(r, &cooldown.For, parseCooldownLength),
		"forget": into(r, &cooldown.Forget, parseCooldownLength),
	})
	switch {
	case len(r.faults) > before:
	case cooldown.After == 0 || len(cooldown.For) == 0:
		r.faultAt(n.line, "needs after and for, as in {after: 20, for: [5m, 1h]}")
	case len(cooldown.For) > maxCooldownSteps:
		r.faultAt(lines["for"], "for: %d steps is more than the %d allowed", len(cooldown.For), maxCooldownSteps)
	case !slices.IsSorted(cooldown.For):
		r.warnAt(lines["for"], "for: a later step is shorter than an earlier one")
	}
	return cooldown
}

func parseCooldownLength(text string) (time.Duration, error) {
	length, err := parsePositiveDuration(text)
	if err == nil && length > MaxCooldown {
		err = fmt.Errorf("%q is longer than 30 days; to shut a caller out for good, use weir block", text)
	}
	return length, err
}

// checkCooldown reports a cooldown that cannot work on its rule, or that would hurt bystanders.
func (r *fileReader) checkCooldown(rule *Rule, line int) {
	if rule.Cooldown == nil {
		return
	}
	if !rule.Limited || rule.Algorithm == Concurrency {
		r.faultAt(line, "cooldown: needs a limit with a window, since only that tells a caller how long to wait")
		return
	}
	const advice = "so one caller could shut out the rest; count per principal"
	switch {
	case rule.CountsOneCaller():
	case rule.countsBy(ipField):
		// An address is the only name that an anonymous caller has.
	case rule.countsBy("account"):
		r.warnAt(line, "cooldown: anyone who names an account shares its counter, so a stranger could shut out its owner; count per [account, ip]")
	case rule.PerTenant():
		r.warnAt(line, "cooldown: all of a tenant's callers share this counter, "+advice)
	default:
		r.warnAt(line, "cooldown: many callers share this counter, "+advice)
	}
	if limit := rule.Limit; rule.IsBucket() && limit.Count > 0 && max(rule.Block, limit.Window/time.Duration(limit.Count)) <= CooldownGrace {
		r.warnAt(line, "cooldown: at %s a wait is over within %s, too soon to tell who ignores it; add \"block: 2s\"", limit, FormatDuration(CooldownGrace))
	}
}

// IsBucket says whether the rule's counters drain at the rate of the limit.
func (r *Rule) IsBucket() bool { return r.Algorithm == TokenBucket || r.Algorithm == LeakyBucket }
