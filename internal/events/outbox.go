package events

import (
	"encoding/json"
	"sync"
	"time"

	"github.com/nats-io/nuid"
)

// bounds are the sizes of an outbox, in bytes. Tests make them smaller.
type bounds struct {
	// table is the size at which the table is emptied or folded before its second is over.
	table int
	// buffer is how much may wait for JetStream. Ordered events have as much again to themselves, so
	// that callers cannot crowd out an operator's acts.
	buffer int
	// perSecond is how fast events from checks may be published for long. It keeps a flood from
	// pushing everyone's history out of the stream.
	perSecond int
}

const (
	// burstSeconds is how many seconds of bounds.perSecond may be saved up, and then published at once.
	burstSeconds = 30
	// minPerSecond is about 1,000 events, and maxPerSecond about 10,000.
	minPerSecond = 300_000
	maxPerSecond = 3_000_000
)

// boundsFor returns the bounds under which one publisher needs an hour to fill the stream.
func boundsFor(streamBytes int64) bounds {
	b := bounds{table: 2 << 20, buffer: 32 << 20, perSecond: maxPerSecond}
	if streamBytes > 0 {
		b.perSecond = int(min(max(streamBytes/3600, minPerSecond), maxPerSecond))
	}
	return b
}

// encoded is an event that is ready to publish.
type encoded struct {
	kind  Type
	id    string
	count int64
	class class
	data  []byte
}

// outbox holds events until JetStream has them: first in a table, where they are counted and may be
// folded, and then encoded in a buffer. It never drops one. While the buffer is full they stay in the
// table, which folding keeps within its bound.
type outbox struct {
	bounds bounds
	// eventTime dates the events, and may be a test's clock. realTime refills the allowance.
	eventTime, realTime func() time.Time

	mu          sync.Mutex
	table       *table
	buffer      []encoded
	bufferBytes int
	// orderedBytes is the part of bufferBytes that ordered events take.
	orderedBytes int
	// allowance is how many bytes of events from checks may be published now without folding.
	allowance float64
	refilled  time.Time
	folded    foldReport
}

func newOutbox(b bounds, eventTime, realTime func() time.Time) *outbox {
	return &outbox{bounds: b, eventTime: eventTime, realTime: realTime, table: newTable()}
}

// add counts an event. It returns true if events have become ready before their second is over.
func (o *outbox) add(event *Event) (readyEarly bool) { return o.addAs(classOf(event.Type), event) }

// addAs is [outbox.add] for an event whose class does not follow from its type.
func (o *outbox) addAs(class class, event *Event) (readyEarly bool) {
	count := event.Count
	if count == 0 && event.Type != Budget {
		count = 1
	}
	event.Count = 0

	o.mu.Lock()
	defer o.mu.Unlock()
	if class == ordered && o.orderedBytes >= o.bounds.buffer {
		class, event.ID = paced, "" // Past even their own bound, they are counted like any other event.
	}
	o.table.add(event, count, class, o.eventTime)
	if o.table.bytes < o.bounds.table {
		return false
	}
	o.table.foldBusySources(&o.folded)
	if o.table.bytes < o.bounds.table/2 {
		return false
	}
	if o.foldIfShortOfRoom() {
		o.moveToBuffer(paced) // The rest wait, so that more of the flood joins the same few events.
	} else {
		o.moveToBuffer(fromChecks)
	}
	return true
}

// endSecond makes the table's events ready. It returns all that are ready, oldest first, and what
// has been folded since the last call.
func (o *outbox) endSecond() ([]encoded, foldReport) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.table.foldBusySources(&o.folded)
	o.foldIfShortOfRoom()
	o.moveToBuffer(fromChecks)
	folded := o.folded
	o.folded = foldReport{}
	return o.buffer, folded
}

// foldIfShortOfRoom folds the table if the buffer is full or the allowance is spent, and says whether
// either was so.
func (o *outbox) foldIfShortOfRoom() bool {
	if o.bufferBytes >= o.bounds.buffer {
		o.table.foldToFit(o.bounds.table/2, paced, &o.folded)
		return true
	}
	now, rate := o.realTime(), float64(o.bounds.perSecond)
	o.allowance = min(o.allowance+now.Sub(o.refilled).Seconds()*rate, burstSeconds*rate)
	o.refilled = now
	if needed := float64(o.table.bytesUpTo(fromChecks)); needed <= o.allowance {
		o.allowance -= needed
		return false
	}
	// Nothing is saved up while a flood lasts, or every few seconds a table of it would pass unfolded.
	o.allowance = 0
	o.table.foldToFit(min(o.bounds.perSecond, o.bounds.table/2), fromChecks, &o.folded)
	return true
}

// moveToBuffer encodes the rows of a class, and of those that give way after it. A full buffer takes
// only ordered events.
func (o *outbox) moveToBuffer(first class) {
	if o.bufferBytes >= o.bounds.buffer {
		first = ordered
	}
	o.table.take(first, func(event *Event, class class) {
		if event.ID == "" {
			event.ID = nuid.Next()
		}
		data, _ := json.Marshal(event) // Strings, numbers and times always encode.
		o.buffer = append(o.buffer, encoded{kind: event.Type, id: event.ID, count: event.Count, class: class, data: data})
		o.countBytes(class, len(data))
	})
}

func (o *outbox) countBytes(class class, change int) {
	o.bufferBytes += change
	if class == ordered {
		o.orderedBytes += change
	}
}

// remove forgets the oldest events in the buffer, once JetStream has them.
func (o *outbox) remove(count int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, event := range o.buffer[:count] {
		o.countBytes(event.class, -len(event.data))
	}
	clear(o.buffer[:count])
	o.buffer = o.buffer[count:]
}

// waiting is how many events wait for JetStream. Those in the table count only if the buffer has no
// room for them.
func (o *outbox) waiting() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.bufferBytes >= o.bounds.buffer {
		return len(o.buffer) + len(o.table.rows)
	}
	return len(o.buffer)
}

// ready returns the events in the buffer, oldest first.
func (o *outbox) ready() []encoded {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.buffer
}

// readyWithOrdered is [outbox.ready] after the ordered events have been made ready before their second is over.
func (o *outbox) readyWithOrdered() []encoded {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.moveToBuffer(ordered)
	return o.buffer
}
