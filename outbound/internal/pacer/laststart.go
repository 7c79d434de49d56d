package pacer

import (
	"context"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/outbound/internal/shard"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// This file keeps a bucket's pace when its shard moves to another worker. The new owner does not know
// when the old one last sent, so it normally waits one whole gap. For a slow bucket that is too long:
// an hour, at one webhook an hour. So a slow bucket stores the time in JetStream before each start.

const (
	lastStartPrefix = rpc.InternalPrefix + "webhook.stamp."
	// A new owner assumes that a start was made up to startDelayAllowed after its stored time. So a start that is
	// held up for storedStartLasts is stored again, which leaves room for a catch-up.
	startDelayAllowed, storedStartLasts = 4 * time.Second, 3 * time.Second
	// maxGapToStoreAhead is the longest gap at which a start is stored before its slot. If the shard moves in
	// between, that slot is lost. With a longer gap, that would cost more than the write's lateness does.
	maxGapToStoreAhead = 30 * time.Second
	// A bucket with a backlog and a gap of up to maxGapToShareRecord dates its record sharedRecordLasts ahead, so that one
	// write serves several starts. A new owner takes a time that is still to come as a start just now, and waits one gap.
	maxGapToShareRecord, sharedRecordLasts = 12 * time.Second, 40 * time.Second
)

var lastStartStream = streams.WebhookStamps.With(jetstream.StreamConfig{
	Description: "Weir: when each slow bucket last sent",
	Subjects:    []string{lastStartPrefix + ">"}, MaxMsgsPerSubject: 1, MaxAge: 366 * 24 * time.Hour,
})

type lastStartRecord struct {
	At time.Time `json:"at"`
}

// slow says whether the gap is longer than [shard.SafetyMargin], the 2 s between one owner's last start
// and the next owner's first. Only a slow bucket needs to store its starts to keep its pace through that.
func (p pace) slow() bool { return p.gap > shard.SafetyMargin }

func (b *bucket) lastStartSubject() string {
	if b.key.Tenant == "" {
		return lastStartPrefix + b.key.Queue
	}
	return lastStartPrefix + b.key.Queue + "." + subjects.Escape(b.key.Tenant)
}

// storesAhead says whether a start is stored before its slot has come, so that the write does not make it late.
func (p pace) storesAhead() bool { return p.slow() && p.gap <= maxGapToStoreAhead }

// mustStoreStart says whether a start has to be stored before it can be made at its slot, or now if that is later.
func (b *bucket) mustStoreStart(pace pace, slot time.Time) bool {
	return pace.slow() && latest(slot, time.Now()).Sub(b.storedStart) > storedStartLasts
}

// storeStart makes sure that the bucket's record stands for a start at its slot, or now if that is later.
func (b *bucket) storeStart(ctx context.Context, pace pace, slot time.Time) error {
	now := time.Now()
	at := latest(slot, now)
	if until, mustWrite := recordFor(pace, slot, now, b.storedUntil); mustWrite {
		b.storedUntil = time.Time{} // Even a write that reports a failure may have replaced the record.
		if _, err := b.worker.lastStarts.Publish(ctx, b.lastStartSubject(), store.Encode(lastStartRecord{until.UTC()}, nil)); err != nil {
			return err
		}
		b.storedUntil = until
	}
	b.storedStart = at
	return nil
}

// recordFor returns the time to store for a start, given the one that is stored. A bucket that is waiting for its
// slot has a backlog.
func recordFor(pace pace, slot, now, stored time.Time) (until time.Time, mustWrite bool) {
	switch at := latest(slot, now); {
	case !stored.Before(at.Add(storedStartLasts)):
		return stored, false
	case pace.gap <= maxGapToShareRecord && slot.After(now):
		return at.Add(sharedRecordLasts), true
	default:
		return at, true
	}
}

// findLastStart returns a moment after which no worker has started one of this bucket's webhooks.
func (b *bucket) findLastStart(ctx context.Context, pace pace) (time.Time, error) {
	handedOver := b.shard.lease.PreviousOwnerStopped
	switch {
	case !b.lastStart.IsZero():
		return b.lastStart, nil
	case !pace.slow():
		return handedOver, nil
	case b.inheritedStart != nil:
		return *b.inheritedStart, nil
	}
	record, _, err := store.ReadLast[lastStartRecord](ctx, b.worker.lastStarts, b.lastStartSubject())
	if err != nil {
		return time.Time{}, err
	}
	b.inheritedStart = new(record.latestStart(handedOver, time.Now()))
	return *b.inheritedStart, nil
}

// latestStart returns the latest moment at which the start that the record announces can have been made.
func (r lastStartRecord) latestStart(handedOver, now time.Time) time.Time {
	if r.At.Before(handedOver) {
		return earliest(r.At.Add(startDelayAllowed), handedOver)
	}
	return earliest(r.At, now) // It was stored ahead of its slot, or by a worker whose clock is ahead.
}

func earliest(times ...time.Time) time.Time { return slices.MinFunc(times, time.Time.Compare) }
func latest(times ...time.Time) time.Time   { return slices.MaxFunc(times, time.Time.Compare) }
