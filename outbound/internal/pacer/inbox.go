package pacer

import (
	"sync"

	"github.com/weir/weir/internal/policy"
)

// inbox is how other goroutines reach a bucket. Posting never blocks, and news folds.
type inbox struct {
	signal chan struct{}
	mu     sync.Mutex
	news   news
	posted bool
}

type news struct {
	pending, retries bool
	purged           bool
	// surveyed is how many webhooks a survey counted in the bucket, or 0.
	surveyed int64
	finished []health
}

func (i *inbox) post(add func(*news)) {
	i.mu.Lock()
	add(&i.news)
	i.posted = true
	i.mu.Unlock()
	select {
	case i.signal <- struct{}{}:
	default:
	}
}

func (i *inbox) take() news {
	i.mu.Lock()
	defer i.mu.Unlock()
	taken := i.news
	i.news, i.posted = news{}, false
	return taken
}

func (i *inbox) empty() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	return !i.posted
}

func (b *bucket) absorb(p *policy.Policy) {
	n := b.inbox.take()
	for _, h := range n.finished {
		b.flying--
		b.doubted = false
		b.line.learn(h, p.Outbound.Retry, h.ended)
	}
	// More is stored than the bucket knows of. Once, a notice was lost. Twice running, a cursor has
	// passed something, perhaps on the word of a deposed leader.
	surplus := b.caughtUp() && n.surveyed > int64(b.line.size()+b.flying+b.unreadable)
	if n.purged || (surplus && b.doubted) {
		b.reader = newReader()
		return
	}
	if n.surveyed > 0 {
		b.doubted = surplus
	}
	b.pending.unread = b.pending.unread || n.pending || surplus
	b.retries.unread = b.retries.unread || n.retries || surplus
}
