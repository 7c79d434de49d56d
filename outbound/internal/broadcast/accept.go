package broadcast

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const limiterTimeout = 5 * time.Second

func (s *Service) answer(ctx context.Context, msg *nats.Msg) {
	ctx, span := trace.Serve(ctx, msg)
	decision, err := s.accept(ctx, msg.Data)
	trace.End(span, err)
	result := "admitted"
	switch {
	case err != nil:
		result = string(rpc.ErrorCode(err))
	case !decision.Allowed:
		result = "refused"
	case decision.Duplicate:
		result = "duplicate"
	}
	s.answered.WithLabelValues(result).Inc()
	rpc.Reply(msg, decision, err)
}

// accept charges the publisher and stores the job, unless the same broadcast was accepted before. It asks
// JetStream about that and not the limiter, which remembers no id for a degraded or bypassed decision.
func (s *Service) accept(ctx context.Context, data []byte) (decision subjects.Decision, err error) {
	b, err := parse(data, func(publisher *check.Request) (string, error) { return s.tenantOfKey(ctx, publisher) })
	if err != nil {
		return decision, err
	}
	earlier, err := s.findEarlier(ctx, b.Tenant, b.key)
	if err != nil {
		return decision, rpc.Errorf(subjects.Unavailable, "nothing was charged or sent, since JetStream did not answer: %v", err)
	}
	if earlier != nil {
		return earlier.asDuplicate(), nil
	}
	if s.jobs.MustGiveWay(store.Holder{Tenant: b.Tenant}, "New broadcasts of the tenant that has the most waiting are refused.") {
		return decision, rpc.Errorf(subjects.Unavailable, "nothing was charged or sent, since this tenant has too many broadcasts waiting; send it again later")
	}
	decision, err = askLimiter[subjects.Decision](ctx, s.Store.NATS, rpc.ChargeSubject, b.charge)
	if err != nil || !decision.Allowed {
		return decision, err
	}
	// If the limiter says "duplicate", an earlier request was charged. That request may not have been stored.
	decision.Recipients, decision.Duplicate = len(b.Recipients), false
	b.admission = admission{s.Now().UTC(), decision}

	// If two copies of a request both got this far, the message id lets JetStream store only one.
	subject, stored := jobPrefix+b.key, store.Encode(b.job, b.payload)
	ack, err := s.jobs.Publish(ctx, subject, stored, jetstream.WithMsgID(b.key))
	switch {
	case err == nil && ack.Duplicate:
		return b.asDuplicate(), nil
	case err == nil:
		s.jobTenants.remember(subject, storedJob{b.Tenant, ack.Sequence})
		s.jobs.Stored(subject, len(stored))
		return decision, nil
	case store.IsRejected(err):
		return s.refundCharge(ctx, b, err)
	default:
		return decision, unknownOutcome(err)
	}
}

// tenantOfKey asks a limiter whose the publisher's key is. It returns "" for a key that Weir did not issue.
func (s *Service) tenantOfKey(ctx context.Context, publisher *check.Request) (string, error) {
	peek := subjects.Check{Resource: publisher.Resource, APIKey: publisher.APIKey, Detail: true}
	decision, err := askLimiter[subjects.Decision](ctx, s.Store.NATS, subjects.PeekSubject, peek)
	if err != nil || decision.Key == nil {
		return "", err
	}
	return decision.Key.Tenant, nil
}

func (a admission) asDuplicate() subjects.Decision {
	a.Decision.Duplicate = true
	return a.Decision
}

func unknownOutcome(cause error) error {
	return rpc.Errorf(subjects.Unavailable, "the broadcast may or may not be stored; send it again, which charges nothing more: %v", cause)
}

// refundCharge gives back the charge for a job that JetStream refused, unless another copy of the request has
// stored it.
func (s *Service) refundCharge(ctx context.Context, b *validBroadcast, cause error) (decision subjects.Decision, err error) {
	earlier, err := s.findEarlier(ctx, b.Tenant, b.key)
	if err != nil {
		return decision, unknownOutcome(cause)
	}
	if earlier != nil {
		return earlier.asDuplicate(), nil
	}
	refund := "the charge was given back"
	// The limiter answers unknown_id if it never kept the charge, and then there is nothing to give back.
	_, err = askLimiter[subjects.Settled](ctx, s.Store.NATS, rpc.VoidSubject, b.charge)
	if err != nil && rpc.ErrorCode(err) != subjects.UnknownID {
		s.Logger.Warn("cannot give back a broadcast's charge", zap.String("tenant", b.Tenant), zap.Error(err))
		refund = "the charge stands for a resend"
	}
	if errors.Is(cause, nats.ErrMaxPayload) {
		return decision, rpc.Errorf(subjects.TooLarge, "recipients: with the payload they are past the max_payload of NATS; %s", refund)
	}
	return decision, rpc.Errorf(subjects.Unavailable, "JetStream refused the broadcast, so nothing was sent and %s: %v", refund, cause)
}

func askLimiter[Reply any](ctx context.Context, nc *nats.Conn, subject string, request any) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, limiterTimeout)
	defer cancel()
	reply, err := rpc.Call[Reply](ctx, nc, subject, request)
	if errors.Is(err, nats.ErrNoResponders) {
		err = errors.New("no limiter answers, so nothing was charged or sent; is that role running?")
	}
	return reply, err
}

// findEarlier returns the admission of the same broadcast, if that is still to be fanned out or was accepted
// within the hour. Otherwise it returns nil.
func (s *Service) findEarlier(ctx context.Context, tenant, key string) (*admission, error) {
	earlier, seq, err := store.ReadLast[admission](ctx, s.jobs.Stream, jobPrefix+key)
	if err == nil && seq != 0 {
		return &earlier, nil
	}
	if err != nil {
		return nil, err
	}
	receipt, found, err := s.readReceipt(ctx, tenant, key)
	if err != nil || !found || s.Now().Sub(receipt.Accepted) >= duplicateWindow {
		return nil, err
	}
	return &receipt.admission, nil
}
