package events

import (
	"cmp"
	"hash/maphash"
	"reflect"
	"slices"

	"github.com/weir/weir/internal/role"
)

// A flood is a large group of events that differ only in some of their parts. Folding merges such a
// group into one event, which has their total count and the fields that they had in common. An event
// that differs from the flood in any other part is in another group, and so keeps its detail.

// parts is a set of the parts of an event.
type parts uint8

const (
	detail parts = 1 << iota // the resource, service and intent
	caller                   // the user, principal and address
	tenant
	cause // the rule, reason, bypass and queue
)

// partHashes has a hash of each part of an event, and of its kind, which no fold ignores.
type partHashes struct{ kind, detail, caller, tenant, cause uint64 }

func hashParts(seed maphash.Seed, e *Event) partHashes {
	shadow := ""
	if e.Shadow {
		shadow = "shadow"
	}
	return partHashes{
		kind:   maphash.Comparable(seed, [...]string{string(e.Type), e.Status, e.Act, shadow}),
		detail: maphash.Comparable(seed, [...]string{e.Resource, e.Service, e.Intent}),
		caller: maphash.Comparable(seed, [...]string{e.Tenant, e.User, e.Principal, e.IP}),
		tenant: maphash.String(seed, e.Tenant),
		cause:  maphash.Comparable(seed, [...]string{e.Rule, string(e.Reason), e.Bypass, e.Queue}),
	}
}

// group is the same for all events that differ only in the ignored parts.
func (h *partHashes) group(ignored parts) uint64 {
	group := h.kind
	for i, hash := range [...]uint64{h.detail, h.caller, h.tenant, h.cause} {
		if ignored&(1<<i) == 0 {
			group += hash
		}
	}
	return group
}

// foldStep is one way to group a table's rows and fold the groups that are too large.
type foldStep struct {
	ignored parts
	// above is the size in bytes past which a group is folded. Its most frequent events, up to a tenth
	// of that size, are kept as a sample.
	above int
	// strangersOnly spares the events of regular callers, or of regular tenants if the step ignores
	// the tenant.
	strangersOnly bool
	// byAddress groups only events that came from one address.
	byAddress bool
	// whole folds a group even when less would make enough room. It is for groups that are surely floods.
	whole bool
}

const (
	largeGroup = 32 << 10 // about 120 events
	smallGroup = 4 << 10
)

// busySources are the steps that apply even when there is room, so that no single caller takes much of the
// buffer or the stream, and no single address does by claiming to be many callers.
var busySources = []foldStep{
	{ignored: detail, above: largeGroup, whole: true},
	{ignored: caller | detail, byAddress: true, above: smallGroup, strangersOnly: true, whole: true},
	{ignored: tenant | caller | detail, byAddress: true, above: smallGroup, strangersOnly: true, whole: true},
	{ignored: tenant | caller | detail, byAddress: true, above: largeGroup, whole: true},
}

// foldSteps are tried in order until there is room. The later a step, the more it risks folding the
// events of someone who has no part in the flood. The last leaves a few rows of each kind.
var foldSteps = []foldStep{
	{ignored: caller, above: largeGroup, strangersOnly: true, whole: true},
	{ignored: caller | detail, above: largeGroup, strangersOnly: true, whole: true},
	{ignored: tenant | caller, above: largeGroup, strangersOnly: true, whole: true},
	{ignored: tenant | caller | detail, above: largeGroup, strangersOnly: true, whole: true},
	{ignored: detail, above: smallGroup},
	{ignored: caller | detail, above: smallGroup, strangersOnly: true},
	{ignored: caller, above: largeGroup},
	{ignored: caller | detail, above: largeGroup},
	{ignored: tenant | caller, above: largeGroup},
	{ignored: caller | detail, above: smallGroup},
	{ignored: tenant | caller | detail | cause, above: smallGroup},
}

// foldReport says what was folded.
type foldReport struct {
	// occurrences is how many lost some of their detail.
	occurrences int64
	// source is who sent the largest group, as far as its events agree, and largest is its count.
	source  string
	largest int64
}

// foldBusySources applies the steps [busySources].
func (t *table) foldBusySources(report *foldReport) {
	freed := 0
	for _, step := range busySources {
		if t.bytes > step.above {
			freed += t.fold(step, fromChecks, 0, report)
		}
	}
	if freed > 0 {
		t.compact()
	}
}

// foldToFit folds the rows of a class, and of those that give way before it, until they fit the room.
func (t *table) foldToFit(room int, last class, report *foldReport) {
	excess := t.bytesUpTo(last) - room
	for _, step := range foldSteps {
		if excess > 0 {
			excess -= t.fold(step, last, excess, report)
		}
	}
	t.compact()
}

// fold applies one step to the largest groups first, and returns how many bytes it has freed.
func (t *table) fold(step foldStep, last class, excess int, report *foldReport) (freed int) {
	for _, group := range t.groupsToFold(step, last) {
		slices.SortStableFunc(group, func(a, b *row) int { return cmp.Compare(b.count, a.count) })
		for sample := group[0].bytes; sample <= step.above/10; sample += group[0].bytes {
			group = group[1:]
		}
		// The rarest events go first. They are merged into the last row, which stays.
		merged := group[len(group)-1]
		for _, other := range slices.Backward(group[:len(group)-1]) {
			if freed >= excess && !step.whole {
				break
			}
			freed += other.bytes
			report.occurrences += merged.absorb(other)
		}
		merged.hash = maphash.Comparable(t.seed, merged.event)
		t.measure(merged)
		if merged.event.Folded && merged.count > report.largest {
			report.source, report.largest = merged.source(), merged.count
		}
	}
	return freed
}

// groupsToFold returns the groups that are past the step's size, the largest first.
func (t *table) groupsToFold(step foldStep, last class) [][]*row {
	var candidates []*row
	sizes := map[uint64]int{}
	for i := range t.rows {
		r := &t.rows[i]
		name := r.parts.caller
		if step.ignored&tenant != 0 {
			name = r.parts.tenant
		}
		if spared := step.strangersOnly && t.regulars.Has(name); r.bytes > 0 && r.class <= last && !spared && (r.from != "" || !step.byAddress) {
			candidates = append(candidates, r)
			sizes[t.groupOf(r, step)] += r.bytes
		}
	}
	members := map[uint64][]*row{}
	var large []uint64
	for _, r := range candidates {
		if group := t.groupOf(r, step); sizes[group] > step.above {
			if members[group] == nil {
				large = append(large, group)
			}
			members[group] = append(members[group], r)
		}
	}
	slices.SortStableFunc(large, func(a, b uint64) int { return cmp.Compare(sizes[b], sizes[a]) })
	groups := make([][]*row, len(large))
	for i, group := range large {
		groups[i] = members[group]
	}
	return groups
}

func (t *table) groupOf(r *row, step foldStep) uint64 {
	if step.byAddress {
		return r.parts.group(step.ignored) + maphash.String(t.seed, r.from)
	}
	return r.parts.group(step.ignored)
}

// absorb merges another row into this one, and returns how many occurrences were not folded before.
func (r *row) absorb(other *row) (newlyFolded int64) {
	for _, each := range []*row{r, other} {
		switch {
		case each.event.Folded:
		case each.event.Type == Budget:
			newlyFolded++ // Its count is an amount, such as of tokens.
		default:
			newlyFolded += each.count
		}
	}
	ours, theirs := reflect.ValueOf(&r.event).Elem(), reflect.ValueOf(&other.event).Elem()
	for i := range ours.NumField() {
		if !ours.Field(i).Equal(theirs.Field(i)) {
			ours.Field(i).SetZero()
		}
	}
	if r.event.Type == Budget && r.event.Tenant == "" {
		r.event.Limit = 0 // The sum over many tenants must not be compared with the limit of one.
	}
	if r.from != other.from {
		r.from = ""
	}
	r.event.Folded = true
	r.count = min(r.count+other.count, maxCount)
	if other.first.Before(r.first) {
		r.first = other.first
	}
	other.bytes = 0
	return newlyFolded
}

// source is who sent the row's events, as far as they agree.
func (r *row) source() string {
	return cmp.Or(r.event.Principal, r.event.IP, r.from, role.TenantHolder(r.event.Tenant))
}
