package policy

import (
	"net/netip"
	"slices"
)

// index narrows a list of rules or bypasses down to the few that may fit a check, so that a check costs about
// the same with ten rules as with ten thousand. It knows each by its position in the list.
//
// All of a matcher's conditions must fit, so it is enough to index one of each matcher. The index
// takes the one whose values the fewest other matchers use.
type index struct {
	// unconditional holds the positions that have no matcher, and so fit every check.
	unconditional []int
	fields        []*fieldIndex
}

// fieldIndex finds matchers by the value of one field.
type fieldIndex struct {
	field     Field
	exact     map[string][]int
	wildcards literalTable[int]
	networks  networkTable[int]
}

// valueUses counts how many conditions on one field use each value.
type valueUses struct {
	exact    map[string]int
	literals map[literal]int
	networks map[netip.Prefix]int
}

func newIndex(matches []AnyOf) index {
	uses := countUses(slices.Concat(matches...))
	var x index
	byField := map[string]*fieldIndex{}
	for position, matchers := range matches {
		if len(matchers) == 0 {
			x.unconditional = append(x.unconditional, position)
		}
		for _, matcher := range matchers {
			chosen := slices.MinFunc(matcher, func(a, b condition) int {
				return uses[a.field.Name].most(&a) - uses[b.field.Name].most(&b)
			})
			name := chosen.field.Name
			if byField[name] == nil {
				byField[name] = &fieldIndex{field: chosen.field, exact: map[string][]int{}}
				x.fields = append(x.fields, byField[name])
			}
			byField[name].add(&chosen, position, uses[name])
		}
	}
	return x
}

// countUses returns the uses of each field, by the field's name.
func countUses(matchers []Matcher) map[string]*valueUses {
	byField := map[string]*valueUses{}
	for _, c := range slices.Concat(matchers...) {
		uses := byField[c.field.Name]
		if uses == nil {
			uses = &valueUses{map[string]int{}, map[literal]int{}, map[netip.Prefix]int{}}
			byField[c.field.Name] = uses
		}
		for value := range c.exact {
			uses.exact[value]++
		}
		for _, w := range c.wildcards {
			for _, l := range w.literals() {
				uses.literals[l]++
			}
		}
		for _, network := range c.networks {
			uses.networks[network]++
		}
	}
	return byField
}

// most returns the number of uses of the condition's most used value.
func (u *valueUses) most(c *condition) int {
	most := 0
	for value := range c.exact {
		most = max(most, u.exact[value])
	}
	for _, w := range c.wildcards {
		most = max(most, u.literals[w.rarestLiteral(u.literals)])
	}
	for _, network := range c.networks {
		most = max(most, u.networks[network])
	}
	return most
}

func (f *fieldIndex) add(c *condition, position int, uses *valueUses) {
	for value := range c.exact {
		f.exact[value] = append(f.exact[value], position)
	}
	for _, w := range c.wildcards {
		f.wildcards.add(w.rarestLiteral(uses.literals), position)
	}
	for _, network := range c.networks {
		f.networks.add(network, position)
	}
}

func (f *fieldIndex) appendMatches(positions []int, value string) []int {
	if value == "" {
		return positions
	}
	return f.wildcards.appendMatches(append(positions, f.exact[value]...), value)
}

// candidates returns the positions of the matchers that may fit the call, in ascending order. The
// caller must still test each. It passes an empty slice, whose memory the result uses while it fits.
func (x *index) candidates(positions []int, call Call) []int {
	positions = append(positions, x.unconditional...)
	for _, f := range x.fields {
		if f.field.Name == scopesField {
			for _, scope := range call.Scopes {
				positions = f.appendMatches(positions, scope)
			}
			continue
		}
		positions = f.appendMatches(positions, f.field.value(call))
		if f.networks.items != nil {
			positions = f.networks.appendMatches(positions, call.Addr)
		}
	}
	slices.Sort(positions)
	return slices.Compact(positions)
}

// literal is a piece of text, and where in a value it must be.
type literal struct {
	place place
	text  string
}

type place uint8

const (
	atStart place = iota
	atEnd
	anywhere
)

// literalTable finds the items whose literal a value contains. A search cuts out of the value each
// piece that could be a key, so its cost follows the number of different lengths, and not the number
// of items. The zero value is an empty table.
type literalTable[T any] struct {
	byPlace [anywhere + 1]struct {
		items   map[string][]T
		lengths []int
	}
}

func (t *literalTable[T]) add(key literal, item T) {
	group := &t.byPlace[key.place]
	if group.items == nil {
		group.items = map[string][]T{}
	}
	group.items[key.text] = append(group.items[key.text], item)
	if !slices.Contains(group.lengths, len(key.text)) {
		group.lengths = append(group.lengths, len(key.text))
	}
}

// appendMatches appends the items whose literal is in the value. An item may be appended twice.
func (t *literalTable[T]) appendMatches(found []T, value string) []T {
	for where := range t.byPlace {
		group := &t.byPlace[where]
		for _, length := range group.lengths {
			last := len(value) - length // The last offset at which a piece of this length can begin.
			switch {
			case last < 0:
			case place(where) == atStart:
				found = append(found, group.items[value[:length]]...)
			case place(where) == atEnd:
				found = append(found, group.items[value[last:]]...)
			default:
				for offset := range last + 1 {
					found = append(found, group.items[value[offset:offset+length]]...)
				}
			}
		}
	}
	return found
}

// networkTable finds the items whose network contains an address, with one lookup for each prefix
// length in use. The zero value is an empty table.
type networkTable[T any] struct {
	items map[netip.Prefix][]T
	// lengths holds the prefix lengths in use, by the size of the address: 32 or 128 bits.
	lengths map[int][]int
}

func (t *networkTable[T]) add(network netip.Prefix, item T) {
	if t.items == nil {
		t.items = map[netip.Prefix][]T{}
		t.lengths = map[int][]int{}
	}
	t.items[network] = append(t.items[network], item)
	size := network.Addr().BitLen()
	if !slices.Contains(t.lengths[size], network.Bits()) {
		t.lengths[size] = append(t.lengths[size], network.Bits())
	}
}

func (t *networkTable[T]) appendMatches(found []T, addr netip.Addr) []T {
	for _, length := range t.lengths[addr.BitLen()] {
		found = append(found, t.items[netip.PrefixFrom(addr, length).Masked()]...)
	}
	return found
}
