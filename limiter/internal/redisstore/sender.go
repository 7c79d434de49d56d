package redisstore

import (
	"cmp"
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	random "math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

//go:embed values.lua
var valuesSource string

//go:embed counters.lua
var countersSource string

//go:embed turns.lua
var turnsSource string

//go:embed batch.lua
var batchSource string

//go:embed judge.lua
var judgeSource string

var countersScript = redis.NewScript(turnsSource + valuesSource + countersSource + batchSource + judgeSource)

var (
	errBadReply = errors.New("the script's reply does not match its batch")
	errDisputed = errors.New("the script refused a check for which its counters have room")
)

// sender sends batches of operations to one partition, one batch at a time.
//
// It numbers its batches, and has a key in Redis where the script keeps the last number and reply. A
// batch whose reply was lost can therefore be sent again, and gets that reply without a second charge.
type sender struct {
	key      string
	sequence int64
	// sharedKeys are the sender's key and the two hashes, which every batch has.
	sharedKeys []string

	// The remaining fields describe the batch at hand. Their memory is used again for the next.
	// keys holds that many counters, and then the receipts.
	keys        keyList
	counterKeys int
	// maxFields bounds each hash, unless it is 0.
	maxFields int64
	// generation marks each counter that the batch starts from empty, as [store.Counter] explains.
	generation uint32
	// quotas gives each distinct quota its number, counted from 1, so that it is sent only once.
	quotas map[store.Quota]int64
	// firstQuotas holds the first few in order. Most batches have no more, and a search beats hashing.
	firstQuotas []store.Quota
	// opKeys has an entry for each operation. Their counters lie in gateKeys.
	opKeys   []opKeys
	gateKeys []int
	// argument is the script's first argument: a header, then packedQuotas, then packedOps.
	argument, packedQuotas, packedOps packed
	// inheritances lists the separate counters, each with the usual counter that it may start from.
	// [store.SeparateCounter] explains both.
	inheritances packed
	totals       totals
	valuesBefore []string
	counters     []store.Counter
	receipts     []store.Receipt
	entry        entryDraft
	uses         []store.Use
}

// opKeys holds the index among the keys of an operation's receipt, or 0, and of each gate's counter.
type opKeys struct {
	receipt  int
	counters []int
}

func newSender(prefix, suffix string) *sender {
	key := senderPrefix + rand.Text()
	return &sender{
		key: key, sharedKeys: []string{prefix + key + suffix, prefix + countersKey + suffix, prefix + receiptsKey + suffix},
		keys: keyList{prefix: prefix, suffix: suffix, index: map[string]int{}}, quotas: map[store.Quota]int64{},
	}
}

// keyList is a script's KEYS, with each key once.
type keyList struct {
	prefix string
	// suffix is the partition's hash tag, which makes a cluster put all its keys in one slot.
	suffix string
	names  []string
	index  map[string]int
	// text holds the names one after another, so that they share an allocation.
	text strings.Builder
}

func (k *keyList) reset() {
	clear(k.index)
	k.names = k.names[:0]
	lastSize := k.text.Len()
	k.text.Reset()
	k.text.Grow(lastSize)
}

// indexOf adds the key if it is new, and returns its index as Lua counts, from 1.
func (k *keyList) indexOf(key string) int {
	index, listed := k.index[key]
	if !listed {
		start := k.text.Len()
		k.text.WriteString(k.prefix)
		k.text.WriteString(key)
		k.text.WriteString(k.suffix)
		k.names = append(k.names, k.text.String()[start:])
		index = len(k.names)
		k.index[key] = index
	}
	return index
}

// apply runs operations on counters in one script. If it is given a book, it writes their use on that page of it.
func (s *sender) apply(ctx context.Context, client redis.Scripter, at time.Time, ops []store.Op, book string, page int64) ([]store.Result, error) {
	s.generation = random.Uint32() & store.GenerationMask
	s.pack(at, ops)
	keys := append(s.keys.names, s.sharedKeys...) //nolint:gocritic // The list's spare room is only borrowed.
	args := []any{[]byte(s.argument), []byte(s.totals.pack(s.counterKeys, ops, s.opKeys)), []byte(s.totals.links), []byte(s.inheritances)}
	if s.entry.text = s.entry.text[:0]; book != "" {
		s.draftEntry(page, ops)
		keys = append(keys, s.keys.prefix+booksKey+s.keys.suffix, s.keys.prefix+bookPrefix+book+s.keys.suffix)
		args = append(args, book, page, []byte(s.entry.text), []byte(s.entry.accountKeys))
	}
	reply, err := runScript(ctx, client, countersScript, keys, args...).Text()
	if redis.HasErrorPrefix(err, "CLOSED") {
		return nil, store.ErrBookClosed
	} else if err != nil {
		return nil, err
	}
	return s.replay(reply, ops)
}

// usesOf returns what a batch changed under metered gates, in memory that the next batch uses again.
func (s *sender) usesOf(ops []store.Op, results []store.Result) []store.Use {
	s.uses = s.uses[:0]
	for i := range results {
		s.uses = store.AppendUse(s.uses, &ops[i], &results[i])
	}
	return s.uses
}

// listKeys numbers the batch's keys. The counters come first, so that the script can read them as one stretch.
func (s *sender) listKeys(ops []store.Op) {
	s.keys.reset()
	s.opKeys, s.gateKeys, s.inheritances = s.opKeys[:0], s.gateKeys[:0], s.inheritances[:0]
	for i := range ops {
		first := len(s.gateKeys)
		for j := range ops[i].Gates {
			gate := &ops[i].Gates[j]
			index := s.keys.indexOf(gate.CounterKey())
			if separate := gate.Separate; separate != nil {
				s.inheritances = s.inheritances.number(3, int64(index)).number(3, int64(s.keys.indexOf(cmp.Or(separate.From, gate.Key))))
				s.inheritances = s.inheritances.number(6, separate.InheritUntil).number(6, separate.InheritWindowMS)
			}
			s.gateKeys = append(s.gateKeys, index)
		}
		s.opKeys = append(s.opKeys, opKeys{counters: s.gateKeys[first:]})
	}
	s.counterKeys = len(s.keys.names)
	for i := range ops {
		if ops[i].ID != "" {
			s.opKeys[i].receipt = s.keys.indexOf(receiptPrefix + ops[i].ID)
		}
	}
}

// pack writes the script's keys and arguments. The script reads the numbers in the same order.
func (s *sender) pack(at time.Time, ops []store.Op) {
	s.sequence++
	s.listKeys(ops)
	clear(s.quotas)
	s.totals.reset(len(s.keys.names))
	s.firstQuotas, s.packedQuotas, s.packedOps = s.firstQuotas[:0], s.packedQuotas[:0], s.packedOps[:0]
	for i := range ops {
		op, keys, offset := &ops[i], &s.opKeys[i], len(s.packedOps)
		if op.ID != "" {
			s.totals.addReceipt(keys.receipt, i, offset)
		}
		s.packedOps = append(s.packedOps, byte(op.Kind)).number(3, int64(keys.receipt)).number(6, op.KeepMS)
		s.packedOps = s.packedOps.number(2, int64(len(op.Gates))).charges(op.Charges)
		for j, counter := range keys.counters {
			gate, tag := &op.Gates[j], int64(0)
			if op.ID != "" || op.Kind == store.Adjust {
				tag = gate.Tag()
			}
			quota := s.numberOf(&gate.Quota, at)
			s.totals.addGate(counter, i, offset, op.Kind, gate, quota)
			s.packedOps = s.packedOps.number(6, tag).number(6, gate.Amount).number(3, quota).number(3, int64(counter))
		}
	}
	s.argument = s.argument[:0].number(6, s.sequence).number(6, unixMillis(at)).number(3, int64(s.generation))
	s.argument = s.argument.number(3, int64(len(s.quotas))).number(3, int64(len(ops))).number(3, int64(s.counterKeys)).number(3, int64(len(s.keys.names)))
	s.argument = s.argument.number(2, int64(len(s.keys.prefix)+len(receiptPrefix)+1)).number(4, s.maxFields)
	s.argument = append(append(s.argument, s.packedQuotas...), s.packedOps...)
}

// unixMillis returns 0 for the zero time, which tells a script to use the clock of Redis.
func unixMillis(at time.Time) int64 {
	if at.IsZero() {
		return 0
	}
	return at.UnixMilli()
}

// numberOf packs the quota if it is new to the batch, and returns its number.
func (s *sender) numberOf(q *store.Quota, at time.Time) int64 {
	const maxFirstQuotas = 8
	if index := slices.Index(s.firstQuotas, *q); index >= 0 {
		return int64(index + 1)
	}
	if index, listed := s.quotas[*q]; listed {
		return index
	}
	if len(s.firstQuotas) < maxFirstQuotas {
		s.firstQuotas = append(s.firstQuotas, *q)
	}
	s.quotas[*q] = int64(len(s.quotas) + 1)
	s.packedQuotas = append(s.packedQuotas, byte(q.Algorithm)).flag(q.Shadow)
	s.packedQuotas = s.packedQuotas.number(6, q.Limit).number(6, q.WindowMS).number(6, q.Capacity).number(6, q.BlockMS)
	s.packedQuotas = s.packedQuotas.number(6, q.MaxWaitMS).flag(q.Calendar.Zone != nil)
	if q.Calendar.Zone != nil {
		// Lua knows no time zones, so it is sent the bounds of the windows. It gets three windows,
		// because the clock of Redis may be on the other side of midnight from ours.
		if at.IsZero() {
			at = time.Now()
		}
		var cycleDay int64
		if q.Calendar.Cycle != nil {
			cycleDay = int64(q.Calendar.Cycle.Day)
		}
		start, end := q.WindowAt(at.UnixMilli())
		before, _ := q.WindowAt(start - 1)
		_, after := q.WindowAt(end)
		s.packedQuotas = s.packedQuotas.number(6, before).number(6, start).number(6, end).number(6, after).number(6, q.SpareLifetimeMS()).number(1, cycleDay)
	}
	return int64(len(s.quotas))
}

// replay runs the batch again in Go, on what its keys held before the script ran. That yields every
// remainder and wait, which Redis would otherwise have to spend its one thread on. The script also lists
// the checks that it refused, and its word holds where the two differ.
func (s *sender) replay(text string, ops []store.Op) ([]store.Result, error) {
	reply, ok := readReply(text, len(s.keys.names), s.valuesBefore)
	if !ok {
		return nil, errBadReply
	}
	s.valuesBefore, s.counters, s.receipts = reply.valuesBefore, s.counters[:0], s.receipts[:0]
	for _, value := range reply.valuesBefore[:s.counterKeys] {
		s.counters = append(s.counters, readCounter(value))
	}
	for _, value := range reply.valuesBefore[s.counterKeys:] {
		s.receipts = append(s.receipts, readReceipt(value))
	}

	transaction := store.Transaction{Now: reply.now, Generation: s.generation}
	results := make([]store.Result, len(ops))
	for i := range ops {
		op, keys := &ops[i], &s.opKeys[i]
		transaction.Receipt, transaction.Counters = nil, transaction.Counters[:0]
		if op.ID != "" {
			transaction.Receipt = &s.receipts[keys.receipt-s.counterKeys-1]
		}
		for _, index := range keys.counters {
			transaction.Counters = append(transaction.Counters, &s.counters[index-1])
		}
		results[i] = transaction.Apply(op)
		if op.Kind != store.Check { // It may have left a counter idle, whose next charge needs a new generation.
			for _, counter := range transaction.Counters {
				counter.GenerationOffset = uint32(i + 1)
			}
		}
		next := reply.refusals
		refused := next != "" && next.number(3) == int64(i+1)
		if refused {
			reply.refusals = next
		}
		if op.Kind == store.Check && results[i].OK == refused {
			results[i] = overrule(&transaction, *op, results[i])
		}
	}
	return results, nil
}

// overrule makes the replay follow the script on a check that it judged the other way, as only a damaged
// counter can cause. What Redis has charged is admitted. What it has not is a failure of that check alone.
func overrule(transaction *store.Transaction, op store.Op, replayed store.Result) store.Result {
	op.Gates = slices.Clone(op.Gates)
	if !replayed.OK {
		for i := range op.Gates {
			if gate := &op.Gates[i]; !gate.Shadow && !replayed.Usage[i].Allowed {
				gate.Capacity, gate.BlockMS = store.UnlimitedCapacity, 0
			}
		}
		admitted := transaction.Apply(&op)
		for i := range admitted.Usage {
			if op.Gates[i].Capacity == store.UnlimitedCapacity && !op.Gates[i].Shadow {
				admitted.Usage[i].Remaining = 0
			}
		}
		return admitted
	}
	charges := store.Charges(op.Gates, replayed.Usage)
	for i := range op.Gates {
		op.Gates[i].Amount = 0
	}
	transaction.Apply(&store.Op{Kind: store.Adjust, Gates: op.Gates, Charges: charges})
	if transaction.Receipt != nil {
		*transaction.Receipt = store.Receipt{}
	}
	return store.Result{Err: errDisputed}
}
