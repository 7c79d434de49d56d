package broadcast

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// A job is fanned out in batches of at most this many notifications and bytes. A receipt is written after
	// each.
	maxBatchNotifications = 500
	maxBatchBytes         = 4 << 20
	// envelopeBytes is about what a notification adds to its payload.
	envelopeBytes = 128
	// pullTime is how long one request for a job waits. Then the consumer is looked up again, in case NATS has
	// lost it.
	pullTime     = 2 * time.Second
	failurePause = time.Second
)

var fanOutConsumer = jetstream.ConsumerConfig{
	Durable: "fanout", AckPolicy: jetstream.AckExplicitPolicy,
	// AckWait is how long after a worker's last batch another worker takes its job over.
	AckWait: 10 * time.Second,
	// Jobs that wait out a leaky bucket's delay count as unacknowledged. With a limit, they could stop all other
	// jobs.
	MaxAckPending: -1,
}

// keepFanningOut takes one job at a time, so one worker's broadcasts reach a recipient in order.
func (s *Service) keepFanningOut(ctx context.Context) {
	for ctx.Err() == nil {
		if err := s.fanOutUntilIdle(ctx); err != nil && ctx.Err() == nil {
			s.Logger.Warn("broadcasts are waiting for JetStream", zap.Error(err))
			_ = retry.Sleep(ctx, failurePause)
		}
	}
}

// fanOutUntilIdle fans out one job after another, until none has come for a while.
func (s *Service) fanOutUntilIdle(ctx context.Context) error {
	consumer, err := s.jobs.Consumer(ctx, fanOutConsumer)
	for err == nil {
		pull, cancel := context.WithTimeout(ctx, pullTime)
		msg, pullErr := consumer.Next(jetstream.FetchContext(pull))
		cancel()
		if errors.Is(pullErr, nats.ErrTimeout) || errors.Is(pullErr, context.DeadlineExceeded) {
			return nil
		} else if pullErr != nil {
			return pullErr
		}
		err = s.fanOut(ctx, msg)
		if ctx.Err() != nil {
			_ = msg.Nak() // This hands the job to another worker at once. If it is lost, that takes AckWait.
		} else if err != nil {
			_ = msg.NakWithDelay(failurePause)
		}
	}
	return err
}

// fanOut notifies the recipients of one job, starting after those that its receipt counts. A batch that a crash
// cut short is sent again, and the stream drops the notifications whose ids it already has.
func (s *Service) fanOut(ctx context.Context, msg jetstream.Msg) error {
	metadata, err := msg.Metadata()
	if err != nil {
		return err
	}
	j, payload, err := store.Decode[job](msg.Data())
	if err != nil {
		s.Logger.Error("passing over a stored broadcast", zap.Uint64("seq", metadata.Sequence.Stream), zap.Error(err))
		return msg.NakWithDelay(time.Minute) // A newer release may be able to read it.
	}
	j.payload = payload
	delay := time.Duration(j.Decision.DelayMS) * time.Millisecond
	if wait := time.Until(metadata.Timestamp.Add(delay)); delay > 0 && wait > 0 {
		return msg.NakWithDelay(wait)
	}
	key := strings.TrimPrefix(msg.Subject(), jobPrefix)
	progress, _, err := s.readReceipt(ctx, j.Tenant, key)
	if err != nil && !errors.Is(err, store.ErrUnreadable) {
		return err
	}
	number := jobNumber(msg, metadata)
	if err != nil || progress.Job != number { // A receipt may be left from an earlier, identical broadcast.
		progress = broadcastReceipt{admission: j.admission, Job: number}
	}
	for batch := range slices.Chunk(j.Recipients[progress.Notified:], min(maxBatchNotifications, maxBatchBytes/len(payload))) {
		if err := s.notify(ctx, &j, batch, progress); err != nil {
			return err
		}
		progress.Notified += len(batch)
		if _, err := s.receipts.Publish(ctx, receiptSubject(j.Tenant, key), store.Encode(progress, nil)); err != nil {
			return err
		}
		_ = msg.InProgress() // If this is lost, a second worker takes the job too, and its copies are dropped.
	}
	return msg.Ack()
}

// jobNumber tells a job from every other, even from those of a stream that NATS has lost.
func jobNumber(msg jetstream.Msg, metadata *jetstream.MsgMetadata) uint64 {
	if former := store.FormerNumber(msg.Headers()); former != 0 {
		return former
	}
	if stored := uint64(metadata.Timestamp.UnixMicro()); metadata.Sequence.Stream < stored/2 {
		return stored + metadata.Sequence.Stream
	}
	return metadata.Sequence.Stream // The stream could not be renumbered, and its numbers are times already.
}

// envelope is a [subjects.Notification] without its payload.
type envelope struct {
	Broadcast string `json:"broadcast"`
	Tenant    string `json:"tenant"`
	Recipient string `json:"recipient"`
}

// notify stores one batch of notifications, and waits until JetStream has them all.
func (s *Service) notify(ctx context.Context, j *job, recipients []string, progress broadcastReceipt) error {
	const effect = "The oldest notifications of the tenant that has the most are deleted, read or not."
	size := len(j.payload) + envelopeBytes
	if err := s.notifications.MakeRoom(ctx, len(recipients)*size, effect); err != nil && ctx.Err() == nil {
		// Notifying matters more than fairness, and the stream makes its own room by dropping the oldest.
		s.Logger.Warn("cannot make room for notifications fairly", zap.Error(err))
	}
	writes := make([]store.PendingWrite, len(recipients))
	for i, recipient := range recipients {
		data, _ := json.Marshal(envelope{j.ID, j.Tenant, recipient}) // Strings always encode.
		id := fmt.Sprint(progress.Job, "-", progress.Notified+i)
		writes[i] = s.notifications.PublishAsync(subjects.Notify(j.Tenant, recipient), rpc.WithPayload(data, j.payload), jetstream.WithMsgID(id))
	}
	for i, write := range writes {
		ack, err := write(ctx)
		if err != nil {
			return err
		}
		if !ack.Duplicate {
			s.notified.Inc()
			s.notifications.Stored(subjects.Notify(j.Tenant, recipients[i]), size)
		}
	}
	return nil
}
