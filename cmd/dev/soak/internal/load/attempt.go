package load

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

const (
	requestTimeout = 2 * time.Second
	maxAttempts    = 10
)

var resending = retry.Policy{First: 200 * time.Millisecond, Longest: 4 * time.Second}

// reply has the fields that matter of a decision, of a settlement's reply and of a webhook's.
type reply struct {
	Allowed   bool            `json:"allowed"`
	Settled   bool            `json:"settled"`
	WebhookID string          `json:"id"`
	Reason    subjects.Reason `json:"reason"`
	Duplicate bool            `json:"duplicate"`
	Degraded  bool            `json:"degraded"`
}

// call sends a request through any one of the NATS nodes.
func call[Reply, Request any](ctx context.Context, l *Load, subject string, request Request) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return rpc.Call[Reply](ctx, l.conns[rand.IntN(len(l.conns))], subject, request)
}

func (l *Load) attempt(ctx context.Context, subject string, request any) history.Attempt {
	sent := l.clock.Now()
	answer, err := call[reply](ctx, l, subject, request)
	attempt := history.Attempt{
		Span: history.Span{From: sent, To: l.clock.Now()}, Duplicate: answer.Duplicate, Degraded: answer.Degraded, Detail: string(answer.Reason),
	}
	failure, answered := errors.AsType[*subjects.Error](err)
	switch {
	case errors.Is(err, nats.ErrNoResponders), errors.Is(err, nats.ErrReconnectBufExceeded):
		attempt.Outcome, attempt.Detail = history.NotSent, err.Error()
	case answered && failure.Code != subjects.Unavailable:
		attempt.Outcome, attempt.Detail = history.Refused, string(failure.Code)
	case err != nil:
		attempt.Outcome, attempt.Detail = history.Unknown, err.Error()
	case answer.Allowed, answer.Settled, answer.WebhookID != "":
		attempt.Outcome = history.Accepted
	case answer.Reason == subjects.Limited, answer.Reason == subjects.OverCapacity:
		attempt.Outcome = history.Limited
	default:
		attempt.Outcome = history.Refused
	}
	return attempt
}

// attemptUntilAnswered sends a request that is safe to repeat until Weir gives an answer that is not
// degraded, or the attempts run out. With repeat, it sends an accepted request one more time.
func (l *Load) attemptUntilAnswered(ctx context.Context, subject string, request any, repeat bool) (attempts []history.Attempt) {
	nextPause := resending.Pauses()
	for {
		attempt := l.attempt(ctx, subject, request)
		attempts = append(attempts, attempt)
		answered := attempt.Outcome != history.Unknown && attempt.Outcome != history.NotSent
		switch {
		case attempt.Outcome == history.Accepted && repeat:
			repeat = false
		case answered && !attempt.Degraded, attempt.Duplicate, len(attempts) >= maxAttempts:
			return attempts
		}
		if retry.Sleep(ctx, nextPause()) != nil {
			return attempts
		}
	}
}
