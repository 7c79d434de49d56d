package meter

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	pageTimeout = 12 * time.Second
	// opsAtOnce operations go to the store together, which is as many as a batch of checks has.
	opsAtOnce = 256
	// settlingAfterOutage is how many times longer the other replicas are given if NATS has just been
	// away, since they may still be connecting.
	settlingAfterOutage = 3
	// maxPasses is how often the history is read for a counter that has gone back and is never at rest.
	maxPasses = 5
)

// keepRestoring watches for a store that has lost counts, and gives them their recorded use back.
// Every replica does so. Each counter takes its amount once, together with a receipt.
func (m *Meter) keepRestoring(ctx context.Context) {
	warnings := rate.Sometimes{Interval: time.Minute}
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, m.Pace.Interval) {
		if !m.Engine.Policy().Meters() {
			continue
		}
		damaged, _ := m.markers.damaged(ctx) // A partition that is down is restored once it is back.
		if len(damaged) == 0 {
			continue
		}
		if err := m.restore(ctx, damaged); err != nil && ctx.Err() == nil {
			warnings.Do(func() {
				m.Logger.Warn("cannot restore metered quotas yet, which needs the store and the role usage", zap.Error(err))
			})
		}
	}
}

// restoreRun is one attempt to restore some partitions.
type restoreRun struct {
	damaged conditions
	began   metering.Stamp
	// pass counts the readings of the history. unsure holds the counters whose shortfall the last one
	// could not settle, and stillUnsure those of this one.
	pass                int
	unsure, stillUnsure map[string]shortfall
}

// shortfall is by how much the history has exceeded a counter: the last time, and at the least.
type shortfall struct{ last, least int64 }

func (m *Meter) beginRestore(ctx context.Context, damaged conditions) (*restoreRun, error) {
	run := &restoreRun{damaged: damaged, pass: 1, stillUnsure: map[string]shortfall{}}
	clock := store.Op{Kind: store.Peek} // It asks the time of a partition that is known to answer.
	for partition := range damaged {
		placeReceipt(m.Engine.Store, &clock, "time", partition)
	}
	results, err := apply(ctx, m.Engine, []store.Op{clock})
	run.began = metering.StampAt(results[0].Now)
	return run, err
}

func (m *Meter) restore(ctx context.Context, damaged conditions) error {
	run, err := m.beginRestore(ctx, damaged)
	if err != nil {
		return err
	}
	if m.books.shared != nil { // A store in memory has no other replica to wait for.
		if err := m.awaitPublishing(ctx); err != nil {
			return err
		}
		for partition := range damaged {
			_ = m.adopt(ctx, m.books.byPartition[partition]) // A book that cannot be read must not hold up the rest.
		}
	}
	total := 0
	for ; ; run.pass++ {
		err = m.eachPage(ctx, func(ctx context.Context, counters []metering.Record) error {
			for some := range slices.Chunk(m.quotasToRestore(counters, run), opsAtOnce) {
				count, err := m.restoreQuotas(ctx, some, run)
				if err != nil {
					return err
				}
				m.restored.Add(float64(count))
				total += count
			}
			return nil
		})
		if err != nil {
			return err
		}
		if len(run.stillUnsure) == 0 {
			break
		}
		run.unsure, run.stillUnsure = run.stillUnsure, map[string]shortfall{}
		if err := errors.Join(retry.Sleep(ctx, m.Pace.Interval*3/2), m.outbox.awaitPublished(ctx)); err != nil {
			return err
		}
	}
	if total > 0 {
		m.Logger.Info("restored metered quotas from the history", zap.Int("counters", total))
	}
	return m.markers.markWhole(ctx, damaged)
}

// awaitPublishing gives every replica the time to publish what it admitted before the store was lost.
func (m *Meter) awaitPublishing(ctx context.Context) error {
	for wait := m.Pace.Settling; ; wait = settlingAfterOutage * m.Pace.Settling {
		started, reconnects := time.Now(), m.NATS.Stats().Reconnects
		if err := retry.Sleep(ctx, wait); err != nil {
			return err
		}
		if err := m.outbox.awaitPublished(ctx); err != nil {
			return err
		}
		if m.NATS.IsConnected() && m.NATS.Stats().Reconnects == reconnects && !m.outbox.failedSince(started) {
			return nil
		}
	}
}

// eachPage asks the role usage for every counter that may have a period running.
func (m *Meter) eachPage(ctx context.Context, visit func(context.Context, []metering.Record) error) error {
	for request := (metering.CountersRequest{}); ; {
		asking, cancel := context.WithTimeout(ctx, pageTimeout)
		page, err := rpc.Call[metering.CountersPage](asking, m.NATS, metering.CountersSubject, request)
		cancel()
		if err != nil {
			m.historyAbsent.Store(errors.Is(err, nats.ErrNoResponders))
			return err
		}
		m.historyAnswered.Store(true)
		records, err := metering.DecodeRecords(page.Records)
		if err != nil {
			return err
		}
		var counters []metering.Record
		err = records.Each(func(r *metering.Record) {
			counter := *r
			counter.Spans, counter.Notices = slices.Clone(r.Spans), slices.Clone(r.Notices)
			counters = append(counters, counter)
		})
		if err == nil {
			err = visit(ctx, counters)
		}
		if err != nil || page.Next == "" {
			return err
		}
		request.After = page.Next
	}
}

// quota is a counter that may need restoring.
type quota struct {
	*metering.Record
	resolved policy.Gate
	gate     store.Gate
	// reset is the last reset of any counter of its key, since a reset takes separate counters too.
	reset metering.Stamp
	// condition is that of the counter's partition.
	condition store.Condition
}

func (m *Meter) quotasToRestore(counters []metering.Record, run *restoreRun) (quotas []quota) {
	p, now := m.Engine.Policy(), m.Engine.Now()
	resets := map[metering.Key]metering.Stamp{}
	for i := range counters {
		if counter := &counters[i]; resets[counter.Key].Before(counter.Reset) {
			resets[counter.Key] = counter.Reset
		}
	}
	for i := range counters {
		counter := &counters[i]
		rule := p.Rule(counter.Rule)
		if rule == nil || !rule.Meter || rule.Algorithm != policy.FixedWindow || len(counter.Spans)+len(counter.Notices) == 0 {
			continue
		}
		gate := p.GateOf(rule, counter.Owner(), counter.Terms.CallerTier, m.Engine.Overrides, now)
		gate.Counter = usualCounter(rule, counter.Counter)
		q := quota{Record: counter, resolved: gate, gate: m.Engine.StoreGate(p, &gate, counter.Owner(), now), reset: resets[counter.Key]}
		// A restored amount may be past the limit, as the use that it stands for may have been.
		q.gate.Capacity, q.gate.BlockMS, q.gate.Shadow = store.UnlimitedCapacity, 0, false
		condition, damaged := run.damaged[m.partitionOf(counter.Owner(), q.gate)]
		_, unsure := run.unsure[counter.Counter]
		if q.condition = condition; damaged && q.gate.CounterKey() == counter.Counter && (run.pass == 1 || unsure) {
			quotas = append(quotas, q)
		}
	}
	return quotas
}

// usualCounter returns the key of a rule's usual counter, given that or the key of a separate one.
func usualCounter(rule *policy.Rule, key string) string {
	hash, _, _ := strings.Cut(strings.TrimPrefix(key, rule.Name+":"), ":")
	return rule.Name + ":" + hash
}

func (m *Meter) partitionOf(tenant string, gate store.Gate) int {
	return m.Engine.Store.PartitionOf(&store.Op{Kind: store.Check, Tenant: tenant, Gates: []store.Gate{gate}})
}

// receiptBeside returns an operation whose receipt is in the counter's partition, so that they are lost together.
func (m *Meter) receiptBeside(kind store.Kind, tenant string, gate store.Gate, name string, keepMS int64) store.Op {
	op := store.Op{Kind: kind, Tenant: tenant, ReceiptTenant: gate.Tenant, KeepMS: keepMS}
	if kind == store.Check {
		op.Gates = []store.Gate{gate}
	}
	placeReceipt(m.Engine.Store, &op, name, m.partitionOf(tenant, gate))
	return op
}

// restoreID lets a counter be restored once after its partition is emptied, and once for each rollback.
func restoreID(counter string, condition store.Condition) string {
	if condition.Damage == store.RolledBack {
		return "restore/" + counter + "/" + condition.Incident
	}
	return "restore/" + counter
}

// restoreQuotas returns how many counters it added to. It looks at the counters after the history was
// read, so a generation that is in the history and is not the counter's own is one that the counter lacks.
func (m *Meter) restoreQuotas(ctx context.Context, quotas []quota, run *restoreRun) (restored int, err error) {
	peeks := make([]store.Op, len(quotas))
	for i, q := range quotas {
		peeks[i] = store.Op{Kind: store.Peek, Tenant: q.Owner(), Gates: []store.Gate{q.gate}}
	}
	seen, err := apply(ctx, m.Engine, peeks)
	if err == nil {
		err = m.markers.confirm(ctx, run.damaged)
	}
	if err != nil {
		return 0, err
	}
	var ops []store.Op
	for i, q := range quotas {
		now := seen[i].Now
		start, end := q.gate.WindowAt(now)
		for _, notice := range q.Notices {
			// A period that has just ended counts too, since a replica may still have its notice due.
			_, itsEnd := q.gate.WindowAt(notice.PeriodMS)
			if expires := markExpiry(&q.resolved, itsEnd); expires > now {
				ops = append(ops, m.noticeReceipt(q.Owner(), q.gate, notice, expires, now))
			}
		}
		if counter := &seen[i].Usage[0]; q.condition.Damage == store.RolledBack {
			q.gate.Amount = run.weigh(q.Counter, q.recorded(start)-counter.Used)
		} else {
			q.gate.Amount = q.lacking(start, counter, run.began)
		}
		if q.gate.Amount > 0 {
			ops = append(ops, m.receiptBeside(store.Check, q.Owner(), q.gate, restoreID(q.Counter, q.condition), end-now))
		}
	}
	results, err := apply(ctx, m.Engine, ops)
	if errors.Is(err, store.ErrFull) {
		err = nil // A store in memory that is full has evicted as it always does, and another try would fare no better.
	}
	for i, result := range results {
		if ops[i].Kind == store.Check && result.OK && !result.Duplicate {
			restored++
		}
	}
	return restored, err
}

// recorded is the counter's use since a window's start.
func (q *quota) recorded(windowStart int64) (amount int64) {
	for _, span := range q.Spans {
		if span.LastMS >= windowStart && q.reset.Before(span.First) {
			amount += span.Amount
		}
	}
	return amount
}

// weigh returns what to add to a counter that the history exceeds by an amount, or 0 if that is not known yet.
//
// The history is a second behind, so a refund that is not in it yet looks like a shortfall. One that is the
// same in two passes is real. For a counter that is never at rest, the least of all passes is taken.
func (run *restoreRun) weigh(counter string, amount int64) int64 {
	before, seen := run.unsure[counter]
	if !seen {
		before.least = amount
	}
	switch least := min(before.least, amount); {
	case amount <= 0:
		return 0
	case amount == before.last:
		return amount
	case run.pass == maxPasses:
		return least
	default:
		run.stillUnsure[counter] = shortfall{last: amount, least: least}
		return 0
	}
}

// lacking is how much of the recorded use since a window's start a counter that was emptied does not hold.
func (q *quota) lacking(windowStart int64, counter *store.Usage, restoreBegan metering.Stamp) (amount int64) {
	for _, span := range q.Spans {
		held := counter.Used > 0 && span.Generation == counter.Generation
		// A generation that began after the loss can only have ended by a refund, which may not be published yet.
		refunded := span.Generation <= store.GenerationMask && restoreBegan.Before(span.First)
		if !held && !refunded && span.LastMS >= windowStart && q.reset.Before(span.First) {
			amount += max(0, span.Amount)
		}
	}
	return amount
}
