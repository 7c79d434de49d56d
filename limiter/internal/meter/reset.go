package meter

import (
	"context"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// BeginReset is called before the request's counters are reset, under one rule or else under all. It
// keeps a restore that is under way from filling them again. The caller passes the names of the rules that
// were reset to record, which keeps a later restore from doing so. A reset that another replica was
// asked for is recorded by that replica.
func (m *Meter) BeginReset(ctx context.Context, request *check.Request, onlyRule string, askedElsewhere bool) (record func(rules []string)) {
	const keep = time.Hour // A restore that begins later than this will find the reset in the history.
	m.table.startNewDegradedSpans()
	if askedElsewhere {
		return func([]string) {}
	}
	p, now := m.Engine.Policy(), m.Engine.Now()
	call := policy.Call{Request: request, AppliedTier: request.Tier}
	var notes []metering.Record
	var ops []store.Op
	for _, rule := range p.Rules {
		if !rule.Meter || !engine.ResetCovers(rule, onlyRule) {
			continue
		}
		if counter, lacking := rule.Counter(call); lacking == "" {
			terms := termsOf(m.Engine, p, rule, request.Tenant, request.Tier, now)
			terms.At = metering.Stamp{} // The request need not name the tenant or tier that checks do.
			notes = append(notes, metering.Record{Key: engine.MeteredKey(rule, call), Counter: counter, Day: metering.DayOf(now, p.Zone), Terms: terms})
			gate := store.Gate{Key: counter, Tenant: engine.CounterTenant(rule, request.Tenant)}
			condition, _ := m.markers.inspect(ctx, m.partitionOf(request.Tenant, gate)) // If the store fails, so does the reset.
			ops = append(ops, m.receiptBeside(store.SaveReceipt, request.Tenant, gate, restoreID(counter, condition), keep.Milliseconds()))
		}
	}
	stamp := metering.StampAt(now.UnixMilli())
	if results, err := apply(ctx, m.Engine, ops); err == nil && len(results) > 0 {
		stamp.MS = results[0].Now
	}
	return func(rules []string) {
		for _, note := range notes {
			if note.Reset = stamp; slices.Contains(rules, note.Rule) {
				m.table.addNote(note)
			}
		}
		signal(m.table.large) // Until the note is published, a restore would undo the reset.
	}
}
