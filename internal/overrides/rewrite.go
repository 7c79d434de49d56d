package overrides

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
)

// entry is a value in the bucket. The first release holds an entry whose kind it does not know, and
// does nothing with it but delete it when it has expired.
type entry struct {
	Change
	cycleHistory
	// Grants is in the order of time.
	Grants []policy.Grant `json:"grants,omitempty"`
}

// rewriteRetries paces the attempts of a write that keeps losing to other replicas' writes.
var rewriteRetries = retry.Policy{First: time.Millisecond, Longest: 20 * time.Millisecond, GiveUpAfter: 3 * time.Second}

// rewrite edits the entry that has the same target as about, without losing an edit that another
// replica makes at the same time. It returns once the result is in force on this replica.
//
// edit gets a shallow copy of the entry, or about if there is none, with Since set to the present. It
// says whether to store the result, and is called again if that write loses.
func (l *Live) rewrite(ctx context.Context, about Change, edit func(*entry) (bool, error)) error {
	var ack *jetstream.PubAck
	attempts := 0
	err := rewriteRetries.Do(ctx, func() error {
		attempts++
		if attempts > 1 {
			if err := l.catchUp(ctx); err != nil {
				return retry.Permanent(err)
			}
		}
		seen := l.current.Load().seen.Load()
		edited, unchanged := entry{Change: about}, jetstream.WithExpectLastSequencePerSubject(0)
		if old := l.find(about.target(), time.Time{}); old != nil {
			edited, unchanged = old.entry, jetstream.WithExpectLastSequencePerSubject(old.revision)
		} else if attempts > 1 {
			// The key may hold the marker of a deletion, whose revision a limiter need not be
			// permitted to read. The revision of the whole bucket serves instead.
			unchanged = jetstream.WithExpectLastSequence(seen)
		}
		edited.Since = l.cfg.Now().UTC().Truncate(time.Millisecond)
		store, err := edit(&edited)
		if err != nil {
			return retry.Permanent(err)
		}
		if !store {
			return nil
		}
		value, _ := json.Marshal(edited) // Text, numbers and present-day times always encode.
		ack, err = l.js.Publish(ctx, streams.KeySubject(l.js, BucketName, about.key()), value, unchanged)
		if _, refused := errors.AsType[*jetstream.APIError](err); err != nil && !refused {
			// The write may have been stored, so making the edit again could apply it twice.
			return retry.Permanent(fmt.Errorf("store the change: %w", err))
		}
		return err
	}, nil)
	if err != nil || ack == nil {
		return err
	}
	return l.awaitRevision(ctx, ack.Sequence)
}
