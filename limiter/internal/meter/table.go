package meter

import (
	"cmp"
	"hash/maphash"
	"sync"
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

// tableBounds are numbers of records. Only an outage that has filled the outbox lets the table pass sealAt by much.
type tableBounds struct {
	// sealAt makes the table a batch before its second is over.
	sealAt int
	// The owners of checks share capacity, and one may have mostForOne. Past its share, a tenant's callers
	// are counted as its "others". Past twice the capacity, the tenants are counted together too.
	mostForOne, capacity int
}

var usualTableBounds = tableBounds{sealAt: 16_384, mostForOne: 98_304, capacity: 131_072}

// table adds up the use that has not yet been made into a batch.
type table struct {
	engine *engine.Engine
	bounds tableBounds
	large  chan struct{}

	mu      sync.Mutex
	entries map[entryName]*entry
	// others holds the use for which entries had no room. crowdedBy is a tenant whose that was.
	others    map[othersName]*metering.Record
	crowdedBy string
	// notes are records without use: of a reset, a notice or new terms.
	notes  []metering.Record
	shares *fair.Shares
	// firstUse is when the oldest use in the table was added, or zero if there is none.
	firstUse time.Time
	// today saves working out the date for each check.
	today struct {
		zone       *time.Location
		start, end int64
		day        metering.Day
	}
	// degradedSeed makes up the generations of use that no store counted. It changes with each reset, so
	// that what came before a reset is never in one span with what came after.
	degradedSeed maphash.Seed
}

type entryName struct {
	counter string
	day     metering.Day
}

type othersName struct {
	metering.Key
	day metering.Day
}

type entry struct {
	metering.Record
	// firstSpan backs the record's list of spans, which as a rule has just one.
	firstSpan [1]metering.Span
	// The terms were worked out for this bill, under this policy and version of the live changes.
	bill             string
	policy           *policy.Policy
	overridesVersion uint64
	// fixedWindow is the rule, if it is a fixed window. Only those are restored, and so need spans.
	fixedWindow *policy.Rule
}

// newTable returns a table that signals large when it should be sealed early.
func newTable(e *engine.Engine, bounds tableBounds, large chan struct{}) *table {
	return &table{
		engine: e, bounds: bounds, large: large, entries: map[entryName]*entry{}, others: map[othersName]*metering.Record{},
		shares: fair.NewShares(bounds.mostForOne, bounds.capacity), degradedSeed: maphash.MakeSeed(),
	}
}

// addUse is told whether the use was decided without the store.
func (t *table) addUse(uses []store.Use, degraded bool) {
	p, version := t.engine.Policy(), t.engine.Overrides.Version()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.firstUse.IsZero() && len(uses) > 0 {
		t.firstUse = time.Now()
	}
	for i := range uses {
		use := &uses[i]
		name := entryName{use.Counter, t.dayOf(use.CheckedMS, p.Zone)}
		e, known := t.entries[name]
		if !known {
			e = &entry{Record: metering.Record{Counter: use.Counter, Day: name.day}}
			e.Spans = e.firstSpan[:0]
		}
		if e.bill != use.Bill || e.policy != p || e.overridesVersion != version {
			t.updateTerms(e, p, use)
			e.bill, e.policy, e.overridesVersion = use.Bill, p, version
		}
		record := &e.Record
		if !known && !t.insert(name, e) {
			record = t.othersOf(record)
		} else if use.CountedMS != 0 && e.fixedWindow != nil {
			t.addSpan(e, use, degraded)
		}
		record.Used += use.Amount
		if degraded {
			record.Degraded += use.Amount
		}
	}
}

func (t *table) dayOf(ms int64, zone *time.Location) metering.Day {
	if today := &t.today; today.zone != zone || ms < today.start || ms >= today.end {
		today.start, today.end = calendar.Calendar{Zone: zone, Days: 1}.WindowAt(ms)
		today.zone, today.day = zone, metering.DayOf(time.UnixMilli(today.start), zone)
	}
	return t.today.day
}

// insert says whether there was room. A tenant's own totals, which are what is billed, may go past its share.
func (t *table) insert(name entryName, e *entry) bool {
	owner := fair.Named(cmp.Or(e.Owner(), e.Principal))
	isTenantsOwn := e.Principal == "" && e.Detail == ""
	if !t.shares.Take(owner, 1) && (!isTenantsOwn || t.isFull()) {
		return false
	}
	t.entries[name] = e
	if len(t.entries) == t.bounds.sealAt {
		signal(t.large)
	}
	return true
}

func (t *table) isFull() bool { return len(t.entries)+len(t.others) >= 2*t.bounds.capacity }

func (t *table) othersOf(refused *metering.Record) *metering.Record {
	t.crowdedBy = refused.Owner()
	others := refused.AsOthers(refused.Owner())
	if t.others[othersName{others.Key, others.Day}] == nil && t.isFull() {
		others = refused.AsOthers("")
	}
	name := othersName{others.Key, others.Day}
	if t.others[name] == nil {
		t.others[name] = &others
	}
	return t.others[name]
}

// updateTerms works out an entry's terms. A settlement may come after its period has ended, so terms for an
// earlier day than today give way to any that a check recorded then.
func (t *table) updateTerms(e *entry, p *policy.Policy, use *store.Use) {
	bill := metering.DecodeBill(use.Bill)
	rule := p.Rule(bill.Rule)
	if e.Key, e.fixedWindow = bill.Key, nil; rule == nil { // What was used is billed although the rule has just gone.
		e.Terms = metering.Terms{From: e.Day, To: e.Day, Included: metering.NothingIncluded, IncludedAtEnd: metering.NothingIncluded}
		return
	}
	if rule.Algorithm == policy.FixedWindow {
		e.fixedWindow = rule
	}
	e.Terms = termsOf(t.engine, p, rule, cmp.Or(bill.Tenant, bill.CallerTenant), bill.CallerTier, time.UnixMilli(use.CheckedMS))
	if e.Day < metering.DayOf(time.UnixMilli(e.Terms.At.MS), p.Zone) {
		e.Terms.At = metering.Stamp{}
	}
}

func (t *table) addSpan(e *entry, use *store.Use, degraded bool) {
	record, generation := &e.Record, use.Generation
	if degraded {
		// It is beyond the store's generations, and differs from one period to the next as they do.
		at := time.UnixMilli(use.CountedMS)
		gate := e.policy.GateOf(e.fixedWindow, e.Owner(), e.Terms.CallerTier, t.engine.Overrides, at)
		start, _ := e.policy.PeriodOf(&gate, at)
		generation = uint32(maphash.Comparable(t.degradedSeed, start.UnixMilli())) | (store.GenerationMask + 1)
	}
	if last := len(record.Spans) - 1; last >= 0 && record.Spans[last].Generation == generation && record.Spans[last].First.MS <= use.CountedMS {
		// This is what AddSpan would do, without reading the clock for each check.
		span := &record.Spans[last]
		span.Amount, span.LastMS = span.Amount+use.Amount, max(span.LastMS, use.CountedMS)
		return
	}
	record.AddSpan(metering.Span{Generation: generation, Amount: use.Amount, First: metering.StampAt(use.CountedMS), LastMS: use.CountedMS})
}

// addNote adds a record that has no use, and says whether there was room.
func (t *table) addNote(note metering.Record) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.notes) >= t.bounds.capacity {
		return false
	}
	t.notes = append(t.notes, note)
	if len(t.notes) == t.bounds.sealAt {
		signal(t.large)
	}
	return true
}

func (t *table) startNewDegradedSpans() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.degradedSeed = maphash.MakeSeed()
}

func (t *table) length() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.entries) + len(t.others) + len(t.notes)
}

// oldest returns when the oldest use in the table was added, or the zero time if there is none.
func (t *table) oldest() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.firstUse
}

// crowding says whether any use has been counted as that of "others" since the table was last taken.
func (t *table) crowding() (tenant string, crowded bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.crowdedBy, len(t.others) > 0
}

// take empties the table and returns its records.
func (t *table) take() []*metering.Record {
	t.mu.Lock()
	entries, others, notes := t.entries, t.others, t.notes
	t.entries, t.others, t.notes = make(map[entryName]*entry, min(len(entries), t.bounds.sealAt)), map[othersName]*metering.Record{}, nil
	t.shares.ReleaseAll()
	t.firstUse = time.Time{}
	t.mu.Unlock()

	records := make([]*metering.Record, 0, len(entries)+len(others)+len(notes))
	for _, e := range entries {
		records = append(records, &e.Record)
	}
	for _, record := range others {
		records = append(records, record)
	}
	for i := range notes {
		records = append(records, &notes[i])
	}
	return records
}

// signal wakes whoever waits on a channel that has room for one signal.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
