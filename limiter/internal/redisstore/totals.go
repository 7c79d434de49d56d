package redisstore

import "github.com/weir/weir/limiter/internal/store"

// totals tells the script what a batch asks of each key, so that it can charge most counters once and judge only
// the checks that touch a tight one. A counter is tight if it lacks room for its total, or if the order of the
// operations on it matters for another reason. That is known here, and is sent as a quota and an amount of 0.
type totals struct {
	// ofKey is indexed as Lua counts the keys.
	ofKey []total
	// links holds a list for each key, of the checks that touch it. A link is a check's number, and the
	// position of the link before it or 0.
	links  packed
	packed packed
}

type total struct {
	// A receipt has no quota. Its amount is 1 if it matters only where it exists already.
	quota, amount int64
	lastLink      int64
	touched       bool
}

const (
	// maxUnjudgedGates keeps the fields of a receipt within what Lua passes to one call.
	maxUnjudgedGates = 1000
	maxTotal         = 1<<48 - 1
)

func (t *totals) reset() { t.ofKey, t.links = t.ofKey[:0], t.links[:0] }

// touch returns a key's total, and whether the operation is the first to touch the key.
func (t *totals) touch(key, opIndex int, op *store.Op) (sum *total, first bool) {
	for len(t.ofKey) <= key {
		t.ofKey = append(t.ofKey, total{})
	}
	sum = &t.ofKey[key]
	if op.Kind == store.Check {
		position := int64(len(t.links) + 1)
		t.links, sum.lastLink = t.links.number(3, int64(opIndex+1)).number(4, sum.lastLink), position
	}
	first, sum.touched = !sum.touched, true
	return sum, first
}

func (t *totals) addReceipt(key, opIndex int, op *store.Op) {
	sum, first := t.touch(key, opIndex, op)
	if sum.amount = 0; first && len(op.Gates) <= maxUnjudgedGates {
		sum.amount = 1
	}
}

func (t *totals) addGate(key, opIndex int, op *store.Op, gate *store.Gate, quota int64) {
	sum, first := t.touch(key, opIndex, op)
	if first {
		sum.quota = quota
	}
	sum.amount += gate.Amount
	hasTurns := gate.Algorithm == store.LeakyBucket || gate.GivesTurns()
	if op.Kind != store.Check || sum.quota != quota || gate.Amount == 0 || sum.amount > maxTotal || hasTurns || gate.Separate != nil {
		sum.quota, sum.amount = 0, 0
	}
}

// pack returns the total of every key but the sender's.
func (t *totals) pack(keys int) packed {
	t.packed = t.packed[:0]
	for key := firstKeyIndex; key <= keys; key++ {
		var sum total
		if key < len(t.ofKey) { // The last keys may only be inherited from.
			sum = t.ofKey[key]
		}
		t.packed = t.packed.number(3, sum.quota).number(6, sum.amount).number(4, sum.lastLink)
	}
	return t.packed
}
