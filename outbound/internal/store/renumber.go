package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/bus/rpc"
)

// This file migrates a stream whose sequence numbers begin at the microsecond of its creation, to one that begins
// at 1. When the disk fills in the middle of a write, NATS lists every number from 1 to the stream's last, and
// with such numbers that takes all memory.
//
// A stream can be neither renumbered nor renamed, so its messages go to a spare stream and back:
//
//  1. The spare is created, with the stream's settings in its metadata. The stream is closed to writers.
//  2. The messages are copied to the spare, and the stream is deleted.
//  3. It is created again, still closed to writers, and the messages are copied back.
//  4. The spare is deleted, and the stream is opened.
//
// What is left to do can always be seen from the two streams, so any worker finishes what a killed one began.

const (
	// SpareSuffix ends the name of the stream that holds another's messages while that is renumbered.
	SpareSuffix = "_RENUMBERING"
	// formerHeader has a copy's first number, by which the history and the marks of priority know it.
	formerHeader = "Weir-Was"
	settingsKey  = "weir_settings"
	// copyBatch is how many messages are copied at once, and copyOverhead the most by which a copy is larger.
	copyBatch, copyOverhead = 64, 256
)

var errLocked = errors.New("another worker is renumbering it")

// startsHigh says whether a stream is one of those that have to be renumbered.
func startsHigh(info *jetstream.StreamInfo) bool { return info.Config.FirstSeq > 1 }

// FormerNumber returns the number that a message had before its stream was renumbered, or 0 if it was stored since.
func FormerNumber(header nats.Header) uint64 {
	number, _ := strconv.ParseUint(header.Get(formerHeader), 10, 64)
	return number
}

// renumbering is one worker's attempt at the migration of one stream.
type renumbering struct {
	js   jetstream.JetStream
	log  *zap.Logger
	want jetstream.StreamConfig
	// prefix begins the subjects that the migration uses. Those of a role's user allow it.
	prefix string
	// lockLasts is how long this worker waits for another that has stopped in the middle.
	lockLasts time.Duration

	spare jetstream.Stream
	// lockSeq is the spare's message which says that this worker does the work.
	lockSeq uint64
}

func newRenumbering(client *Client, want jetstream.StreamConfig) *renumbering {
	role := "broadcast"
	if strings.HasPrefix(want.Name, "WEIR_WEBHOOK") {
		role = "webhook"
	}
	return &renumbering{
		js: client.JetStream, log: client.log, want: want, prefix: rpc.InternalPrefix + role + ".renumber." + want.Name + ".", lockLasts: 10 * time.Second,
	}
}

// run does whatever is left of the migration. For most streams that is nothing.
func (r *renumbering) run(ctx context.Context) error {
	stream, err := r.lookUp(ctx, r.want.Name)
	if err != nil || (stream != nil && !startsHigh(stream.CachedInfo()) && !r.isRefilling(stream)) {
		return err
	}
	if r.spare, err = r.lookUp(ctx, r.want.Name+SpareSuffix); err != nil {
		return err
	}
	if r.spare == nil && stream != nil && startsHigh(stream.CachedInfo()) {
		if err := r.createSpare(ctx, stream.CachedInfo()); err != nil {
			return err
		}
	}
	if r.spare != nil {
		if err := r.lock(ctx); err != nil {
			return err
		}
		if err := r.moveOutAndBack(ctx); err != nil {
			_ = r.writeLock(context.WithoutCancel(ctx), "") // If this fails too, the lock lapses.
			return err
		}
	}
	return r.reopen(ctx)
}

// lookUp returns nil for a stream that does not exist.
func (r *renumbering) lookUp(ctx context.Context, name string) (jetstream.Stream, error) {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	stream, err := r.js.Stream(ctx, name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil
	}
	return stream, err
}

func (r *renumbering) isRefilling(stream jetstream.Stream) bool {
	return slices.Contains(stream.CachedInfo().Config.Subjects, r.prefix+"back.>")
}

// createSpare leaves r.spare nil if the stream has to stay as it is, and logs why.
func (r *renumbering) createSpare(ctx context.Context, old *jetstream.StreamInfo) (err error) {
	const staysHigh = "a stream keeps its high sequence numbers, with which a full disk can make NATS take all memory"
	if old.State.Consumers > 0 && old.Config.Retention != jetstream.WorkQueuePolicy {
		r.log.Warn(staysHigh, zap.String("stream", r.want.Name), zap.String("until", "Weir starts while it has no consumers, which would lose their places"))
		return nil
	}
	settings, _ := json.Marshal(old.Config) // They have just been decoded.
	config := jetstream.StreamConfig{
		Name: r.want.Name + SpareSuffix, Description: "Weir: the messages of " + r.want.Name + ", until it is renumbered",
		Subjects: []string{r.prefix + "lock", r.prefix + "out.>"}, Discard: jetstream.DiscardNew,
		Replicas: old.Config.Replicas, Placement: old.Config.Placement, Metadata: map[string]string{settingsKey: string(settings)},
	}
	if r.spare, err = r.js.CreateStream(ctx, config); errorCode(err) == maxBytesRequired {
		config.MaxBytes = int64(old.State.Bytes+old.State.Msgs*copyOverhead)*9/8 + 1<<20
		r.spare, err = r.js.CreateStream(ctx, config)
	}
	if errorCode(err) != 0 && !errors.Is(err, jetstream.ErrStreamNameAlreadyInUse) {
		r.log.Warn(staysHigh, zap.String("stream", r.want.Name), zap.String("until", "Weir starts while NATS allows a copy of it"), zap.Error(err))
		return nil
	}
	return err
}

// lock keeps other workers from deleting either stream on the strength of what they saw earlier.
func (r *renumbering) lock(ctx context.Context) error {
	held, err := r.spare.GetLastMsgForSubject(ctx, r.prefix+"lock")
	if err == nil {
		if len(held.Data) > 0 && r.spare.CachedInfo().TimeStamp.Sub(held.Time) < r.lockLasts {
			return errLocked
		}
		r.lockSeq = held.Sequence
	} else if !errors.Is(err, ErrNotFound) {
		return err
	}
	return r.renewLock(ctx)
}

func (r *renumbering) renewLock(ctx context.Context) error { return r.writeLock(ctx, "held") }

func (r *renumbering) writeLock(ctx context.Context, state string) error {
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	ack, err := r.js.Publish(ctx, r.prefix+"lock", []byte(state), jetstream.WithExpectLastSequencePerSubject(r.lockSeq))
	if err == nil {
		r.lockSeq = ack.Sequence
	}
	return err
}

func (r *renumbering) moveOutAndBack(ctx context.Context) error {
	stream, err := r.lookUp(ctx, r.want.Name)
	if err == nil && stream != nil && startsHigh(stream.CachedInfo()) {
		stream, err = nil, r.moveOut(ctx, stream)
	}
	if err == nil && stream == nil {
		stream, err = r.createAgain(ctx)
	}
	if err == nil && r.isRefilling(stream) {
		err = r.copyAll(ctx, r.held(), view{stream, ""}, r.prefix+"back.")
	}
	if err != nil {
		return err
	}
	return r.delete(ctx, r.want.Name+SpareSuffix)
}

func (r *renumbering) held() view { return view{r.spare, r.prefix + "out."} }

func (r *renumbering) moveOut(ctx context.Context, old jetstream.Stream) error {
	r.log.Info("renumbering a stream", zap.String("stream", r.want.Name), zap.Uint64("messages", old.CachedInfo().State.Msgs))
	closed := old.CachedInfo().Config
	closed.Subjects = []string{r.prefix + "closed"}
	if _, err := r.js.UpdateStream(ctx, closed); err != nil {
		return err
	}
	if err := r.copyAll(ctx, view{old, ""}, r.held(), r.prefix+"out."); err != nil {
		return err
	}
	return r.delete(ctx, r.want.Name)
}

func (r *renumbering) delete(ctx context.Context, name string) error {
	if err := r.renewLock(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	return r.js.DeleteStream(ctx, name)
}

// createAgain makes a stream that takes only copies, and stores each under the subject that it first had.
func (r *renumbering) createAgain(ctx context.Context) (jetstream.Stream, error) {
	spare, err := r.spare.Info(ctx)
	if err != nil {
		return nil, err
	}
	var config jetstream.StreamConfig
	if err := json.Unmarshal([]byte(spare.Config.Metadata[settingsKey]), &config); err != nil {
		return nil, err
	}
	config.FirstSeq, config.Subjects = 0, []string{r.prefix + "back.>"}
	config.SubjectTransform = &jetstream.SubjectTransformConfig{Source: r.prefix + "back.>", Destination: ">"}
	if config.MaxBytes > 0 { // Copies are a little larger, and a stream that was full must still hold them all.
		config.MaxBytes = max(config.MaxBytes, int64(spare.State.Bytes))
	}
	return r.js.CreateStream(ctx, config)
}

// reopen lets writers into a stream that has all of its messages back.
func (r *renumbering) reopen(ctx context.Context) error {
	// Another worker may have begun since this one looked. The stream is read first: one that is being refilled
	// while there is no spare is complete.
	stream, err := r.lookUp(ctx, r.want.Name)
	if err != nil || (stream != nil && !r.isRefilling(stream)) {
		return err
	}
	if spare, err := r.lookUp(ctx, r.want.Name+SpareSuffix); spare != nil {
		return errLocked
	} else if err != nil || stream == nil {
		return err
	}
	config := stream.CachedInfo().Config
	config.Subjects, config.SubjectTransform = r.want.Subjects, nil
	_, err = r.js.UpdateStream(ctx, config)
	return err
}

// copyAll copies the messages that follow the last one which has been copied.
func (r *renumbering) copyAll(ctx context.Context, from, to view, subjectPrefix string) error {
	source, err := from.Info(ctx)
	if err != nil {
		return err
	}
	var after uint64
	if last, err := to.GetLastMsgForSubject(ctx, to.prefix+">"); err == nil {
		after = FormerNumber(last.Header)
	} else if !errors.Is(err, ErrNotFound) {
		return err
	}
	if !startsHigh(source) {
		if after, err = from.lastUpTo(ctx, after, source.State.LastSeq); err != nil {
			return err
		}
	}
	// Where most numbers have been deleted, asking for each in turn would find next to nothing.
	width := uint64(1)
	if source.State.Msgs > uint64(source.State.NumDeleted)/8 {
		width = copyBatch
	}
	for {
		batch, err := from.readAfter(ctx, after, width)
		if err != nil || len(batch) == 0 {
			return err
		}
		if after, err = r.store(ctx, batch, from, to, subjectPrefix); err != nil {
			return err
		}
	}
}

// store appends copies, and returns the number of the last message that it has dealt with. Each write names the one
// before it, so a write that is lost leaves no hole.
func (r *renumbering) store(ctx context.Context, batch []*jetstream.RawStreamMsg, from, to view, subjectPrefix string) (uint64, error) {
	if err := r.renewLock(ctx); err != nil {
		return 0, err
	}
	target, err := to.Info(ctx)
	if err != nil {
		return 0, err
	}
	writes := make([]jetstream.PubAckFuture, len(batch))
	for i, msg := range batch {
		header := nats.Header{formerHeader: {strconv.FormatUint(firstNumber(msg), 10)}}
		if id := msg.Header.Get(jetstream.MsgIDHeader); id != "" && target.TimeStamp.Sub(msg.Time) < r.want.Duplicates {
			header.Set(jetstream.MsgIDHeader, id)
		}
		clone := &nats.Msg{Subject: subjectPrefix + strings.TrimPrefix(msg.Subject, from.prefix), Header: header, Data: msg.Data}
		writes[i], err = r.js.PublishMsgAsync(clone, jetstream.WithExpectLastSequence(target.State.LastSeq+uint64(i)))
		if err != nil {
			return 0, err
		}
	}
	for i, write := range writes {
		select {
		case err := <-write.Err():
			return 0, err
		case ack := <-write.Ok():
			if ack.Sequence == 0 {
				return 0, errIDReserved
			} else if ack.Duplicate { // It took no number, so the writes after it were refused.
				return batch[i].Sequence, nil
			}
		}
	}
	return batch[len(batch)-1].Sequence, nil
}

func firstNumber(msg *jetstream.RawStreamMsg) uint64 {
	if former := FormerNumber(msg.Header); former != 0 {
		return former
	}
	return msg.Sequence
}

// view is the messages of a stream whose subjects begin with a prefix, under NATS's own numbers.
type view struct {
	jetstream.Stream
	prefix string
}

// next returns nil at the end.
func (v view) next(ctx context.Context, after uint64) (*jetstream.RawStreamMsg, error) {
	msg, err := v.GetMsg(ctx, after+1, jetstream.WithGetMsgSubject(v.prefix+">"))
	if errors.Is(err, ErrNotFound) {
		return nil, nil
	}
	return msg, err
}

// readAfter returns up to copyBatch of the next messages, in order. It asks for width numbers at a time.
func (v view) readAfter(ctx context.Context, after, width uint64) (batch []*jetstream.RawStreamMsg, err error) {
	for len(batch) < copyBatch {
		first, err := v.next(ctx, after)
		if first == nil {
			return batch, err
		}
		found := make([]*jetstream.RawStreamMsg, min(width, uint64(copyBatch-len(batch))))
		found[0] = first
		var reads errgroup.Group
		for i := 1; i < len(found); i++ {
			reads.Go(func() (err error) {
				if found[i], err = v.GetMsg(ctx, first.Sequence+uint64(i)); errors.Is(err, ErrNotFound) {
					return nil
				}
				return err
			})
		}
		if err := reads.Wait(); err != nil {
			return nil, err
		}
		batch = append(batch, slices.DeleteFunc(found, func(msg *jetstream.RawStreamMsg) bool { return msg == nil || !strings.HasPrefix(msg.Subject, v.prefix) })...)
		after = batch[len(batch)-1].Sequence
	}
	return batch, nil
}

// lastUpTo returns the number of the last copy whose former number is at most the given one, or 0. Copies come
// before all other messages and keep their order, so it can search by halves, from 1 to last.
func (v view) lastUpTo(ctx context.Context, former, last uint64) (found uint64, err error) {
	for found < last {
		middle := found + (last-found)/2
		msg, err := v.next(ctx, middle)
		switch {
		case err != nil:
			return 0, err
		case msg != nil && FormerNumber(msg.Header) != 0 && FormerNumber(msg.Header) <= former:
			found = msg.Sequence
		default:
			last = middle
		}
	}
	return found, nil
}

// copyOf reads the message that once had this number, or returns [ErrNotFound].
func (v view) copyOf(ctx context.Context, former uint64) (*jetstream.RawStreamMsg, error) {
	seq, err := v.lastUpTo(ctx, former, v.CachedInfo().State.LastSeq)
	if err != nil || seq == 0 {
		return nil, cmp.Or[error](err, ErrNotFound)
	}
	msg, err := v.GetMsg(ctx, seq)
	if err == nil && FormerNumber(msg.Header) != former {
		return nil, ErrNotFound
	}
	return msg, err
}

// explain adds the permission that NATS has denied, since it leaves such a request unanswered.
func (r *renumbering) explain(err error) error {
	if denial := r.js.Conn().LastError(); errors.Is(denial, nats.ErrPermissionViolation) && strings.Contains(denial.Error(), r.want.Name) {
		err = fmt.Errorf("%w: %w", err, denial)
	}
	return fmt.Errorf("stream %s: %w", r.want.Name, err)
}
