package pacer

import (
	"context"
	"errors"
	"hash/maphash"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

const (
	// maxRetries waiting in one bucket, it makes no first attempts until there are fewer.
	maxRetries = 100_000
	// crowdedRetries takes its place while the stream of retries, which all buckets share, is crowded.
	crowdedRetries = 100
	// heldLife is how long a webhook that was read ahead is trusted not to have been purged.
	heldLife = 2 * time.Second
)

var urlSeed = maphash.MakeSeed()

// reader is a bucket's view of its stored webhooks. It lists every retry, since they go by due time,
// but reads pending webhooks only until it has one that may go: a backlog costs no memory.
type reader struct {
	line             *line
	pending, retries cursor
	// held is the one webhook whose body is in memory, ahead of its slot.
	held   *queue.Message
	heldAt time.Time
	// doubted is set when a survey counted more webhooks than the bucket knows, until it finds one.
	doubted bool
	// unreadable webhooks were passed over, and are left for a release that can read them.
	unreadable int
}

type cursor struct {
	after  uint64
	unread bool
}

func newReader() reader {
	return reader{line: newLine(), pending: cursor{unread: true}, retries: cursor{unread: true}}
}

func (r *reader) caughtUp() bool { return !r.pending.unread && !r.retries.unread }

func (b *bucket) wantsFirst() bool {
	if !b.pending.unread || b.line.first.Len() > 0 {
		return false
	}
	retries := b.line.later.Len()
	return retries < crowdedRetries || (retries < maxRetries && !b.worker.Queues.RetriesCrowded())
}

func (r *reader) dropStale() {
	if r.held != nil && time.Since(r.heldAt) > heldLife {
		r.held = nil
	}
}

// read takes at most one webhook from each lane, so that a long scan holds up no slot.
func (b *bucket) read(ctx context.Context) error {
	if b.wantsFirst() {
		if err := b.advance(ctx, queue.Pending, &b.pending); err != nil {
			return err
		}
	}
	if b.retries.unread {
		return b.advance(ctx, queue.Retrying, &b.retries)
	}
	return nil
}

func (b *bucket) advance(ctx context.Context, lane queue.Lane, c *cursor) error {
	m, err := b.worker.Queues.Next(ctx, lane, b.key, c.after)
	switch {
	case errors.Is(err, store.ErrNotFound):
		c.unread = false
		return nil
	case errors.Is(err, store.ErrUnreadable):
		b.worker.Logger.Error("passing over a stored webhook", zap.String("queue", m.Queue), zap.Uint64("seq", m.Seq), zap.Error(err))
		c.after = m.Seq
		b.unreadable++
		return nil
	case err != nil:
		return err
	}
	c.after, b.doubted = m.Seq, false
	e := entry{seq: m.Seq, url: maphash.String(urlSeed, m.URL), due: instantOf(m.Accepted), expires: never, retry: lane == queue.Retrying}
	if m.TTLMS != 0 {
		e.expires = instantOf(m.Expires())
	}
	if e.retry {
		e.due = instantOf(m.Due) + 1 // Rounded up, so that no retry is early.
	} else if b.firstSight(e) {
		b.held, b.heldAt = m, time.Now()
	}
	b.line.add(e, b.worker.now())
	return nil
}

// firstSight says whether no attempt can have begun on a pending webhook that was just read. If one
// may have, it may also have ended during the read, so the webhook is read again before it is sent.
func (b *bucket) firstSight(e entry) bool {
	if e.seq <= b.newest {
		return false
	}
	b.newest = e.seq
	return !b.shard.leftovers[e.seq] && !b.underWay(e)
}

// load returns an entry's webhook, or [store.ErrNotFound] if it has been deleted.
func (b *bucket) load(ctx context.Context, e entry) (*queue.Message, error) {
	lane := queue.Pending
	if e.retry {
		lane = queue.Retrying
	}
	if b.dropStale(); b.held == nil || b.held.Seq != e.seq || b.held.Lane != lane {
		m, err := b.worker.Queues.Get(ctx, lane, b.key.Queue, e.seq)
		if err != nil {
			return nil, err
		}
		b.held, b.heldAt = m, time.Now()
	}
	return b.held, nil
}
