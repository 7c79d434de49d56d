// Package metering defines the records of use that limiters publish and the role usage keeps.
//
// About once a second, each limiter publishes what it has admitted as a numbered [Batch] to the
// journal, a stream of its own. The role usage adds the batches to the history, which has one [Block]
// for each day and shard. A block remembers the last batch of each sender that it holds, so a batch that
// is published twice, or added twice, counts once.
package metering

import (
	"cmp"
	"hash/fnv"
	"slices"
	"time"
)

// Day is a date in the policy's time zone, as a number of days since 1 January 1970.
type Day int32

const secondsPerDay = 24 * 60 * 60

// DayOf returns the date of a moment in a time zone.
func DayOf(at time.Time, zone *time.Location) Day {
	_, offset := at.In(zone).Zone()
	return Day((at.Unix() + int64(offset)) / secondsPerDay)
}

// ParseDay reads a date such as 2027-01-31.
func ParseDay(text string) (Day, error) {
	date, err := time.Parse(time.DateOnly, text)
	return DayOf(date, time.UTC), err
}

func (d Day) String() string { return time.Unix(int64(d)*secondsPerDay, 0).UTC().Format(time.DateOnly) }

// Key says whose use of which rule a record holds. It is what a row of a report is about.
type Key struct {
	// Tenant is set if the rule counts per tenant.
	Tenant string
	// Principal is set if the rule counts per caller. It is "user:ID", "token:FINGERPRINT",
	// "api_key:FINGERPRINT" or [Others].
	Principal string
	// Detail holds the other fields that the rule counts per, such as "resource=export".
	Detail     string
	Rule, Unit string
}

// Others stands in a key for the callers who were counted together because there was no room to count
// them apart.
const Others = "others"

// Compare orders keys by their fields in turn.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Tenant, other.Tenant), cmp.Compare(k.Principal, other.Principal),
		cmp.Compare(k.Rule, other.Rule), cmp.Compare(k.Detail, other.Detail), cmp.Compare(k.Unit, other.Unit))
}

// Shards is how many blocks a day's records are spread over. The stored history depends on it.
const Shards = 64

// Shard returns the shard that holds the key's records. The stored history depends on it.
func (k Key) Shard() int {
	hash := fnv.New32a()
	hash.Write([]byte(k.Tenant + "\x00" + k.Principal + "\x00" + k.Detail))
	return int(hash.Sum32() >> 8 % Shards) // The lowest bits of this hash are poorly mixed.
}

// Stamp orders things that happen on different replicas. The zero stamp is before all others.
type Stamp struct {
	// MS is the time by the clock that counting goes by, in Unix milliseconds.
	MS int64
	// Tiebreak is the replica's own time, in Unix microseconds. It orders the stamps of one millisecond.
	Tiebreak int64
}

// StampAt returns a stamp for something that is happening now.
func StampAt(ms int64) Stamp { return Stamp{ms, time.Now().UnixMicro()} }

// Before says whether the stamp is the earlier one.
func (s Stamp) Before(other Stamp) bool {
	return s.MS < other.MS || (s.MS == other.MS && s.Tiebreak < other.Tiebreak)
}

// NothingIncluded is the included amount of a plan that has none, and so has no overage either.
const NothingIncluded = -1

// Terms describe the plan that a counter was under at some moment.
type Terms struct {
	At Stamp
	// From and To are the first and last day of the period. Both are zero if the terms are unknown.
	From, To Day
	// Included is what the plan included at that moment. IncludedAtEnd is what it was going to include
	// at the period's end, which differs if the tier was set to expire before then.
	Included, IncludedAtEnd int64
	// CallerTenant and CallerTier are those of the latest check. They decide the plan of a rule that does
	// not count per tenant, and are empty for one that does.
	CallerTenant, CallerTier string
}

// Span is what one generation of a fixed window's counter was charged. The store gives a counter a new
// generation whenever it starts from empty. After the store is lost, the spans of every generation but
// the present one are therefore exactly what the counter lacks.
type Span struct {
	Generation uint32
	Amount     int64
	// First is when the generation was first charged, and LastMS when it was last charged.
	First  Stamp
	LastMS int64
}

// maxSpans bounds the spans of one record. Only a window far shorter than a day has more, and then the
// older ones are of windows that have ended.
const maxSpans = 32

// Notice names a notice that has been sent.
type Notice struct {
	// PeriodMS is when its period began.
	PeriodMS int64
	// Threshold is in millionths.
	Threshold int64
}

// maxNotices bounds the notices of one record, for the same reason as maxSpans.
const maxNotices = 32

// Record is what happened to one counter on one day, or a part of that.
type Record struct {
	Key
	// Counter is the counter's key in the store. It is empty for [Others].
	Counter string
	Day     Day
	// Used is what was admitted, after settlements. Degraded is the part of it that was decided without
	// the store.
	Used, Degraded int64
	Terms          Terms

	// The remaining fields serve only to restore a counter. Reset is when an operator last reset it.
	Spans   []Span
	Notices []Notice
	Reset   Stamp
}

// Add makes the record hold another part as well. The order in which parts are added does not matter.
func (r *Record) Add(part *Record) {
	r.Used += part.Used
	r.Degraded += part.Degraded
	if r.Terms.To == 0 || r.Terms.At.Before(part.Terms.At) {
		r.Terms = part.Terms
	}
	if r.Reset.Before(part.Reset) {
		r.Reset = part.Reset
	}
	for _, span := range part.Spans {
		r.AddSpan(span)
	}
	for _, notice := range part.Notices {
		if !slices.Contains(r.Notices, notice) {
			r.Notices = append(r.Notices, notice)
		}
	}
	if extra := len(r.Notices) - maxNotices; extra > 0 {
		slices.SortFunc(r.Notices, func(a, b Notice) int { return cmp.Compare(a.PeriodMS, b.PeriodMS) })
		r.Notices = slices.Delete(r.Notices, 0, extra)
	}
}

// AddSpan adds to the span of the same generation, or starts one.
func (r *Record) AddSpan(part Span) {
	for i := range r.Spans {
		span := &r.Spans[i]
		if span.Generation != part.Generation {
			continue
		}
		span.Amount, span.LastMS = span.Amount+part.Amount, max(span.LastMS, part.LastMS)
		if part.First.Before(span.First) {
			span.First = part.First
		}
		return
	}
	r.Spans = append(r.Spans, part)
	if len(r.Spans) > maxSpans {
		r.Spans = slices.DeleteFunc(r.Spans, func(span Span) bool { return span.Amount == 0 })
		slices.SortFunc(r.Spans, func(a, b Span) int { return cmp.Compare(b.LastMS, a.LastMS) })
		r.Spans = r.Spans[:min(len(r.Spans), maxSpans)]
	}
}

// Owner is the tenant whose share of a bounded space the record takes. It may be empty.
func (r *Record) Owner() string { return cmp.Or(r.Tenant, r.Terms.CallerTenant) }

// AsOthers returns the record's use as that of a tenant's [Others], or of all tenants' if tenant is empty.
func (r *Record) AsOthers(tenant string) Record {
	return Record{
		Key: Key{Tenant: tenant, Principal: Others, Rule: r.Rule, Unit: r.Unit}, Day: r.Day, Used: r.Used, Degraded: r.Degraded,
		Terms: Terms{From: r.Terms.From, To: r.Terms.To, Included: NothingIncluded, IncludedAtEnd: NothingIncluded},
	}
}
