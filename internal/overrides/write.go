package overrides

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

// bounds says how many changes the bucket may hold. Operators' changes share total. Each kind may
// also always grow to reserved, so that a billing system that sets many tiers cannot stop on-call
// from blocking someone. Automatic blocks have reserved places of their own, and no part of total.
type bounds struct{ total, reserved int }

var defaultBounds = bounds{total: 100_000, reserved: 10_000}

// checkRoom returns a too_large error if the change is a new one and there is no room for it.
func (l *Live) checkRoom(change Change) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	switch {
	case l.byKey[change.key()] != nil:
		return nil
	case change.Automatic:
		if l.automatic >= l.bounds.reserved {
			return rpc.Errorf(subjects.TooLarge, "%d automatic blocks are in force, which is the most allowed", l.automatic)
		}
	case len(l.byKey)-l.automatic >= l.bounds.total && l.operatorsByKind[change.Kind] >= l.bounds.reserved:
		return rpc.Errorf(subjects.TooLarge, "%d live changes are in force, which is the most allowed", l.bounds.total)
	}
	return nil
}

// Put stores an operator's change in place of any with the same target. It returns once the change
// is in force on this replica.
func (l *Live) Put(ctx context.Context, change Change) error {
	if err := l.checkRoom(change); err != nil {
		return err
	}
	value, err := json.Marshal(change)
	if err != nil {
		return err
	}
	revision, err := l.current.Load().bucket.Put(ctx, change.key(), value)
	if err != nil {
		return fmt.Errorf("store the change: %w", err)
	}
	return l.awaitRevision(ctx, revision)
}

// writeRetries paces the attempts of an automatic block that keeps losing to other writes.
var writeRetries = retry.Policy{First: time.Millisecond, Longest: 20 * time.Millisecond, GiveUpAfter: time.Second}

// PutAutomatic stores an automatic block, unless a block with the same target lasts at least as long.
// It returns the block that is now in force, and whether that is the new one.
func (l *Live) PutAutomatic(ctx context.Context, block Change) (inForce Change, stored bool, err error) {
	value, err := json.Marshal(block)
	if err != nil {
		return block, false, err
	}
	var ack *jetstream.PubAck
	err = writeRetries.Do(ctx, func() error {
		if err := l.catchUp(ctx); err != nil {
			return retry.Permanent(err)
		}
		seen := l.current.Load().seen.Load()
		old := l.find(block.target(), l.cfg.Now())
		if old != nil && (old.Until.IsZero() || !old.Until.Before(block.Until)) {
			inForce = old.Change
			return nil
		}
		if err := l.checkRoom(block); err != nil {
			return retry.Permanent(err)
		}
		// NATS refuses the write if anything was stored since this replica looked, so an operator's
		// block cannot be lost in between. The revision is the whole bucket's, because that of a
		// deleted key can be read only with a permission that a limiter need not have.
		var err error
		ack, err = l.js.Publish(ctx, streams.KeySubject(l.js, BucketName, block.key()), value, jetstream.WithExpectLastSequence(seen))
		if err != nil {
			return fmt.Errorf("store the block: %w", err)
		}
		return nil
	}, nil)
	if err != nil || ack == nil {
		return inForce, false, err
	}
	return block, true, l.awaitRevision(ctx, ack.Sequence)
}

// Delete removes the change that has the same target as like, and returns that change once it is out
// of force on this replica.
func (l *Live) Delete(ctx context.Context, like Change) (Change, error) {
	if err := l.catchUp(ctx); err != nil {
		return like, err
	}
	old := l.find(like.target(), l.cfg.Now())
	if old == nil {
		return like, rpc.Errorf(subjects.UnknownID, "no such %s is in force", like.Kind)
	}
	if err := l.current.Load().bucket.Delete(ctx, like.key()); err != nil {
		return like, fmt.Errorf("remove the change: %w", err)
	}
	return old.Change, await(ctx, func() bool {
		current := l.find(like.target(), l.cfg.Now())
		return current == nil || current.revision != old.revision
	})
}

// catchUp waits until this replica has every change that other replicas have stored so far.
func (l *Live) catchUp(ctx context.Context) error {
	info, err := l.streamInfo(ctx)
	if err != nil {
		return fmt.Errorf("read the changes: %w", err)
	}
	return l.awaitRevision(ctx, info.State.LastSeq)
}

func (l *Live) awaitRevision(ctx context.Context, revision uint64) error {
	return await(ctx, func() bool { return l.current.Load().seen.Load() >= revision })
}

func await(ctx context.Context, done func() bool) error {
	for !done() {
		if err := retry.Sleep(ctx, time.Millisecond); err != nil {
			return fmt.Errorf("this replica has not caught up with the bucket: %w", err)
		}
	}
	return nil
}
