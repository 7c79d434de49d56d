package memstore

import (
	"container/list"

	"github.com/weir/weir/limiter/internal/store"
)

// leaseSet is one gate's leases, in the order in which they expire.
type leaseSet struct {
	byID  map[string]*list.Element
	order list.List
}

func newLeaseSet() *leaseSet { return &leaseSet{byID: map[string]*list.Element{}} }

// lease is part of the stored format.
type lease struct {
	ID      string
	Expires int64
}

func leaseOf(element *list.Element) lease {
	held, _ := element.Value.(lease)
	return held
}

func (l *leaseSet) remove(id string) {
	if element := l.byID[id]; element != nil {
		l.order.Remove(element)
		delete(l.byID, id)
	}
}

// put adds or renews a lease. It looks for its place from the back, which is where it belongs unless
// the rule's ttl has been shortened.
func (l *leaseSet) put(held lease) {
	l.remove(held.ID)
	before := l.order.Back()
	for before != nil && leaseOf(before).Expires > held.Expires {
		before = before.Prev()
	}
	if before == nil {
		l.byID[held.ID] = l.order.PushFront(held)
	} else {
		l.byID[held.ID] = l.order.InsertAfter(held, before)
	}
}

// stateFor removes the leases that have expired, and describes what is left.
func (l *leaseSet) stateFor(id string, now int64) store.LeaseSetState {
	for first := l.order.Front(); first != nil; first = l.order.Front() {
		if held := leaseOf(first); held.Expires > now {
			return store.LeaseSetState{Held: l.byID[id] != nil, Count: int64(len(l.byID)), FirstExpiry: held.Expires}
		}
		l.remove(leaseOf(first).ID)
	}
	return store.LeaseSetState{}
}

func (s *Store) applyToLeases(op *store.Op, now int64) store.Result {
	entries := s.lookUp(op, now)
	sets := make([]store.LeaseSetState, len(entries))
	for i, e := range entries {
		if e.leases == nil {
			e.leases = newLeaseSet()
		}
		sets[i] = e.leases.stateFor(op.ID, now)
	}
	result := store.JudgeLease(op, sets, now)
	// A new lease needs room for itself, besides any sets that it is the first to be in.
	isNew := op.Kind == store.Acquire && result.OK && !result.Duplicate
	if isNew && !s.makeRoom(s.counters, op.Tenant, countNew(entries...)+1, now) {
		return store.Result{Err: store.ErrFull}
	}
	for i, e := range entries {
		switch {
		case op.Kind == store.Release, op.Kind == store.Renew && !result.OK:
			e.leases.remove(op.ID)
		case result.OK && result.Usage[i].Allowed:
			e.leases.put(lease{op.ID, now + op.Gates[i].WindowMS})
		}
		var expires int64
		if len(e.leases.byID) > 0 {
			expires = leaseOf(e.leases.order.Back()).Expires
		}
		e.protectedUntil = expires
		s.counters.save(e, expires, now)
	}
	return result
}
