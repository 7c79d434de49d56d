// Package recording keeps the checks and settlements that a replica is asked, for as long as a
// recorder keeps fetching them. It knows no NATS.
package recording

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
)

const (
	// maxRecordings bounds the memory and the work that recorders can ask of a replica.
	maxRecordings = 4
	// maxWaitingBytes is how much may wait for one recorder. Calls that do not fit are dropped.
	maxWaitingBytes = 8 << 20
	// bytesPerCall is what a waiting call takes besides its text.
	bytesPerCall = 112
)

// Recordings is an observer of the pipeline. It is safe for concurrent use.
type Recordings struct {
	engine *engine.Engine
	// The bounds are fields so that tests can scale them down.
	maxWaitingBytes int
	lifetime        time.Duration

	// active says whether there is any recording. It is all that a check looks at while there is none.
	active atomic.Bool
	mu     sync.Mutex
	all    []*recording
}

// recording holds what waits for one recorder.
type recording struct {
	recorder string
	expiry   *time.Timer
	seen     int64
	// waiting and texts grow together: each call's text follows that of the call before.
	waiting []call
	texts   []byte
}

// call is a request as it was received. It is turned into a line later, so that no reply waits for that.
type call struct {
	time      time.Time
	kind      store.Kind
	textBytes int
	// turn is empty unless the limiter made an id for the check's turn.
	turn string
}

// New returns an observer that records nothing until [Recordings.Fetch] is called.
func New(e *engine.Engine) *Recordings {
	return &Recordings{engine: e, maxWaitingBytes: maxWaitingBytes, lifetime: admin.RecordingLifetime}
}

// Observe implements [pipeline.Observer].
func (r *Recordings) Observe(outcome *pipeline.Outcome) {
	if !r.active.Load() || outcome.Task == nil {
		return
	}
	kind := outcome.Task.Kind
	if kind != store.Check && kind != store.Settle && kind != store.Void {
		return
	}
	observed := call{time: r.timeOf(outcome), kind: kind, textBytes: len(outcome.Text)}
	if outcome.Decision != nil && outcome.Task.Call.ID == "" {
		observed.turn = outcome.Decision.Turn
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, rec := range r.all {
		rec.seen++
		if len(rec.texts)+len(rec.waiting)*bytesPerCall < r.maxWaitingBytes {
			rec.waiting, rec.texts = append(rec.waiting, observed), append(rec.texts, outcome.Text...)
		}
	}
}

// timeOf returns a time in the millisecond in which the store decided, so that a simulation puts the
// call in the same window. Within that millisecond the replica's clock keeps the calls in order.
func (r *Recordings) timeOf(outcome *pipeline.Outcome) time.Time {
	now := r.engine.Now()
	if outcome.Remembered {
		return now
	}
	decided := outcome.Task.DecidedAt()
	return decided.Add(min(max(now.Sub(decided), 0), time.Millisecond-time.Microsecond))
}

// Fetch passes what waits for a recorder to send, in parts whose lines take about partBytes. It sends
// at least one part. It starts a recording if the recorder has none, and ends it if stop is set.
func (r *Recordings) Fetch(recorder string, stop bool, partBytes int, send func(admin.Recorded)) {
	part, waiting, texts := r.take(recorder, stop)
	size := 0
	for _, c := range waiting {
		line, err := r.line(c, texts[:c.textBytes])
		texts = texts[c.textBytes:]
		if err != nil {
			continue // It was parsed once already. If it fails now, the recorder counts it as dropped.
		}
		if size > 0 && size+len(line) > partBytes {
			send(part)
			part.Lines, size = nil, 0
		}
		part.Lines, size = append(part.Lines, line), size+len(line)
	}
	part.Stopped = stop
	send(part)
}

func (r *Recordings) take(recorder string, stop bool) (part admin.Recorded, waiting []call, texts []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	at := slices.IndexFunc(r.all, func(rec *recording) bool { return rec.recorder == recorder })
	if at < 0 {
		if len(r.all) >= maxRecordings {
			part.Refusal = fmt.Sprintf("it already serves %d recorders", maxRecordings)
			return part, nil, nil
		}
		at, part.Started = len(r.all), true
		r.start(recorder)
	}
	rec := r.all[at]
	rec.expiry.Reset(r.lifetime)
	if stop {
		r.end(rec)
	}
	part.Seen, waiting, texts = rec.seen, rec.waiting, rec.texts
	rec.waiting, rec.texts = nil, nil
	return part, waiting, texts
}

// start and end need the lock to be held.
func (r *Recordings) start(recorder string) {
	rec := &recording{recorder: recorder}
	rec.expiry = time.AfterFunc(r.lifetime, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.end(rec)
	})
	r.all = append(r.all, rec)
	r.active.Store(true)
}

func (r *Recordings) end(ended *recording) {
	ended.expiry.Stop()
	r.all = slices.DeleteFunc(r.all, func(rec *recording) bool { return rec == ended })
	r.active.Store(len(r.all) > 0)
}
