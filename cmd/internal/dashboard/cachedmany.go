package dashboard

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/problems"
)

// maxCachedKeys is how many answers of one kind are kept. It also bounds the requests that are under way.
const maxCachedKeys = 32

// cachedAnswers keeps a [cachedAnswer] for each of the keys that were read most recently.
type cachedAnswers[Key comparable, T any] struct {
	create func(Key) *cachedAnswer[T]

	mu sync.Mutex
	// entries has the one that was read longest ago first.
	entries []keyedAnswer[Key, T]
}

type keyedAnswer[Key comparable, T any] struct {
	key    Key
	answer *cachedAnswer[T]
}

func newCachedAnswers[Key comparable, T any](
	ctx context.Context, nc *nats.Conn, interval time.Duration, ask func(context.Context, Key) (T, error),
) *cachedAnswers[Key, T] {
	return &cachedAnswers[Key, T]{create: func(key Key) *cachedAnswer[T] {
		return newCachedAnswer(ctx, nc, interval, func(ctx context.Context) (T, error) { return ask(ctx, key) })
	}}
}

// read is [cachedAnswer.read] for one key.
func (c *cachedAnswers[Key, T]) read(ctx context.Context, key Key) *problems.Answer[T] {
	answer := c.answerFor(key)
	if answer == nil {
		return &problems.Answer[T]{Trouble: problems.Failed, Error: "too many searches are under way"}
	}
	return new(answer.read(ctx))
}

// answerFor returns nil if the key is new and every kept answer is waiting for a role.
func (c *cachedAnswers[Key, T]) answerFor(key Key) *cachedAnswer[T] {
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := keyedAnswer[Key, T]{key: key}
	at := slices.IndexFunc(c.entries, func(e keyedAnswer[Key, T]) bool { return e.key == key })
	if at >= 0 {
		entry = c.entries[at]
	} else if len(c.entries) >= maxCachedKeys {
		at = slices.IndexFunc(c.entries, func(e keyedAnswer[Key, T]) bool {
			_, asking := e.answer.peek()
			return !asking
		})
		if at < 0 {
			return nil
		}
	}
	if at >= 0 {
		c.entries = slices.Delete(c.entries, at, at+1)
	}
	if entry.answer == nil {
		entry.answer = c.create(key)
	}
	c.entries = append(c.entries, entry)
	return entry.answer
}
