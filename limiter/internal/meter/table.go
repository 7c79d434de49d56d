package meter

import (
	"hash/maphash"
	"strings"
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
	// large is signalled when the table should be sealed early.
	large chan struct{}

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
	// policy and overridesVersion are those under which the terms were worked out.
	policy           *policy.Policy
	overridesVersion uint64
}

func newTable(e *engine.Engine, bounds tableBounds) *table {
	return &table{
		engine: e, bounds: bounds, large: make(chan struct{}, 1), entries: map[entryName]*entry{}, others: map[othersName]*metering.Record{},
		shares: fair.NewShares(bounds.mostForOne, bounds.capacity), degradedSeed: maphash.MakeSeed(),
	}
}

func (t *table) addUse(task *engine.Task, uses []engine.Use) {
	version := t.engine.Overrides.Version()
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.firstUse.IsZero() {
		t.firstUse = time.Now()
	}
	for i := range uses {
		use := &uses[i]
		name := entryName{use.Counter, t.dayOf(use.CheckedMS, task.Policy.Zone)}
		e, known := t.entries[name]
		if !known {
			e = &entry{Record: metering.Record{Key: keyOf(use.Gate.Rule, task.Call), Counter: use.Counter, Day: name.day}}
			e.Spans = e.firstSpan[:0]
		}
		t.updateTerms(e, task, use, version)
		record := &e.Record
		if !known && !t.insert(name, e, fair.OwnerOf(task.Call.Request)) {
			record = t.othersOf(record)
		} else if use.CountedMS != 0 && use.Gate.Rule.Algorithm == policy.FixedWindow {
			t.addSpan(record, task, use)
		}
		record.Used += use.Amount
		if task.Degraded {
			record.Degraded += use.Amount
		}
	}
}

func keyOf(rule *policy.Rule, call policy.Call) metering.Key {
	key := metering.Key{Rule: rule.Name, Unit: rule.Unit}
	key.Tenant, key.Principal, key.Detail = rule.CounterLabels(call)
	return key
}

func (t *table) dayOf(ms int64, zone *time.Location) metering.Day {
	if today := &t.today; today.zone != zone || ms < today.start || ms >= today.end {
		today.start, today.end = calendar.Calendar{Zone: zone, Days: 1}.WindowAt(ms)
		today.zone, today.day = zone, metering.DayOf(time.UnixMilli(today.start), zone)
	}
	return t.today.day
}

// insert says whether there was room. A tenant's own totals, which are what is billed, may go past its share.
func (t *table) insert(name entryName, e *entry, owner fair.Owner) bool {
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

// updateTerms works the terms out again if anything that they depend on has changed. A settlement may come
// after its period has ended, so it gives terms only where there are none, and any check's replace them.
func (t *table) updateTerms(e *entry, task *engine.Task, use *engine.Use, version uint64) {
	rule, request := use.Gate.Rule, task.Call.Request
	tenant, tier := request.Tenant, ""
	if !rule.PerTenant() {
		tier = request.Tier
		if tier == "" && tenant == "" && request.Anonymous() {
			tier = policy.AnonymousTier
		}
	}
	isCheck := task.Kind == store.Check
	current := e.policy == task.Policy && e.overridesVersion == version && e.Owner() == tenant && e.Terms.CallerTier == tier
	if current || (!isCheck && e.Terms.To != 0) {
		return
	}
	e.Terms = termsOf(t.engine, task.Policy, rule, strings.Clone(tenant), strings.Clone(tier), time.UnixMilli(use.CheckedMS))
	if isCheck {
		e.policy, e.overridesVersion = task.Policy, version
	} else {
		e.Terms.At = metering.Stamp{}
	}
}

func (t *table) addSpan(record *metering.Record, task *engine.Task, use *engine.Use) {
	generation := use.Generation
	if task.Degraded {
		// It is beyond the store's generations, and differs from one period to the next as they do.
		start, _ := task.Policy.PeriodOf(use.Gate, time.UnixMilli(use.CountedMS))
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
