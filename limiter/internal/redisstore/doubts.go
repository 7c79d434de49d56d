package redisstore

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

// giveUpScript returns the reply to a sender's batch if that has run. Otherwise it returns an empty text, and
// raises the sender's number so that the batch never will.
var giveUpScript = redis.NewScript(`
local last, sequence = redis.call('MGET', KEYS[1])[1], tonumber(ARGV[1])
if last and struct.unpack('<I6', last) == sequence then return last end
redis.call('SET', KEYS[1], struct.pack('<I6', sequence + 1), 'PX', 86400000)
return ''`)

// unansweredError is that of a script which Redis may have run, or may yet run.
type unansweredError struct{ error }

func (e unansweredError) Unwrap() error { return e.error }

// doubtfulBatch is a metered batch that went unanswered, and is also the error that says so. Its sender sends
// nothing more, so that its key in Redis goes on showing what became of the batch.
type doubtfulBatch struct {
	error
	sender *sender
	page   store.Page
	sent   time.Time
	ops    []store.Op
	doubts []store.Doubt
}

func (b *doubtfulBatch) Unwrap() error { return b.error }

// doubt keeps a batch for the next probe that Redis answers.
func (p *partition) doubt(s *sender, page store.Page, at time.Time, ops []store.Op, cause error) *doubtfulBatch {
	b := &doubtfulBatch{error: cause, sender: s, page: page, sent: cmp.Or(at, time.Now()), ops: slices.Clone(ops), doubts: make([]store.Doubt, len(ops))}
	for i := range b.ops {
		op := &b.ops[i]
		op.Gates, op.Elsewhere, op.SpareUsage = slices.Clone(op.Gates), slices.Clone(op.Elsewhere), nil
		b.doubts[i].Cause = cause
	}
	page.Hold()
	p.doubtsMu.Lock()
	defer p.doubtsMu.Unlock()
	p.doubtful = append(p.doubtful, b)
	return b
}

// results gives each operation its own doubt as its error.
func (b *doubtfulBatch) results() []store.Result {
	results := make([]store.Result, len(b.doubts))
	for i := range results {
		results[i].Err = &b.doubts[i]
	}
	return results
}

// nameEveryBill appends a use of nothing for each metered gate. A primary that was only frozen can still run the batch
// after its successor has said that it did not, and then become the primary again. The history tells a repeat of a page
// only where that page had a record, so without these it would bill that run beside the degraded use.
func (b *doubtfulBatch) nameEveryBill(uses []store.Use) []store.Use {
	for i := range b.ops {
		for _, gate := range b.ops[i].BilledGates() {
			if gate.Bill != "" {
				uses = append(uses, store.Use{Bill: gate.Bill, Counter: gate.CounterKey(), CheckedMS: b.sent.UnixMilli()})
			}
		}
	}
	return uses
}

// endDoubts is called only by the probe. An outage lasts until it has succeeded, which bounds the doubts by the
// batches that were under way when the outage began.
func (p *partition) endDoubts(ctx context.Context) error {
	p.doubtsMu.Lock()
	batches := p.doubtful
	p.doubtsMu.Unlock()
	for _, b := range batches {
		s := b.sender
		reply, err := runScript(ctx, p.client, giveUpScript, []string{p.key(s.key)}, s.sequence).Text()
		if err != nil {
			return err
		}
		results, err := s.replay(reply, b.ops) // It fails if there is no reply.
		if err != nil {
			results = store.Failed(b.ops, err)
		}
		b.page.Release(b.nameEveryBill(s.usesOf(b.ops, results)))
		for i := range b.doubts {
			b.doubts[i].End(&b.ops[i], &results[i])
		}
		p.doubtsMu.Lock()
		p.doubtful = slices.Clone(p.doubtful[1:])
		p.doubtsMu.Unlock()
	}
	return nil
}
