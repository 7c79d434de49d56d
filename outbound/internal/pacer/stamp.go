package pacer

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/lease"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// A shard's new owner waits one gap, since it cannot know when the old one last sent. That would be
// too long for a slow bucket (an hour, at one an hour), so a slow bucket stores a stamp before each start.

const stampPrefix = rpc.InternalPrefix + "webhook.stamp."

var stampStream = jetstream.StreamConfig{
	Name: "WEIR_WEBHOOK_STAMPS", Description: "Weir: when each slow bucket last sent",
	Subjects: []string{stampPrefix + ">"}, MaxMsgsPerSubject: 1, MaxAge: 366 * 24 * time.Hour, MaxBytes: 64 << 20,
}

type stamp struct {
	At time.Time `json:"at"`
}

func (p pace) slow() bool { return p.gap > lease.Margin }

func (b *bucket) stampSubject() string {
	if b.key.Tenant == "" {
		return stampPrefix + b.key.Queue
	}
	return stampPrefix + b.key.Queue + "." + subjects.Escape(b.key.Tenant)
}

func (b *bucket) stamp(ctx context.Context, pace pace) error {
	if !pace.slow() {
		return nil
	}
	_, err := b.worker.stamps.Publish(ctx, b.stampSubject(), store.Encode(stamp{time.Now().UTC()}, nil))
	return err
}

// lastStart is a moment after which no worker has started a send from this bucket.
func (b *bucket) lastStart(ctx context.Context, pace pace) (time.Time, error) {
	switch {
	case !b.last.IsZero():
		return b.last, nil
	case !pace.slow():
		return b.shard.tenure.QuietSince, nil
	case b.inherited != nil:
		return *b.inherited, nil
	}
	var stamped stamp
	msg, err := b.worker.stamps.Last(ctx, b.stampSubject())
	if err == nil {
		stamped, _, err = store.Decode[stamp](msg.Data)
	}
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return time.Time{}, err
	}
	last := earlier(stamped.At, time.Now())
	if last.Before(b.shard.tenure.QuietSince) { // An earlier owner's start came up to a wait and a call after its stamp.
		last = earlier(last.Add(2*store.CallTimeout), b.shard.tenure.QuietSince)
	}
	b.inherited = &last
	return last, nil
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
