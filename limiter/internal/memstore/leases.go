package memstore

import (
	"container/list"

	"github.com/weir/weir/limiter/internal/store"
)

// leases is one gate's leases, in the order in which they expire.
type leases struct {
	byID  map[string]*list.Element
	order list.List
}

type lease struct {
	id      string
	expires int64
}

func leaseOf(element *list.Element) lease {
	held, _ := element.Value.(lease)
	return held
}

func (l *leases) remove(id string) {
	if element := l.byID[id]; element != nil {
		l.order.Remove(element)
		delete(l.byID, id)
	}
}

// put searches from the back, where a new lease belongs unless the rule's ttl has been shortened.
func (l *leases) put(held lease) {
	l.remove(held.id)
	before := l.order.Back()
	for before != nil && leaseOf(before).expires > held.expires {
		before = before.Prev()
	}
	if before == nil {
		l.byID[held.id] = l.order.PushFront(held)
	} else {
		l.byID[held.id] = l.order.InsertAfter(held, before)
	}
}

func (l *leases) holding(id string, now int64) store.Holding {
	for first := l.order.Front(); first != nil; first = l.order.Front() {
		if held := leaseOf(first); held.expires > now {
			return store.Holding{Held: l.byID[id] != nil, Count: int64(len(l.byID)), FirstExpiry: held.expires}
		}
		l.remove(leaseOf(first).id)
	}
	return store.Holding{}
}

func (s *Store) applyToLeases(op *store.Op, now int64) store.Result {
	entries := s.lookUp(op, now)
	holdings := make([]store.Holding, len(entries))
	for i, e := range entries {
		if e.leases == nil {
			e.leases = &leases{byID: map[string]*list.Element{}}
		}
		holdings[i] = e.leases.holding(op.ID, now)
	}
	result := store.JudgeLease(op, holdings, now)
	if op.Kind == store.Acquire && result.OK && !result.Duplicate {
		// A new lease takes room of its own, even in sets that exist.
		if !s.makeRoom(append(entries, new(entry)), now, func() bool { return true }) {
			return store.Result{Err: store.ErrFull}
		}
	}
	for i, e := range entries {
		switch {
		case op.Kind == store.Release, op.Kind == store.Renew && !result.OK:
			e.leases.remove(op.ID)
		case result.OK && result.Usage[i].Allowed:
			e.leases.put(lease{op.ID, now + op.Gates[i].Window})
		}
		if e.expires = 0; len(e.leases.byID) > 0 {
			e.expires = leaseOf(e.leases.order.Back()).expires
		}
		e.protectedUntil = e.expires
		s.table.keep(e, now)
	}
	return result
}
