package meter

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/bits"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	// maxDueNotices may wait to be sent, and one owner may have maxDueForOne of them. A notice that finds no
	// room is not lost, since its counter's next check finds the threshold reached again.
	maxDueNotices = 32_768
	maxDueForOne  = 24_576
	// rememberedNotices spare the store a question about each check past a threshold.
	rememberedNotices = 65_536
	// restoreWait is how long notices wait for a lost store to be told which have been sent.
	restoreWait = 30 * time.Second
	// wholeShare is a threshold of 100%.
	wholeShare = 1_000_000
)

// notices collects the thresholds that counters have reached. The store decides which of them are news.
type notices struct {
	// heldSince is when notices began to wait for a restore.
	heldSince time.Time

	mu     sync.Mutex
	seen   *events.Recent[reached]
	due    []dueNotice
	shares *fair.Shares
}

// reached names a threshold of a counter, in the period that ends at endMS.
type reached struct {
	counter          string
	threshold, endMS int64
}

type dueNotice struct {
	reached
	// record names the counter. It is added to the history once the notice is sent, if the rule is metered.
	record        metering.Record
	metered       bool
	owner         string
	markExpiresMS int64
	event         events.Event
}

func newNotices() *notices {
	return &notices{seen: events.NewRecent[reached](rememberedNotices), shares: fair.NewShares(maxDueForOne, maxDueNotices)}
}

// observe goes by what a counter holds rather than by what a check added. A threshold is therefore also
// noticed when a restore or a smaller plan is what put the counter past it.
func (n *notices) observe(task *engine.Task) {
	usage := task.Usage()
	if task.Degraded || task.Kind == store.Peek || len(usage) != len(task.Gates) {
		return
	}
	for i := range task.Gates {
		gate := &task.Gates[i]
		if len(gate.Rule.Notify) == 0 {
			continue
		}
		base, hasIncluded := gate.Rule.IncludedFor(gate.Tier)
		if !hasIncluded {
			base = task.Adaptation(gate).Usual // A limit that is lowered for a while is not the plan's.
		}
		for _, share := range gate.Rule.Notify {
			threshold := int64(math.Round(share * wholeShare))
			if base == 0 || !atLeastShare(usage[i].Used, base, threshold) {
				break
			}
			endMS := usage[i].ResetAt
			if endMS == 0 { // A settlement's usage has no times.
				_, end := task.Policy.PeriodOf(gate, task.DecidedAt())
				endMS = end.UnixMilli()
			}
			n.add(reached{gate.Counter, threshold, endMS}, task, gate, usage[i].Used)
		}
	}
}

// atLeastShare compares used with a number of millionths of base, exactly.
func atLeastShare(used, base, millionths int64) bool {
	usedHigh, usedLow := bits.Mul64(uint64(used), wholeShare)
	neededHigh, neededLow := bits.Mul64(uint64(base), uint64(millionths))
	return usedHigh > neededHigh || (usedHigh == neededHigh && usedLow >= neededLow)
}

func (n *notices) add(r reached, task *engine.Task, gate *policy.Gate, used int64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.seen.Has(r) || !n.shares.Take(fair.OwnerOf(task.Call.Request), 1) {
		return
	}
	n.seen.Add(r)
	at, key := task.DecidedAt(), engine.MeteredKey(gate.Rule, task.Call)
	start, _ := task.Policy.PeriodOf(gate, at)
	included, _ := gate.Rule.IncludedFor(gate.Tier)
	keyName := ""
	if strings.HasPrefix(key.Principal, check.APIKey) {
		keyName = task.Call.Issued.Name
	}
	n.due = append(n.due, dueNotice{
		reached: r, metered: gate.Rule.Meter, owner: key.Tenant, markExpiresMS: markExpiry(gate, r.endMS),
		record: metering.Record{
			Key: key, Counter: gate.Counter, Day: metering.DayOf(at, task.Policy.Zone),
			Notices: []metering.Notice{{PeriodMS: start.UnixMilli(), Threshold: r.threshold}},
		},
		event: events.Event{
			Type: events.Quota, Time: at.UTC(), Tenant: key.Tenant, Principal: key.Principal, KeyName: keyName, Detail: key.Detail, Rule: key.Rule, Unit: key.Unit,
			Threshold: float64(r.threshold) * 100 / wholeShare, Used: used, Limit: task.Adaptation(gate).Usual, Included: included, Reset: (r.endMS + 999) / 1000,
		},
	})
}

func (n *notices) anyDue() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.due) > 0
}

func (n *notices) waiting() []dueNotice {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.due)
}

// remove takes the first count notices out of those that are due, except for those to keep.
func (n *notices) remove(count int, keep []dueNotice) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.due = append(keep, n.due[count:]...)
	if len(keep) < maxDueNotices/2 { // Otherwise a store that stays down would let the list grow without end.
		n.shares.ReleaseAll()
	}
}

func (m *Meter) keepNotifying(ctx context.Context) {
	for retry.Sleep(ctx, m.Pace.Interval/4) == nil {
		if m.notices.anyDue() && m.mayNotify(ctx) {
			m.sendNotices(context.WithoutCancel(ctx)) // A receipt that is saved must be followed by its notice.
		}
	}
}

// mayNotify is false while a lost store has not been told which notices were sent, unless no restore can be
// expected. It is called by one goroutine at a time.
func (m *Meter) mayNotify(ctx context.Context) bool {
	if !m.Engine.Policy().Meters() {
		return true
	}
	lost, err := m.markers.damaged(ctx)
	if err != nil || len(lost) == 0 {
		m.notices.heldSince = time.Time{}
		return err == nil // A store that is down may be about to come back empty.
	}
	m.notices.heldSince = cmp.Or(m.notices.heldSince, time.Now())
	return (m.historyAbsent.Load() && !m.historyAnswered.Load()) || time.Since(m.notices.heldSince) > restoreWait
}

// sendNotices sends each due notice for which this replica is the first to save a receipt.
func (m *Meter) sendNotices(ctx context.Context) {
	due, now := m.notices.waiting(), m.Engine.Now().UnixMilli()
	// A notice whose period is long over is dropped, since the receipt of another replica may have expired.
	timely := slices.DeleteFunc(slices.Clone(due), func(n dueNotice) bool { return now >= n.markExpiresMS })
	var failed []dueNotice
	for some := range slices.Chunk(timely, opsAtOnce) {
		ops := make([]store.Op, len(some))
		for i, notice := range some {
			counter := store.Gate{Key: notice.counter, Tenant: notice.record.Tenant}
			ops[i] = m.noticeReceipt(notice.owner, counter, notice.record.Notices[0], notice.markExpiresMS, now)
		}
		results, _ := apply(ctx, m.Engine, ops) // Each result has its own error.
		for i, result := range results {
			switch notice := some[i]; {
			case result.Err != nil:
				failed = append(failed, notice)
			case !result.Duplicate:
				m.Emit(notice.event)
				if notice.metered {
					m.table.addNote(notice.record)
				}
			}
		}
	}
	m.notices.remove(len(due), failed)
}

// markExpiry is when the mark of a notice expires. That is more than a window after its period ends,
// because a change of the cycle day can put the end off.
func markExpiry(gate *policy.Gate, endMS int64) int64 {
	window := max(gate.Limit.Window, gate.Rule.Limit.Window)
	return endMS + (window + window/10 + time.Minute).Milliseconds()
}

// noticeReceipt returns the operation that marks a notice as sent.
func (m *Meter) noticeReceipt(tenant string, counter store.Gate, notice metering.Notice, expiresMS, nowMS int64) store.Op {
	name := fmt.Sprintf("notice/%s/%d/%d", counter.Key, notice.PeriodMS, notice.Threshold)
	return m.receiptBeside(store.SaveReceipt, tenant, counter, name, expiresMS-nowMS)
}
