package policy

import (
	"net/netip"
	"slices"
)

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
