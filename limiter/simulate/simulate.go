// Package simulate tells whom a policy would have refused. It reads access logs, or a recording of what the
// limiters were asked, and runs those calls through the engine, on the memory store and with their own times
// as the clock. It serves `weir simulate`. To try a policy from a program, use package limitertest.
package simulate

import (
	"context"
	"iter"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// Config describes one simulation.
type Config struct {
	Draft *policy.Policy
	// Current is the policy to compare the draft with. It may be nil.
	Current *policy.Policy
	// Calls should come in the order of their times.
	Calls iter.Seq[Call]
}

// Call is a check, a request from an access log, or a settlement.
type Call struct {
	Time time.Time
	*Asked
}

// Asked is what a call asks. Calls may share one, so it is never changed.
type Asked struct {
	// Draft and Current hold the checks to make under each policy, which differ if their routes do.
	// There is nearly always one. If there are more, the first that is refused refuses the call.
	Draft, Current []*check.Request
	// Settlement is nil for anything but a settlement, which has no checks.
	Settlement *check.Settlement
	// TenantTier is the tier that an operator had given the call's tenant, if any.
	TenantTier string
	// Turn is the id that the limiter made for the check's turn, by which a later settlement may give that back.
	Turn string
}

// Run decides every call, unless ctx ends first.
func Run(ctx context.Context, cfg Config) (Report, error) {
	var report Report
	clock := func() time.Time { return report.To }
	draft := newTrial(cfg.Draft, clock)
	var changes *comparison
	if cfg.Current != nil {
		changes = &comparison{current: newTrial(cfg.Current, clock)}
	}
	for call := range cfg.Calls {
		if err := ctx.Err(); err != nil {
			return report, err
		}
		if report.From.IsZero() {
			report.From = call.Time.UTC()
		}
		if call.Time.Before(report.To) {
			report.Late++ // The clock never goes back, since counters that have expired are gone.
		} else {
			report.To = call.Time.UTC()
		}
		if call.Settlement == nil {
			report.Checks++
		}
		verdict := draft.decide(ctx, call.Asked, call.Draft)
		if changes != nil {
			changes.add(verdict, changes.current.decide(ctx, call.Asked, call.Current))
		}
	}
	report.Totals, report.Warnings = draft.totals(), draft.warnings("the draft")
	if changes != nil {
		report.Against = changes.report()
		report.Warnings = append(report.Warnings, changes.current.warnings("the current policy")...)
	}
	return report, ctx.Err()
}

// comparison counts the calls that the draft decides otherwise than the current policy.
type comparison struct {
	current                    *trial
	newlyRefused, newlyAllowed refusals
}

func (c *comparison) add(draft, current verdict) {
	switch {
	case draft.refusedCaller != "" && current.allowed:
		c.newlyRefused.add(draft.refusedCaller)
	case current.refusedCaller != "" && draft.allowed:
		c.newlyAllowed.add(current.refusedCaller)
	}
}

func (c *comparison) report() *Against {
	return &Against{Totals: c.current.totals(), NewlyRefused: c.newlyRefused.report(), NewlyAllowed: c.newlyAllowed.report()}
}
