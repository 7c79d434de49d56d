package dashboard

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/problems"
)

const (
	// askTimeout is how long NATS, or a role, may take to answer one request.
	askTimeout = 5 * time.Second
	// staleAfter is how long past its interval an answer may still pass for the present.
	staleAfter = 2 * askTimeout
	// slowAsk is how long a costly answer may take and still be waited for, while the one before is recent.
	slowAsk = 50 * time.Millisecond
)

var errNoNATS = errors.New("NATS does not answer")

// convert returns an answer of the same age and trouble, whose data is made from that of another.
func convert[From, To any](a problems.Answer[From], from func(*From) To) problems.Answer[To] {
	converted := problems.Answer[To]{At: a.At, Trouble: a.Trouble, Error: a.Error}
	if a.Data != nil {
		converted.Data = new(from(a.Data))
	}
	return converted
}

// cachedAnswer lets every open page share the answer to one request. The request is sent only when
// someone reads, never twice at once, and at most once in every interval.
type cachedAnswer[T any] struct {
	ask      func() (T, error)
	interval time.Duration

	mu      sync.Mutex
	latest  problems.Answer[T]
	missed  bool // the last question went unanswered
	asked   time.Time
	took    time.Duration // by the last question
	pending chan struct{} // closed once the question under way has ended; nil without one
}

// newCachedAnswer sends its requests within ctx and not within a reader's context, because other
// readers wait for the same answer.
func newCachedAnswer[T any](ctx context.Context, nc *nats.Conn, interval time.Duration, ask func(context.Context) (T, error)) *cachedAnswer[T] {
	return &cachedAnswer[T]{interval: interval, ask: func() (T, error) { return askIfConnected(ctx, nc, ask) }}
}

// askIfConnected pings NATS before it asks. That tells a broken connection from a silent role, and
// keeps requests from piling up in the connection's buffer.
func askIfConnected[T any](ctx context.Context, nc *nats.Conn, ask func(context.Context) (T, error)) (answer T, err error) {
	ping, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if !nc.IsConnected() || nc.FlushWithContext(ping) != nil {
		return answer, errNoNATS
	}
	return ask(ctx)
}

// read waits for a new answer if one is due. When ctx ends first, it returns the old one, if that is recent.
func (s *cachedAnswer[T]) read(ctx context.Context) problems.Answer[T] {
	s.mu.Lock()
	interval := s.interval
	if s.missed {
		interval = min(interval, costlyInterval) // A failure is not kept for as long as a costly answer is.
	}
	if s.pending == nil && time.Since(s.asked) >= interval {
		s.asked, s.pending = time.Now(), make(chan struct{})
		go s.refresh()
	}
	pending := s.pending
	if s.interval >= costlyInterval && !s.missed && s.took > slowAsk && time.Since(s.latest.At) < 2*s.interval {
		pending = nil // Otherwise a long list would hold up every third request of an open page.
	}
	s.mu.Unlock()

	if pending != nil {
		select {
		case <-pending:
		case <-ctx.Done():
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.latest.Trouble == "" && s.isStale() {
		return problems.Answer[T]{} // Nobody has read for a while, and the new answer is on its way.
	}
	return s.latest
}

func (s *cachedAnswer[T]) isStale() bool { return time.Since(s.latest.At) > s.interval+staleAfter }

// peek returns the last answer without asking, and says whether a request is under way.
func (s *cachedAnswer[T]) peek() (latest problems.Answer[T], asking bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.latest, s.pending != nil
}

func (s *cachedAnswer[T]) refresh() {
	answer, err := s.ask()
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.latest = problems.Answer[T]{Data: &answer, At: time.Now()}
	} else if s.missed || s.isStale() || errors.Is(err, errNoNATS) {
		// A single miss is not reported, because a healthy role misses one when it changes its leader.
		s.latest.Trouble, s.latest.Error = troubleOf(err), err.Error()
	}
	s.missed, s.took = err != nil, time.Since(s.asked)
	close(s.pending)
	s.pending = nil
}

func troubleOf(err error) problems.Trouble {
	switch {
	case errors.Is(err, errNoNATS):
		return problems.NoNATS
	case errors.Is(err, errNotAllowed):
		return problems.Denied
	case errors.Is(err, nats.ErrNoResponders):
		return problems.NoRole
	default:
		return problems.Failed
	}
}
