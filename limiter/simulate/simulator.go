// Package simulate tells whom a policy would have refused. It reads access logs, or a recording of what the
// limiters were asked, and runs those calls through the engine, on the memory store and with their own times
// as the clock. It serves `weir simulate`. To try a policy from a program, use package limitertest.
package simulate

import (
	"context"
	"time"
)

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
		verdict := draft.decide(ctx, call, call.Draft)
		if changes != nil {
			changes.add(verdict, changes.current.decide(ctx, call, call.Current))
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
