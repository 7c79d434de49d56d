package broadcast

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/inflow"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const limiterTimeout = 5 * time.Second

func (s *Service) answer(ctx context.Context, msg *nats.Msg) {
	decision, err := s.accept(ctx, msg.Data)
	result := "admitted"
	switch {
	case err != nil:
		result = string(inflow.Code(err))
	case !decision.Allowed:
		result = "refused"
	case decision.Duplicate:
		result = "duplicate"
	}
	s.answered.WithLabelValues(result).Inc()
	rpc.Reply(msg, decision, err)
}

// accept asks JetStream, not the limiter, whether the broadcast is a repeat: a degraded or bypassed
// decision remembers no id.
func (s *Service) accept(ctx context.Context, data []byte) (decision subjects.Decision, err error) {
	o, err := parse(data)
	if err != nil {
		return decision, err
	}
	earlier, err := s.find(ctx, o.key)
	if err != nil {
		return decision, rpc.Errorf(subjects.Unavailable, "nothing was charged or sent, since JetStream did not answer: %v", err)
	}
	if earlier != nil {
		return earlier.repeated(), nil
	}
	decision, err = askLimiter[subjects.Decision](ctx, s.Store.NATS, rpc.ChargeSubject, o.charge)
	if err != nil || !decision.Allowed {
		return decision, err
	}
	// The limiter's duplicate means only that an earlier sending was charged, not that it was stored.
	decision.Recipients, decision.Duplicate = len(o.Recipients), false
	o.admission = admission{s.Now().UTC(), decision}

	// The id settles a race between two sendings that both found nothing.
	ack, err := s.jobs.Publish(ctx, jobPrefix+o.key, store.Encode(o.job, o.payload), jetstream.WithMsgID(o.key))
	switch {
	case err == nil && ack.Duplicate:
		return o.repeated(), nil
	case err == nil:
		return decision, nil
	case store.Rejected(err):
		return s.withdraw(ctx, o, err)
	default:
		return decision, unknownOutcome(err)
	}
}

func (a admission) repeated() subjects.Decision {
	a.Decision.Duplicate = true
	return a.Decision
}

func unknownOutcome(cause error) error {
	return rpc.Errorf(subjects.Unavailable, "the broadcast may or may not be stored; send it again, which charges nothing more: %v", cause)
}

// withdraw gives back the charge for a job that JetStream refused, unless another sending stored it.
func (s *Service) withdraw(ctx context.Context, o *order, cause error) (decision subjects.Decision, err error) {
	if earlier, err := s.find(ctx, o.key); earlier != nil {
		return earlier.repeated(), nil
	} else if err != nil {
		return decision, unknownOutcome(cause)
	}
	refund := "the charge was given back"
	// A charge that the limiter does not know is one that it never kept.
	if _, err := askLimiter[subjects.Settled](ctx, s.Store.NATS, rpc.VoidSubject, o.charge); err != nil && inflow.Code(err) != subjects.UnknownID {
		s.Logger.Warn("cannot give back a broadcast's charge", zap.String("tenant", o.Tenant), zap.Error(err))
		refund = "the charge stands for a resend"
	}
	if errors.Is(cause, nats.ErrMaxPayload) {
		return decision, rpc.Errorf(subjects.TooLarge, "recipients: with the payload they are past the max_payload of NATS; %s", refund)
	}
	return decision, rpc.Errorf(subjects.Unavailable, "JetStream refused the broadcast, so nothing was sent and %s: %v", refund, cause)
}

func askLimiter[Reply any](ctx context.Context, nc *nats.Conn, subject string, check map[string]json.RawMessage) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, limiterTimeout)
	defer cancel()
	reply, err := rpc.Call[Reply](ctx, nc, subject, check)
	if errors.Is(err, nats.ErrNoResponders) {
		err = errors.New("no limiter answers, so nothing was charged or sent; is that role running?")
	}
	return reply, err
}

// find returns the admission of the same broadcast, if it is still to be fanned out or was accepted
// within the hour.
func (s *Service) find(ctx context.Context, key string) (*admission, error) {
	msg, err := s.jobs.Last(ctx, jobPrefix+key)
	finished := errors.Is(err, store.ErrNotFound)
	if finished {
		msg, err = s.receipts.Last(ctx, receiptPrefix+key)
	}
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	earlier, _, err := store.Decode[admission](msg.Data)
	if err != nil || (finished && s.Now().Sub(earlier.Accepted) >= duplicateWindow) {
		return nil, err
	}
	return &earlier, nil
}
