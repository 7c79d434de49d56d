package dashboard

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
)

// askTimeout is how long NATS and a role together may take to answer.
const askTimeout = 5 * time.Second

// trouble is why a question went unanswered.
type trouble string

const (
	noNATS trouble = "no_nats"
	noRole trouble = "no_role"
	failed trouble = "failed"
)

var errNoNATS = errors.New("NATS does not answer")

// reading is a role's last answer, and what has gone wrong since.
type reading[T any] struct {
	// Data is nil until the first answer.
	Data    *T        `json:"data,omitempty"`
	At      time.Time `json:"at,omitzero"`
	Trouble trouble   `json:"trouble,omitempty"`
	Error   string    `json:"error,omitempty"`
}

// source shares one question among all its readers. It asks only when read, one question at a time,
// and at most once in every interval.
type source[T any] struct {
	ask      func() (T, error)
	interval time.Duration

	mu      sync.Mutex
	latest  reading[T]
	missed  bool // the last question went unanswered
	asked   time.Time
	pending chan struct{} // closed once the question under way has ended; nil without one
}

// newSource asks within ctx rather than within a reader's, since others wait for the same answer.
func newSource[T any](ctx context.Context, nc *nats.Conn, interval time.Duration, ask func(context.Context) (T, error)) *source[T] {
	return &source[T]{interval: interval, ask: func() (T, error) { return overNATS(ctx, nc, ask) }}
}

// overNATS makes a round trip first, which tells a broken link from a silent role and keeps questions
// from piling up in the connection's buffer.
func overNATS[T any](ctx context.Context, nc *nats.Conn, ask func(context.Context) (T, error)) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if !nc.IsConnected() || nc.FlushWithContext(ctx) != nil {
		return answer, errNoNATS
	}
	return ask(ctx)
}

// read waits for a new answer if one is due. When ctx ends first, it returns the old one.
func (s *source[T]) read(ctx context.Context) reading[T] {
	s.mu.Lock()
	if s.pending == nil && time.Since(s.asked) >= s.interval {
		s.asked, s.pending = time.Now(), make(chan struct{})
		go s.refresh()
	}
	pending := s.pending
	s.mu.Unlock()

	if pending != nil {
		select {
		case <-pending:
		case <-ctx.Done():
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.latest
}

func (s *source[T]) refresh() {
	answer, err := s.ask()
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.latest = reading[T]{Data: &answer, At: time.Now()}
	} else if s.missed || s.latest.Data == nil || errors.Is(err, errNoNATS) {
		// One miss is not yet trouble: a role misses a question when it changes its leader.
		s.latest.Trouble, s.latest.Error = troubleOf(err), err.Error()
	}
	s.missed = err != nil
	close(s.pending)
	s.pending = nil
}

func troubleOf(err error) trouble {
	switch {
	case errors.Is(err, errNoNATS):
		return noNATS
	case errors.Is(err, nats.ErrNoResponders):
		return noRole
	default:
		return failed
	}
}
