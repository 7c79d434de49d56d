package overrides

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
)

const (
	// answerTimeout is how long NATS may take over one step of a write.
	answerTimeout = 2 * time.Second
	// contestTimeout ends the attempts of a write that keeps losing to other replicas' writes.
	contestTimeout = 3 * time.Second
	// outcomeTimeout is how long an operator's write that NATS did not answer is pursued.
	outcomeTimeout = time.Minute
)

var writePauses = retry.Policy{First: time.Millisecond, Longest: 50 * time.Millisecond}

// entry is a value in the bucket.
type entry struct {
	Change
	// SetsDay, in a tier's entry, is the cycle day that an operator gave with it, or 0 for the policy's.
	// One write thus decides both, and the tenant's cycleHistory is made to follow.
	SetsDay *int `json:"sets_day,omitempty"`
	cycleHistory
	// Grants is in the order of time.
	Grants []policy.Grant `json:"grants,omitempty"`
	// Unaudited has the events of acts on this entry that the event stream may not have yet.
	Unaudited []events.Event `json:"unaudited,omitempty"`
}

// verdict is what an edit wants done with its entry.
type verdict uint8

const (
	leave verdict = iota
	// replace and erase take effect only if nobody has written the entry since the edit saw it.
	replace
	erase
	// overwrite takes effect whatever the entry holds.
	overwrite
)

// draft is what an edit is given.
type draft struct {
	// entry is a shallow copy of the stored one, with Since set to the present.
	entry
	// old is the entry as it is stored, or nil. It may have expired.
	old *parsedChange
	// inDoubt says that NATS did not answer an earlier attempt, so old may be that attempt's work.
	inDoubt bool
	// act is the audit event of an operator's edit. It lasts from one attempt to the next.
	act events.Event
}

// act is [Live.rewrite] for an operator. It outlasts the request, because a change that NATS may have stored
// must be seen through and audited even if the operator has stopped waiting.
func (l *Live) act(ctx context.Context, about Change, edit func(*draft) (verdict, error)) error {
	if err := l.catchUp(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), outcomeTimeout)
	defer cancel()
	return l.audited(ctx, about, edit)
}

// rewrite edits the entry that has the same target as about. It returns once the result is stored and, unless
// the watch is stalled, in force on this replica. If a write loses to another or is not answered, edit is called
// again, so it must recognise its own work.
func (l *Live) rewrite(ctx context.Context, about Change, edit func(*draft) (verdict, error)) error {
	w := write{live: l, about: about, edit: edit}
	pause, began := writePauses.Pauses(), time.Now()
	for {
		again, err := w.attempt(ctx)
		if !again || (!w.inDoubt && time.Since(began) > contestTimeout) {
			return err
		}
		if retry.Sleep(ctx, pause()) != nil {
			return fmt.Errorf("cannot tell whether the change was stored: %w", err)
		}
	}
}

// write is a rewrite in progress.
type write struct {
	live              *Live
	about             Change
	edit              func(*draft) (verdict, error)
	repeated, inDoubt bool
}

func (w *write) attempt(ctx context.Context) (again bool, err error) {
	l := w.live
	if w.repeated {
		if err := l.catchUp(ctx); err != nil {
			return w.inDoubt, err
		}
	}
	seen := l.current.Load().seen.Load()
	d := draft{entry: entry{Change: w.about}, old: l.find(w.about.target(), time.Time{}), inDoubt: w.inDoubt}
	unchanged := jetstream.WithExpectLastSequencePerSubject(0)
	if d.old != nil {
		d.entry, unchanged = d.old.entry, jetstream.WithExpectLastSequencePerSubject(d.old.revision)
	} else if w.repeated {
		// The key may hold the marker of a deletion, whose revision a limiter need not be
		// permitted to read. The revision of the whole bucket serves instead.
		unchanged = jetstream.WithExpectLastSequence(seen)
	}
	w.repeated, d.Since = true, l.cfg.Now().UTC().Truncate(time.Millisecond)
	wanted, err := w.edit(&d)
	if err != nil || wanted == leave {
		return false, err
	}
	msg, conditions := nats.NewMsg(streams.KeySubject(l.js, BucketName, w.about.key())), []jetstream.PublishOpt{unchanged}
	if wanted == overwrite {
		conditions = nil
	}
	if wanted == erase {
		msg.Header.Set("KV-Operation", "DEL")
	} else {
		msg.Data, _ = json.Marshal(d.entry) // Text, numbers and present-day times always encode.
	}
	return w.publish(ctx, msg, conditions)
}

func (w *write) publish(ctx context.Context, msg *nats.Msg, conditions []jetstream.PublishOpt) (again bool, err error) {
	publishing, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	ack, err := w.live.js.PublishMsg(publishing, msg, conditions...)
	if err == nil {
		_ = w.live.awaitRevision(ctx, ack.Sequence) // The change is made, and a stalled watch is soon replaced.
		return false, nil
	}
	_, refused := errors.AsType[*jetstream.APIError](err)
	w.inDoubt = w.inDoubt || (!refused && !errors.Is(err, jetstream.ErrNoStreamResponse))
	return w.inDoubt || streams.IsWriteConflict(err), fmt.Errorf("store the change: %w", err)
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
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	for l.current.Load().seen.Load() < revision {
		if err := retry.Sleep(ctx, time.Millisecond); err != nil {
			return fmt.Errorf("this replica has not caught up with the bucket: %w", err)
		}
	}
	return nil
}
