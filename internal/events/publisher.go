package events

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/streams"
)

const (
	foldInterval = time.Second
	// maxFolding distinct events wait to be folded. One more sends them all on early.
	maxFolding = 8192
	// maxBufferBytes of encoded events wait for JetStream, about 130,000 typical ones.
	maxBufferBytes = 32 << 20
	// inFlight events are published before their acknowledgements are awaited.
	inFlight     = 256
	ackTimeout   = 2 * time.Second
	closeTimeout = 5 * time.Second
)

// Config is what a [Publisher] needs. Every field is required.
type Config struct {
	NATS     *nats.Conn
	Replicas int
	// Role labels the publisher's metrics, so several can share a registry.
	Role    string
	Logger  *zap.Logger
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Publisher folds identical events within a second into one with a count, and holds them in a
// bounded buffer until JetStream has them. What overflows is counted and logged.
type Publisher struct {
	cfg     Config
	js      jetstream.JetStream
	dropped prometheus.Counter
	wake    chan struct{}
	stop    context.CancelFunc
	stopped chan struct{}

	mu       sync.Mutex
	position map[Event]int // of each event in folding, without its time and count
	folding  []Event
	buffer   []encoded
	bytes    int
	lost     int64 // since it was last logged
}

type encoded struct {
	kind Type
	id   string
	data []byte
}

// Start creates the stream if it is missing, waiting for JetStream until ctx ends, and begins to
// publish. The publisher runs until [Publisher.Close].
func Start(ctx context.Context, cfg Config) (*Publisher, error) {
	js, err := jetstream.New(cfg.NATS, jetstream.WithPublishAsyncTimeout(ackTimeout))
	if err != nil {
		return nil, fmt.Errorf("events: %w", err)
	}
	p := &Publisher{
		cfg: cfg, js: js, position: map[Event]int{},
		wake: make(chan struct{}, 1), stopped: make(chan struct{}),
	}
	if err := streams.Retry(ctx, cfg.Logger, func() error { return p.ensureStream(ctx) }); err != nil {
		return nil, err
	}
	role := prometheus.Labels{"role": cfg.Role}
	p.dropped = promauto.With(cfg.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "weir_events_dropped_total", Help: "Occurrences lost because the event buffer was full.", ConstLabels: role,
	})
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_events_buffered", Help: "Events waiting for JetStream.", ConstLabels: role,
	}, func() float64 { return float64(p.buffered()) })

	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	p.stop = stop
	go p.run(running)
	return p, nil
}

// Emit records an event and returns without waiting for NATS. It sets the ID and the time, and
// takes a zero count as one.
func (p *Publisher) Emit(event Event) {
	count := event.Count
	if count == 0 && event.Type != Budget {
		count = 1
	}
	event.Count = 0

	p.mu.Lock()
	defer p.mu.Unlock()
	// A store's "down, up, down" must not fold into "down, up", nor an operator's "set, unset, set".
	foldable := event.Type != Store && event.Type != Admin
	if at, ok := p.position[event]; ok && foldable {
		p.folding[at].Count += count
		return
	}
	if len(p.folding) == maxFolding {
		p.seal()
		select {
		case p.wake <- struct{}{}:
		default:
		}
	}
	p.position[event] = len(p.folding)
	event.Time, event.Count = p.cfg.Now().UTC().Truncate(time.Millisecond), count
	p.folding = append(p.folding, event)
}

// Close publishes what is left, for at most five seconds, and stops.
func (p *Publisher) Close() {
	p.stop()
	<-p.stopped
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	if err := streams.Retry(ctx, p.cfg.Logger, func() error { return p.flush(ctx) }); err != nil {
		p.cfg.Logger.Error("events lost at shutdown", zap.Int("events", p.buffered()), zap.Error(err))
	}
	p.js.CleanupPublisher()
}

func (p *Publisher) run(ctx context.Context) {
	defer close(p.stopped)
	tick := time.NewTicker(foldInterval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		case <-p.wake:
		}
		if err := p.flush(ctx); err != nil && ctx.Err() == nil {
			p.cfg.Logger.Warn("events are waiting for JetStream", zap.Int("events", p.buffered()), zap.Error(err))
		}
	}
}

// seal ends folding and moves the events to the buffer. The caller holds mu.
func (p *Publisher) seal() {
	for i := range p.folding {
		event := &p.folding[i]
		if p.bytes >= maxBufferBytes {
			p.lost += event.Count
			p.dropped.Add(float64(event.Count))
			continue
		}
		event.ID = nuid.Next()
		data, _ := json.Marshal(event) // Plain fields always encode.
		p.buffer = append(p.buffer, encoded{event.Type, event.ID, data})
		p.bytes += len(data)
	}
	clear(p.position)
	p.folding = slices.Delete(p.folding, 0, len(p.folding))
}

// flush publishes the buffer in order. Whatever fails stays, and is sent again under the same id.
func (p *Publisher) flush(ctx context.Context) error {
	p.mu.Lock()
	p.seal()
	pending, lost := p.buffer, p.lost
	p.lost = 0
	p.mu.Unlock()
	if lost > 0 {
		p.cfg.Logger.Error("event buffer is full; events were dropped", zap.Int64("count", lost))
	}

	for chunk := range slices.Chunk(pending, inFlight) {
		if err := p.publish(ctx, chunk); err != nil {
			if missing := p.ensureStream(ctx); missing != nil {
				return missing
			}
			return err
		}
		p.mu.Lock()
		for _, event := range chunk {
			p.bytes -= len(event.data)
		}
		clear(p.buffer[:len(chunk)])
		p.buffer = p.buffer[len(chunk):]
		p.mu.Unlock()
	}
	return nil
}

func (p *Publisher) publish(ctx context.Context, chunk []encoded) error {
	if !p.cfg.NATS.IsConnected() {
		return nats.ErrDisconnected // Sending now would only fill the reconnect buffer with copies.
	}
	acks := make([]jetstream.PubAckFuture, len(chunk))
	for i, event := range chunk {
		var err error
		acks[i], err = p.js.PublishAsync(event.kind.Subject(), event.data, jetstream.WithMsgID(event.id), jetstream.WithRetryAttempts(0))
		if err != nil {
			return err
		}
	}
	for _, ack := range acks {
		select {
		case <-ack.Ok():
		case err := <-ack.Err():
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *Publisher) ensureStream(ctx context.Context) error {
	_, err := streams.Ensure(ctx, p.js, Stream(p.cfg.Replicas))
	return err
}

func (p *Publisher) buffered() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.buffer)
}
