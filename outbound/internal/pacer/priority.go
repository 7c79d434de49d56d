package pacer

import (
	"context"
	"errors"

	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
)

// maxMarksPerStep is the most marks that a bucket reads in one step, so that marks whose webhooks are
// gone do not delay its next start.
const maxMarksPerStep = 8

// highMarks is how far a bucket has followed the marks that point at its high-priority webhooks.
//
// Such a webhook can be met twice: through its mark, and when the reading of pending webhooks reaches
// it. While it is in the scheduler it has an entry in the waiting map, so it is not added twice. If it is
// met again during its attempt, it is put off like any webhook that is in flight, and is gone by then.
type highMarks struct {
	cursor
	// waiting maps the sequence number of each untried high-priority webhook in the scheduler to that
	// of its mark, or to 0 if the mark has not been read.
	waiting map[uint64]uint64
	// spent marks are still to be deleted.
	spent []uint64
}

// release is called when an entry leaves the scheduler for good. Its mark is deleted only then, so that
// the webhook keeps its priority if another worker takes the bucket over.
func (m *highMarks) release(e entry) {
	if e.isRetry {
		return
	}
	if mark := m.waiting[e.seq]; mark != 0 {
		m.spent = append(m.spent, mark)
	}
	delete(m.waiting, e.seq)
}

// addHigh gives the scheduler an untried high-priority webhook, unless it has it already.
func (b *bucket) addHigh(e entry) {
	if _, known := b.marks.waiting[e.seq]; known {
		return
	}
	if b.marks.waiting == nil {
		b.marks.waiting = map[uint64]uint64{}
	}
	b.marks.waiting[e.seq] = 0
	b.scheduler.add(e, b.worker.now())
}

// needsMark says whether the bucket should read another mark. As with pending webhooks, it reads only
// until it has one that may be sent.
func (b *bucket) needsMark() bool {
	return b.marks.mayHaveMore && b.scheduler.highUntried.Len() == 0 && b.hasRoomForRetries()
}

// followMarks does a bounded part of deleting the spent marks and reading new ones.
func (b *bucket) followMarks(ctx context.Context) {
	for read := 0; read < maxMarksPerStep && b.needsMark(); read++ {
		b.readMark(ctx)
	}
	if len(b.marks.spent) > 0 {
		b.worker.Queues.DeleteMark(ctx, b.marks.spent[0])
		b.marks.spent = b.marks.spent[1:]
	}
}

// readMark gives the scheduler the webhook of the next mark. After a failure it gives up until the next
// recount, so that ordinary webhooks are not held up.
func (b *bucket) readMark(ctx context.Context) {
	queues, marks := b.worker.Queues, &b.marks
	mark, found := queues.NextMark(ctx, b.key, marks.lastSeq)
	if !found {
		marks.mayHaveMore = false
		return
	}
	hook, err := queues.Get(ctx, queue.Pending, b.key.Queue, mark.Pending)
	if err != nil && !errors.Is(err, store.ErrNotFound) && !errors.Is(err, store.ErrUnreadable) {
		marks.mayHaveMore = false
		return
	}
	marks.lastSeq = mark.Seq
	// Sending a webhook again marks it again, even if it was first sent as an ordinary one.
	if err != nil || !hook.IsHigh() || !b.key.Covers(hook.Key) || marks.waiting[hook.Seq] != 0 {
		marks.spent = append(marks.spent, mark.Seq)
		return
	}
	b.addHigh(entryOf(hook))
	marks.waiting[hook.Seq] = mark.Seq
}
