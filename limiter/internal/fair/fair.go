// Package fair shares a bounded space, such as a queue or a cache, among the tenants that use it.
package fair

import (
	"cmp"
	"hash/maphash"

	"github.com/weir/weir/internal/check"
)

// ownerCount is how many owners are told apart. Names are hashed to that many, so that keeping
// count needs no allocation and no bound of its own. Two names rarely share an owner.
const ownerCount = 4096

var seed = maphash.MakeSeed()

// Owner stands for whoever is taking space.
type Owner uint16

// Named returns the owner with that name.
func Named(name string) Owner { return Owner(maphash.String(seed, name) % ownerCount) }

// OwnerOf returns the owner of a check: its tenant, or else its principal. All anonymous checks
// have one owner, because addresses are too easy to come by.
func OwnerOf(request *check.Request) Owner {
	_, principal := request.Principal()
	return Named(cmp.Or(request.Tenant, principal))
}

// Shares counts how much of a space each owner holds. The less is free, the less one owner may
// hold, so those who hold the most are refused first and room is left for those who hold little.
// It is not safe for concurrent use.
type Shares struct {
	mostForOne, capacity int
	total, owners        int
	held                 [ownerCount]int32
}

// NewShares returns an empty space, of which an owner that is alone may take mostForOne. That must
// be less than the capacity.
func NewShares(mostForOne, capacity int) *Shares {
	return &Shares{mostForOne: mostForOne, capacity: capacity}
}

// Take gives the owner an amount of space, unless it already holds all that it may.
func (s *Shares) Take(owner Owner, amount int) bool {
	held, free, reserve := int(s.held[owner]), s.capacity-s.total, s.capacity-s.mostForOne
	// An owner may hold mostForOne when just the reserve is free, and in proportion otherwise.
	if held*reserve >= s.mostForOne*free {
		return false
	}
	s.add(owner, amount)
	return true
}

// Release frees an amount that the owner took.
func (s *Shares) Release(owner Owner, amount int) {
	s.held[owner] -= int32(amount)
	s.total -= amount
	if s.held[owner] == 0 {
		s.owners--
	}
}

// ReleaseAll frees the whole space.
func (s *Shares) ReleaseAll() { *s = Shares{mostForOne: s.mostForOne, capacity: s.capacity} }

// AboveAverage says whether the owner holds more than the average of those who hold anything.
func (s *Shares) AboveAverage(owner Owner) bool { return int(s.held[owner])*s.owners > s.total }

// Move passes an amount from one owner to another, even if that one holds all that it may.
func (s *Shares) Move(from, to Owner, amount int) {
	s.Release(from, amount)
	s.add(to, amount)
}

func (s *Shares) add(owner Owner, amount int) {
	if s.held[owner] == 0 {
		s.owners++
	}
	s.held[owner] += int32(amount)
	s.total += amount
}
