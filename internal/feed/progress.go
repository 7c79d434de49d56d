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
	mu       sync.Mutex
	behind   time.Time // when the oldest message that may be unhandled was stored; zero if there is none
	messages uint64
	caughtUp bool // has seen the end of the stream since it was last interrupted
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

// Steady says that the reader has reached the end of the stream and is keeping up, so that what it
// has not heard of did not happen.
func (p *Progress) Steady() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.caughtUp && p.lag() < steadyLag
}

// Reset is for when the reader has stopped on purpose.
func (p *Progress) Reset() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.behind, p.messages, p.caughtUp = time.Time{}, 0, false
}

func (p *Progress) lag() time.Duration {
	if p.behind.IsZero() {
		return 0
	}
	return max(0, time.Since(p.behind))
}

func (p *Progress) took(batch []Message) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.behind, p.messages = batch[0].Position.Stored, uint64(len(batch))+batch[len(batch)-1].pending
}

func (p *Progress) reached(pending uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.messages = pending; pending == 0 {
		p.behind, p.caughtUp = time.Time{}, true
	}
}

func (p *Progress) interrupted() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.caughtUp = false; p.behind.IsZero() {
		p.behind = time.Now()
	}
}
