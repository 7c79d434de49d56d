// Package cooldown shuts out callers that ignore their waits, for longer each time.
//
// A [Table] is told of refusals and of the time, and knows the cooldowns. It has no clock, goroutine or
// connection, so a simulation can use it as it is. In a running service a [Sharer] feeds it the outcomes
// of the pipeline, exchanges refusals and cooldowns with the other replicas, and stores and audits them.
package cooldown

import (
	"cmp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/fair"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	// A table watches maxCounters counters and keeps as many records, of which one tenant may have
	// maxCountersForOne. A counter past that is still limited by its rule, but gets no cooldown.
	maxCounters       = 50_000
	maxCountersForOne = 40_000
	// liftLifetime is how long a lift is remembered, so that late news cannot undo it.
	liftLifetime = time.Minute
	// sameMomentMS is how close together refusals must be to be told to other replicas as one.
	sameMomentMS = 25
	pageSize     = 200
)

// Table holds the cooldowns, and the counters that may be about to earn one. It is safe for concurrent use.
type Table struct {
	// replica is empty in a table that has no peers, which then keeps no news.
	replica string

	// recordsMu is taken after mu. It lets checks look for a cooldown while refusals are being counted.
	recordsMu    sync.RWMutex
	records      map[string]*Record
	recordShares *fair.Shares
	// sorted holds the keys of records, so that a page of a list can start where the last one ended.
	sorted []string

	mu          sync.Mutex
	watches     map[string]*watch
	watchShares *fair.Shares
	news        News
	// latestNews finds a counter's last entry in news.Refusals.
	latestNews map[string]int
	// overflows counts the refusals that could not be watched, or could not start a cooldown.
	overflows int64
}

// News is what one replica tells the others.
type News struct {
	Refusals []Refusals `json:"refusals,omitempty"`
	Records  []*Record  `json:"records,omitempty"`
}

// caller is who a watched counter belongs to, and what its rule has in store for it.
type caller struct {
	admin.Cooldown
	settings *policy.Cooldown
}

// NewTable returns an empty table for the replica of that name. A simulation gives no name.
func NewTable(replica string) *Table { return newTable(replica, maxCountersForOne, maxCounters) }

func newTable(replica string, mostForOne, most int) *Table {
	return &Table{
		replica: replica, latestNews: map[string]int{},
		records: map[string]*Record{}, recordShares: fair.NewShares(mostForOne, most),
		watches: map[string]*watch{}, watchShares: fair.NewShares(mostForOne, most),
	}
}

// Until implements [engine.Cooldowns].
func (t *Table) Until(gate *policy.Gate, now time.Time) time.Time {
	if gate.Rule.Cooldown == nil {
		return time.Time{}
	}
	record := t.record(gate.Counter, now)
	if record == nil && gate.FormerCounter != "" {
		record = t.record(gate.FormerCounter, now)
	}
	if record == nil || !record.appliesTo(gate.Rule) || !now.Before(record.Until) {
		return time.Time{}
	}
	return record.Until
}

// appliesTo is false of what happened while a rule that is now enforced was a shadow. The caller was
// told of no wait then.
func (r *Record) appliesTo(rule *policy.Rule) bool { return rule.Shadow || !r.Shadow }

// record returns what stands for a counter, or nil.
func (t *Table) record(counter string, now time.Time) *Record {
	t.recordsMu.RLock()
	defer t.recordsMu.RUnlock()
	if record := t.records[counter]; record != nil && now.Before(record.Expires) {
		return record
	}
	return nil
}

// Count looks at a task that has run, and may start cooldowns. For a refusal that was given again from
// memory, age is how long ago the store gave it.
func (t *Table) Count(task *engine.Task, age time.Duration, now time.Time) {
	if task.Kind != store.Check || !task.Policy.HasCooldowns() {
		return
	}
	for i, usage := range task.Usage() {
		gate := &task.Gates[i]
		if gate.Rule.Cooldown == nil || usage.Allowed || usage.WaitMS == 0 || !task.CooldownUntil(gate.Rule).IsZero() {
			continue
		}
		request := task.Call.Request
		refusal := Refusals{
			Counter: gate.Counter, WindowMS: gate.Limit.Window.Milliseconds(), Count: 1,
			At: now.UnixMilli(), RetryAt: now.UnixMilli() + max(1, usage.WaitMS-age.Milliseconds()),
		}
		t.countOwn(&refusal, gate.Rule, request, now)
	}
}

func (t *Table) countOwn(refusal *Refusals, rule *policy.Rule, request *check.Request, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	w := t.watches[refusal.Counter]
	var who *caller
	if w != nil && w.caller != nil && w.caller.settings == rule.Cooldown {
		who = w.caller
	} else {
		who = describe(refusal.Counter, rule, request)
	}
	refusal.Owner = cmp.Or(who.Tenant, who.Principal)
	if w = t.watchOf(refusal); w == nil {
		return
	}
	w.caller = who
	t.noteNews(refusal)
	t.count(w, refusal, now)
}

// describe names the caller of a counter as events do: a token by its fingerprint, and by its address only
// if it is anonymous.
func describe(counter string, rule *policy.Rule, request *check.Request) *caller {
	who := &caller{settings: rule.Cooldown, Cooldown: admin.Cooldown{
		Counter: counter, Rule: rule.Name, Shadow: rule.Shadow, Resource: strings.Clone(request.Resource),
		Tenant: strings.Clone(request.Tenant), User: strings.Clone(request.User), Principal: request.PrincipalLabel(),
	}}
	if request.Anonymous() {
		who.IP = strings.Clone(request.IP)
	}
	return who
}

// watchOf returns the counter's watch, which may be new, or nil if its owner has no room for one.
func (t *Table) watchOf(r *Refusals) *watch {
	if w := t.watches[r.Counter]; w != nil {
		if r.At >= w.expiresAt() {
			*w = watch{owner: w.owner, caller: w.caller}
		}
		return w
	}
	owner := fair.Named(r.Owner)
	if !t.watchShares.Take(owner, 1) {
		t.overflows += r.Count
		return nil
	}
	t.watches[r.Counter] = &watch{owner: owner}
	return t.watches[r.Counter]
}

func (t *Table) noteNews(r *Refusals) {
	if t.replica == "" {
		return
	}
	if at, found := t.latestNews[r.Counter]; found {
		latest := &t.news.Refusals[at]
		if r.At < min(latest.At+sameMomentMS, latest.RetryAt) && r.RetryAt < latest.RetryAt+graceMS {
			latest.Count++
			return
		}
	}
	if len(t.news.Refusals) < maxCounters {
		t.latestNews[r.Counter] = len(t.news.Refusals)
		t.news.Refusals = append(t.news.Refusals, *r)
	}
}

// count starts a cooldown if these refusals earn one. Only a replica that has met the caller can.
func (t *Table) count(w *watch, r *Refusals, now time.Time) {
	previous := t.record(r.Counter, now)
	if previous != nil && previous.excuses(r, w.caller) {
		return
	}
	if early := w.add(r); w.caller == nil || early < w.caller.settings.After {
		return
	}
	record := &Record{Cooldown: w.caller.Cooldown, Replica: t.replica}
	record.Step = 1
	if previous != nil && previous.Shadow == record.Shadow {
		record.Step = previous.Step + 1
	}
	steps := w.caller.settings.For
	record.Since = now.UTC().Truncate(time.Millisecond)
	record.Until = record.Since.Add(steps[min(record.Step, len(steps))-1])
	record.Expires = record.Until.Add(w.caller.settings.Forget)
	record.placeAfter(previous)
	t.announce(record, now)
}

// excuses says that refusals came before the record's lift, or before the end of its cooldown.
func (r *Record) excuses(refusals *Refusals, who *caller) bool {
	if r.Lifted {
		return refusals.At < r.Since.UnixMilli()
	}
	return refusals.At < r.Until.UnixMilli() && (who == nil || who.Shadow || !r.Shadow)
}

// Lift implements [engine.Cooldowns].
func (t *Table) Lift(counter string, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	lift := &Record{Lifted: true, Expires: now.Add(liftLifetime), Replica: t.replica}
	lift.Counter, lift.Since = counter, now.UTC().Truncate(time.Millisecond)
	previous := t.record(counter, now)
	if previous != nil {
		lift.Tenant, lift.Principal = previous.Tenant, previous.Principal // It takes the same owner's place.
	}
	lift.placeAfter(previous)
	t.announce(lift, now)
}

func (t *Table) announce(record *Record, now time.Time) {
	if t.put(record, now) && t.replica != "" {
		t.news.Records = append(t.news.Records, record)
	}
}

// put keeps a record if it stands and there is room, and says whether it did. It needs mu to be held.
func (t *Table) put(record *Record, now time.Time) bool {
	t.recordsMu.Lock()
	defer t.recordsMu.Unlock()
	old := t.records[record.Counter]
	if old != nil && now.Before(old.Expires) && !record.replaces(old) {
		return false
	}
	if old == nil && !t.recordShares.Take(record.owner(), 1) {
		t.overflows++
		return false
	}
	if old != nil && old.owner() != record.owner() {
		t.recordShares.Move(old.owner(), record.owner(), 1)
	}
	if old == nil {
		at, _ := slices.BinarySearch(t.sorted, record.Counter)
		t.sorted = slices.Insert(t.sorted, at, record.Counter)
	}
	t.records[record.Counter] = record
	if w := t.watches[record.Counter]; w != nil && (record.Lifted || now.Before(record.Until)) {
		t.removeWatch(record.Counter, w)
	}
	return true
}

func (t *Table) removeWatch(counter string, w *watch) {
	delete(t.watches, counter)
	t.watchShares.Release(w.owner, 1)
}

// TakeNews returns what the other replicas have yet to be told.
func (t *Table) TakeNews() News {
	t.mu.Lock()
	defer t.mu.Unlock()
	news := t.news
	t.news = News{}
	clear(t.latestNews)
	return news
}

// Hear takes in another replica's news, or records that were stored.
func (t *Table) Hear(news News, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, record := range news.Records {
		// A stored lift may be old, and must still undo the cooldown of a replica that was cut off.
		if record != nil && (record.Lifted || now.Before(record.Expires)) {
			t.put(record, now)
		}
	}
	for i := range news.Refusals {
		if w := t.watchOf(&news.Refusals[i]); w != nil {
			t.count(w, &news.Refusals[i], now)
		}
	}
}

// Sweep frees the memory of what no longer matters.
func (t *Table) Sweep(now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for counter, w := range t.watches {
		if now.UnixMilli() >= w.expiresAt() {
			t.removeWatch(counter, w)
		}
	}
	t.recordsMu.Lock()
	defer t.recordsMu.Unlock()
	t.sorted = slices.DeleteFunc(t.sorted, func(counter string) bool {
		record := t.records[counter]
		if now.Before(record.Expires) {
			return false
		}
		delete(t.records, counter)
		t.recordShares.Release(record.owner(), 1)
		return true
	})
}

// holds says that a cooldown has not ended, and that its rule still has cooldowns.
func (r *Record) holds(p *policy.Policy, now time.Time) bool {
	rule := p.Rule(r.Rule)
	return now.Before(r.Until) && rule != nil && rule.Cooldown != nil && r.appliesTo(rule)
}

// inForce passes on each cooldown that holds.
func (t *Table) inForce(p *policy.Policy, now time.Time, visit func(*Record)) {
	t.recordsMu.RLock()
	defer t.recordsMu.RUnlock()
	for _, record := range t.records {
		if record.holds(p, now) {
			visit(record)
		}
	}
}

// List returns a page of the cooldowns in force, in the order of their counters.
func (t *Table) List(p *policy.Policy, after string, now time.Time) admin.Cooldowns {
	t.recordsMu.RLock()
	defer t.recordsMu.RUnlock()
	start, found := slices.BinarySearch(t.sorted, after)
	if found {
		start++
	}
	page := admin.Cooldowns{Cooldowns: []admin.Cooldown{}}
	for _, counter := range t.sorted[start:] {
		record := t.records[counter]
		if !record.holds(p, now) {
			continue
		}
		if len(page.Cooldowns) == pageSize {
			page.Next = page.Cooldowns[pageSize-1].Counter
			break
		}
		page.Cooldowns = append(page.Cooldowns, record.Cooldown)
	}
	return page
}
