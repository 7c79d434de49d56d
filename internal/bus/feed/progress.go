package feed

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// steadyLag is how far behind a busy reader may be and still count as up to date.
const steadyLag = 5 * time.Second

// Progress is how far a reader lags its stream. The zero value has not started to read.
type Progress struct {
	mu sync.Mutex
	// behindSince is when the oldest unhandled message was stored, or when reading was interrupted.
	// It is zero while the reader is up to date.
	behindSince time.Time
	messages    uint64
	// caughtUp says that the reader has seen the end of the stream since it was last interrupted.
	caughtUp bool
}

// NewProgress returns a Progress that is exported as metrics under a consumer's name.
func NewProgress(metrics prometheus.Registerer, consumer string) *Progress {
	p, labels := new(Progress), prometheus.Labels{"consumer": consumer}
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_consumer_lag_seconds", ConstLabels: labels,
		Help: "Age of the oldest message that a consumer has not handled, or how long it has been unable to read.",
	}, func() float64 {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.lag().Seconds()
	})
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_consumer_lag_messages", ConstLabels: labels,
		Help: "Messages that a consumer had yet to handle when it last read.",
	}, func() float64 {
		p.mu.Lock()
		defer p.mu.Unlock()
		return float64(p.messages)
	})
	return p
}

// Steady says that the reader has reached the end of the stream and is keeping up, so that it can
// take the absence of a message to mean that nothing happened.
func (p *Progress) Steady() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.caughtUp && p.lag() < steadyLag
}

// Reset clears the lag of a reader that has stopped on purpose.
func (p *Progress) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.behindSince, p.messages, p.caughtUp = time.Time{}, 0, false
}

func (p *Progress) lag() time.Duration {
	if p.behindSince.IsZero() {
		return 0
	}
	return max(0, time.Since(p.behindSince))
}

func (p *Progress) startBatch(batch []Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.behindSince, p.messages = batch[0].Position.Stored, uint64(len(batch))+batch[len(batch)-1].pending
}

func (p *Progress) setPending(pending uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.messages = pending
	if pending == 0 {
		p.behindSince, p.caughtUp = time.Time{}, true
	}
}

// Interrupt records that the reader cannot go on for now. Its lag grows until it reads again.
func (p *Progress) Interrupt() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.caughtUp = false
	if p.behindSince.IsZero() {
		p.behindSince = time.Now()
	}
}
