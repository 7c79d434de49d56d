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

	"github.com/weir/weir/outbound/internal/field"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// A step of a fan-out has at most this many notifications and bytes in flight, and ends in a receipt.
	stepNotifications = 500
	stepBytes         = 4 << 20
	// pullTime is how long one request for a job waits. After it, the consumer is looked for again.
	pullTime     = 2 * time.Second
	failurePause = time.Second
)

var fanOutConsumer = jetstream.ConsumerConfig{
	Durable: "fanout", AckPolicy: jetstream.AckExplicitPolicy,
	// AckWait is how long after a worker's last step another takes over.
	AckWait: 10 * time.Second,
	// Jobs that wait out a leaky bucket's delay count as pending, and must not stop the others.
	MaxAckPending: -1,
}

// keepFanningOut takes one job at a time, so one worker's broadcasts reach a recipient in order.
func (s *Service) keepFanningOut(ctx context.Context) {
	for ctx.Err() == nil {
		if err := s.drain(ctx); err != nil && ctx.Err() == nil {
			s.Logger.Warn("broadcasts are waiting for JetStream", zap.Error(err))
			select {
			case <-ctx.Done():
			case <-time.After(failurePause):
			}
		}
	}
}

// drain returns when no job has come for a while.
func (s *Service) drain(ctx context.Context) error {
	consumer, err := s.jobs.Consumer(ctx, fanOutConsumer)
	for err == nil {
		pull, cancel := context.WithTimeout(ctx, pullTime)
		msg, idle := consumer.Next(jetstream.FetchContext(pull))
		if cancel(); errors.Is(idle, nats.ErrTimeout) || errors.Is(idle, context.DeadlineExceeded) {
			return nil
		} else if idle != nil {
			return idle
		}
		if err = s.fanOut(ctx, msg); ctx.Err() != nil {
			_ = msg.Nak() // If this is lost, the job's AckWait runs out.
		} else if err != nil {
			_ = msg.NakWithDelay(failurePause)
		}
	}
	return err
}

// fanOut resumes after the last receipt. The step that a crash cut short is sent again, and the stream
// drops by their ids the notifications that it has.
func (s *Service) fanOut(ctx context.Context, msg jetstream.Msg) error {
	place, err := msg.Metadata()
	if err != nil {
		return err
	}
	j, payload, err := store.Decode[job](msg.Data())
	if err != nil {
		s.Logger.Error("passing over a stored broadcast", zap.Uint64("seq", place.Sequence.Stream), zap.Error(err))
		return msg.NakWithDelay(time.Minute) // A newer release may be able to read it.
	}
	j.payload = payload
	if wait := time.Until(place.Timestamp.Add(time.Duration(j.Decision.DelayMS) * time.Millisecond)); j.Decision.DelayMS > 0 && wait > 0 {
		return msg.NakWithDelay(wait)
	}
	subject := receiptPrefix + strings.TrimPrefix(msg.Subject(), jobPrefix)
	progress, err := s.resume(ctx, subject, receipt{admission: j.admission, Job: place.Sequence.Stream})
	if err != nil {
		return err
	}
	for step := range slices.Chunk(j.Recipients[progress.Notified:], min(stepNotifications, stepBytes/len(payload))) {
		if err := s.notify(ctx, &j, step, progress); err != nil {
			return err
		}
		progress.Notified += len(step)
		if _, err := s.receipts.Publish(ctx, subject, store.Encode(progress, nil)); err != nil {
			return err
		}
		_ = msg.InProgress() // If this is lost, a second worker joins in, harmlessly.
	}
	return msg.Ack()
}

// resume returns the job's latest receipt, or else the fresh one.
func (s *Service) resume(ctx context.Context, subject string, fresh receipt) (receipt, error) {
	msg, err := s.receipts.Last(ctx, subject)
	if errors.Is(err, store.ErrNotFound) {
		return fresh, nil
	} else if err != nil {
		return fresh, err
	}
	if last, _, err := store.Decode[receipt](msg.Data); err == nil && last.Job == fresh.Job {
		return last, nil
	}
	return fresh, nil
}

// envelope is a [subjects.Notification] without its payload.
type envelope struct {
	Broadcast string `json:"broadcast"`
	Tenant    string `json:"tenant"`
	Recipient string `json:"recipient"`
}

func (s *Service) notify(ctx context.Context, j *job, recipients []string, progress receipt) error {
	writes := make([]store.Write, len(recipients))
	for i, recipient := range recipients {
		data, _ := json.Marshal(envelope{j.ID, j.Tenant, recipient}) // Strings always encode.
		id := fmt.Sprint(progress.Job, "-", progress.Notified+i)
		writes[i] = s.notifications.Begin(subjects.Notify(j.Tenant, recipient), field.WithPayload(data, j.payload), jetstream.WithMsgID(id))
	}
	for _, write := range writes {
		ack, err := write(ctx)
		if err != nil {
			return err
		}
		if !ack.Duplicate {
			s.notified.Inc()
		}
	}
	return nil
}
