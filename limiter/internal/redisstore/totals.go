package redisstore

import (
	"slices"

	"github.com/weir/weir/limiter/internal/store"
)

// totals tells the script what a batch asks of each key, so that it can charge most counters once and judge only
// the checks that touch a tight one. A counter is tight if it lacks room for its total, or if the order of the
// operations on it matters for another reason. That is known here, and is sent as a quota and an amount of 0.
type totals struct {
	// ofKey is indexed as Lua counts the keys.
	ofKey []total
	// links holds a list for each key, of the operations that touch it. A link is an operation's number and its
	// offset among the packed ones, and then the position of the link before it or 0.
	links  packed
	packed packed
}

type total struct {
	quota, amount int64
	lastLink      int64
	// onlyOp is the number of the one operation that touches a receipt, or 0 if there are several.
	onlyOp int
}

const (
	maxTotal = 1<<48 - 1
	// A brief receipt has at most so many charges, so that it fits a field, and none that is larger.
	maxBriefCharges, maxBriefAmount = 20, 1<<24 - 1
)

func (t *totals) reset(keys int) {
	t.ofKey, t.links = slices.Grow(t.ofKey[:0], keys+1)[:keys+1], t.links[:0]
	clear(t.ofKey)
}

// touch returns a key's total, and whether the operation is the first to touch the key.
func (t *totals) touch(key, opIndex, offset int) (sum *total, first bool) {
	sum, position := &t.ofKey[key], int64(len(t.links)+1)
	t.links = t.links.number(3, int64(opIndex+1)).number(4, int64(offset)).number(4, sum.lastLink)
	first, sum.lastLink = sum.lastLink == 0, position
	return sum, first
}

func (t *totals) addReceipt(key, opIndex, offset int) {
	sum, first := t.touch(key, opIndex, offset)
	if sum.onlyOp = 0; first {
		sum.onlyOp = opIndex + 1
	}
}

func (t *totals) addGate(key, opIndex, offset int, kind store.Kind, gate *store.Gate, quota int64) {
	sum, first := t.touch(key, opIndex, offset)
	if first {
		sum.quota = quota
	}
	sum.amount += gate.Amount
	hasTurns := gate.Algorithm == store.LeakyBucket || gate.GivesTurns()
	if kind != store.Check || sum.quota != quota || gate.Amount == 0 || sum.amount > maxTotal || hasTurns || gate.Separate != nil {
		sum.quota, sum.amount = 0, 0
	}
}

// pack returns the total of each counter, and then a draft of each receipt: the number of the check that would
// leave it, its last link, its lifetime, its charges' tags and amounts, and their counters. The number is 0, and
// there are no charges, if the receipt is not a brief one or has to be judged for another reason.
func (t *totals) pack(counters int, ops []store.Op, keys []opKeys) packed {
	p := t.packed[:0]
	for _, sum := range t.ofKey[1 : counters+1] {
		p = p.number(3, sum.quota).number(6, sum.amount).number(4, sum.lastLink)
	}
	for _, sum := range t.ofKey[counters+1:] {
		if sum.onlyOp == 0 || !leavesBriefReceipt(&ops[sum.onlyOp-1]) {
			p = p.number(3, 0).number(4, sum.lastLink).number(6, 0).number(1, 0)
			continue
		}
		op := &ops[sum.onlyOp-1]
		p = p.number(3, int64(sum.onlyOp)).number(4, sum.lastLink).number(6, op.KeepMS).number(1, int64(len(op.Gates)*briefChargeSize))
		for i := range op.Gates {
			p = p.number(6, op.Gates[i].Tag()).number(3, op.Gates[i].Amount)
		}
		for _, counter := range keys[sum.onlyOp-1].counters {
			p = p.number(3, int64(counter))
		}
	}
	t.packed = p
	return p
}

func leavesBriefReceipt(op *store.Op) bool {
	for i := range op.Gates {
		if op.Gates[i].Amount > maxBriefAmount {
			return false
		}
	}
	return op.Kind == store.Check && len(op.Gates) <= maxBriefCharges
}
