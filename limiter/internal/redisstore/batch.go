package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	random "math/rand/v2"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

//go:embed counters.lua
var countersSource string

var countersScript = redis.NewScript(countersSource)

var errBadReply = errors.New("the script's reply does not match its batch")

// lane sends one batch at a time. Redis keeps its last sequence number and reply, so a batch whose
// reply was lost can be sent again without being charged again, at the cost of one key per lane.
type lane struct {
	key      string
	sequence int64

	// The rest is the batch at hand, and is reused for the next.
	keys   keyList
	quotas map[store.Quota]int64
	// places holds, for each operation, the index in keys of its receipt and then of each gate.
	places             []int
	head, specs, steps packed
	totals             []total
	// plain says that the batch holds only checks without ids, and puts each key under one quota.
	plain    bool
	held     []string
	counters []store.Counter
}

func newLane(suffix string) *lane {
	return &lane{key: lanePrefix + rand.Text(), keys: keyList{suffix: suffix}, quotas: map[store.Quota]int64{}}
}

// keyList is a script's KEYS, with each key once.
type keyList struct {
	suffix string
	names  []string
	index  map[string]int
}

func (k *keyList) reset() {
	if k.index == nil {
		k.index = map[string]int{}
	}
	clear(k.index)
	k.names = k.names[:0]
}

// place is a key's index as Lua counts, from 1.
func (k *keyList) place(key string) int {
	place, listed := k.index[key]
	if !listed {
		k.names = append(k.names, keyPrefix+key+k.suffix)
		place = len(k.names)
		k.index[key] = place
	}
	return place
}

// apply runs operations on counters in one script.
func (l *lane) apply(ctx context.Context, client redis.Scripter, at time.Time, ops []store.Op) ([]store.Result, error) {
	generation := random.Uint32() & store.GenerationMask
	l.pack(at, generation, ops)
	reply, err := send(ctx, client, countersScript, l.keys.names, []byte(l.head), []byte(l.packTotals())).Text()
	if err != nil {
		return nil, err
	}
	return l.replay(reply, generation, ops)
}

// pack writes a header, each distinct quota once, and then the operations with their gates.
func (l *lane) pack(at time.Time, generation uint32, ops []store.Op) {
	l.sequence++
	l.keys.reset()
	l.keys.place(l.key)
	clear(l.quotas)
	l.places, l.specs, l.steps, l.totals, l.plain = l.places[:0], l.specs[:0], l.steps[:0], l.totals[:0], true

	for i := range ops {
		op, receipt := &ops[i], 0
		if op.ID != "" {
			receipt = l.keys.place(receiptPrefix + op.ID)
		}
		l.places, l.plain = append(l.places, receipt), l.plain && op.Kind == store.Check && op.ID == ""
		l.steps = append(l.steps, byte(op.Kind)).number(3, int64(receipt)).number(6, op.Keep)
		l.steps = l.steps.number(2, int64(len(op.Gates))).charges(op.Charges)
		for j := range op.Gates {
			gate, tag := &op.Gates[j], int64(0)
			if op.ID != "" || op.Kind == store.Adjust {
				tag = gate.Tag()
			}
			place, quota := l.keys.place(gate.Key), l.quota(&gate.Quota, at)
			l.places = append(l.places, place)
			l.addToTotal(place, quota, gate.Amount)
			l.steps = l.steps.number(3, int64(place)).number(3, quota).number(6, gate.Amount).number(6, tag)
		}
	}
	l.head = l.head[:0].number(6, l.sequence).number(6, millis(at)).number(3, int64(generation))
	l.head = l.head.number(3, int64(len(l.quotas))).number(3, int64(len(ops)))
	l.head = append(append(l.head, l.specs...), l.steps...)
}

// total is all that a batch asks of one key.
type total struct{ quota, amount int64 }

func (l *lane) addToTotal(place int, quota, amount int64) {
	if !l.plain {
		return
	}
	if place-firstPlace == len(l.totals) {
		l.totals = append(l.totals, total{quota: quota})
	}
	sum := &l.totals[place-firstPlace]
	sum.amount += amount
	l.plain = sum.quota == quota && amount > 0 && sum.amount < 1<<48
}

// packTotals is empty unless the batch is plain.
func (l *lane) packTotals() packed {
	if !l.plain {
		return nil
	}
	totals := make(packed, 0, 9*len(l.totals)+8)
	for _, sum := range l.totals {
		totals = totals.number(3, sum.quota).number(6, sum.amount)
	}
	return totals
}

// millis is 0 for the zero time, which tells a script to ask Redis.
func millis(at time.Time) int64 {
	if at.IsZero() {
		return 0
	}
	return at.UnixMilli()
}

func (l *lane) quota(q *store.Quota, at time.Time) int64 {
	if index, listed := l.quotas[*q]; listed {
		return index
	}
	l.quotas[*q] = int64(len(l.quotas) + 1)
	l.specs = append(l.specs, byte(q.Algorithm)).flag(q.Shadow)
	l.specs = l.specs.number(6, q.Limit).number(6, q.Window).number(6, q.Capacity).number(6, q.Block).flag(q.Calendar.Zone != nil)
	if q.Calendar.Zone != nil {
		// Lua knows no time zones, and its clock may be on the other side of midnight from ours.
		if at.IsZero() {
			at = time.Now()
		}
		start, end := q.WindowAt(at.UnixMilli())
		before, _ := q.WindowAt(start - 1)
		_, after := q.WindowAt(end)
		l.specs = l.specs.number(6, before).number(6, start).number(6, end).number(6, after)
	}
	return int64(len(l.quotas))
}

// replay runs the batch again on what its keys held, which yields the figures that Redis would
// otherwise spend its one thread on. The script's list of refusals guards against the two drifting apart.
func (l *lane) replay(text string, generation uint32, ops []store.Op) ([]store.Result, error) {
	reply, ok := readReply(text, l.held[:0])
	if l.held = reply.held; !ok || len(reply.held) != len(l.keys.names)-1 {
		return nil, errBadReply
	}
	l.counters = l.counters[:0]
	for _, value := range reply.held {
		l.counters = append(l.counters, readCounter(value))
	}

	ledger, receipts, places := store.Ledger{Now: reply.now, Generation: generation}, map[int]*store.Receipt{}, l.places
	results := make([]store.Result, len(ops))
	for i := range ops {
		op := &ops[i]
		if op.ID != "" && receipts[places[0]] == nil {
			receipts[places[0]] = readReceipt(reply.held[places[0]-firstPlace])
		}
		ledger.Receipt, ledger.Counters = receipts[places[0]], ledger.Counters[:0]
		for _, place := range places[1 : 1+len(op.Gates)] {
			ledger.Counters = append(ledger.Counters, &l.counters[place-firstPlace])
		}
		places = places[1+len(op.Gates):]
		if op.Kind != store.Check {
			ledger.Generation = (ledger.Generation + 1) & store.GenerationMask
		}
		results[i] = ledger.Apply(op)
		if op.Kind == store.Check && !results[i].OK && (reply.refusals == "" || reply.refusals.number(3) != int64(i+1)) {
			return nil, errBadReply
		}
	}
	if reply.refusals != "" {
		return nil, errBadReply
	}
	return results, nil
}
