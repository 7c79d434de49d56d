package events

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
)

const (
	publishInterval = time.Second
	// maxInFlight is how many events are published before their acknowledgements are awaited.
	maxInFlight  = 256
	ackTimeout   = 2 * time.Second
	closeTimeout = 5 * time.Second
	// outagePatience is how long publishing may fail before on-call is told.
	outagePatience = 30 * time.Second
)

// Publisher sends events to JetStream once a second, and holds them while it cannot. Identical events
// become one with a count. In a flood or a long outage it gives up detail, but never a count.
type Publisher struct {
	cfg             role.Env
	js              jetstream.JetStream
	outbox          *outbox
	folded, dropped prometheus.Counter
	floodLog        rate.Sometimes

	wake chan struct{}
	// urgent takes a channel for the result of each call of StoreActs.
	urgent  chan chan<- error
	stop    context.CancelFunc
	stopped chan struct{}
}

// Start creates the stream if it is missing, waiting for JetStream until ctx ends, and begins to
// publish. The publisher runs until [Publisher.Close]. The role's name labels its metrics.
func Start(ctx context.Context, cfg role.Env, roleName string) (*Publisher, error) {
	js := streams.NewPublisher(cfg.JS, ackTimeout)
	var stream jetstream.Stream
	err := cfg.AwaitJetStream(ctx, func() (err error) {
		stream, err = streams.Ensure(ctx, js, Stream(cfg.Replicas))
		return err
	})
	if err != nil {
		return nil, err
	}
	running, stop := context.WithCancel(context.WithoutCancel(ctx))
	p := &Publisher{
		cfg: cfg, js: js, outbox: newOutbox(boundsFor(stream.CachedInfo().Config.MaxBytes), cfg.Now, time.Now),
		floodLog: rate.Sometimes{Interval: 10 * time.Second},
		wake:     make(chan struct{}, 1), urgent: make(chan chan<- error), stop: stop, stopped: make(chan struct{}),
	}
	metrics, role := promauto.With(cfg.Metrics), prometheus.Labels{"role": roleName}
	p.folded = metrics.NewCounter(prometheus.CounterOpts{
		Name: "weir_events_folded_total", Help: "Occurrences that were counted without their detail, in a flood or a long outage.", ConstLabels: role,
	})
	p.dropped = metrics.NewCounter(prometheus.CounterOpts{
		Name: "weir_events_dropped_total", Help: "Occurrences lost because NATS refused their event as too large.", ConstLabels: role,
	})
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_events_buffered", Help: "Events waiting for JetStream.", ConstLabels: role,
	}, func() float64 { return float64(p.outbox.waiting()) })
	go p.run(running)
	return p, nil
}

// Emit records an event and returns without waiting for NATS. It sets the ID and the time, unless
// they are set. A count of zero means one, except on a Budget event.
func (p *Publisher) Emit(event Event) {
	if readyEarly := p.outbox.add(&event); readyEarly {
		p.publishEarly()
	}
}

// EmitForCaller is [Publisher.Emit] for an event that callers can cause as fast as they like. Whatever
// its type, a flood of such events is folded as one of hits is.
func (p *Publisher) EmitForCaller(event Event) {
	if readyEarly := p.outbox.addAs(fromChecks, &event); readyEarly {
		p.publishEarly()
	}
}

// StoreActs returns once JetStream has the operators' acts that were emitted before the call. After an
// error they stay buffered, and are stored later.
func (p *Publisher) StoreActs(ctx context.Context) error {
	result := make(chan error, 1)
	select {
	case p.urgent <- result:
	case <-p.stopped:
		return errors.New("the replica is stopping")
	case <-ctx.Done():
		return ctx.Err()
	}
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *Publisher) publishEarly() {
	select {
	case p.wake <- struct{}{}:
	default:
	}
}

// Close publishes what is left, for at most five seconds, and stops.
func (p *Publisher) Close() {
	p.stop()
	<-p.stopped
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	err := streams.Retry(ctx, p.cfg.Logger, func() error {
		if err := p.publishAll(ctx, p.endSecond()); err != nil {
			return err
		}
		return p.publishAll(ctx, p.endSecond()) // These are the events for which a full buffer had no room.
	})
	if err != nil {
		p.cfg.Logger.Error("events lost at shutdown", zap.Int("events", p.outbox.waiting()), zap.Error(err))
	}
	p.js.CleanupPublisher()
}

func (p *Publisher) run(ctx context.Context) {
	defer close(p.stopped)
	tick, lastSuccess := time.Tick(publishInterval), time.Now()
	for {
		var ready []encoded
		var result chan<- error
		select {
		case <-ctx.Done():
			return
		case <-tick:
			ready = p.endSecond()
		case <-p.wake:
			ready = p.outbox.ready()
		case result = <-p.urgent:
			ready = p.outbox.readyWithOrdered()
		}
		err := p.publishAll(ctx, ready)
		if result != nil {
			result <- err
		}
		if err == nil || ctx.Err() != nil {
			lastSuccess = time.Now()
			continue
		}
		p.cfg.Logger.Warn("events are waiting for JetStream", zap.Int("events", p.outbox.waiting()), zap.Error(err))
		if time.Since(lastSuccess) > outagePatience {
			p.cfg.Heart.ReportFull(role.Full{
				What: "events/buffer", Effect: "JetStream is not storing events. They wait in memory, and are lost if the process stops.",
			})
		}
	}
}

// endSecond returns the events that are ready, and reports any folding.
func (p *Publisher) endSecond() []encoded {
	ready, folded := p.outbox.endSecond()
	if folded.occurrences > 0 {
		p.folded.Add(float64(folded.occurrences))
		p.cfg.Heart.ReportFull(role.Full{
			What: "events", Holder: folded.source, Effect: "A flood of events is folded: the audit log has its total, but not its detail.",
		})
		p.floodLog.Do(func() {
			p.cfg.Logger.Warn("a flood of events is being folded", zap.String("source", folded.source), zap.Int64("count", folded.occurrences))
		})
	}
	return ready
}

// publishAll publishes the buffer in order. Whatever fails stays there and is sent again under the
// same id, by which JetStream knows a repeat.
func (p *Publisher) publishAll(ctx context.Context, ready []encoded) error {
	for chunk := range slices.Chunk(ready, maxInFlight) {
		if err := p.publish(ctx, chunk); err != nil {
			_, streamErr := streams.Ensure(ctx, p.js, Stream(p.cfg.Replicas)) // NATS may have lost the stream.
			return errors.Join(err, streamErr)
		}
		p.outbox.remove(len(chunk))
	}
	return nil
}

// publish returns nil once every event is stored. It drops one that is too large ever to be stored,
// which would otherwise hold up all that follow.
func (p *Publisher) publish(ctx context.Context, chunk []encoded) error {
	if !p.cfg.NATS.IsConnected() {
		return nats.ErrDisconnected // Sending now would only fill the reconnect buffer with copies.
	}
	var dropped int64
	acks := make([]jetstream.PubAckFuture, len(chunk))
	for i, event := range chunk {
		var err error
		acks[i], err = p.js.PublishAsync(event.kind.Subject(), event.data, jetstream.WithMsgID(event.id), jetstream.WithRetryAttempts(0))
		if err != nil && !isTooLarge(err) {
			return err
		}
	}
	for i, ack := range acks {
		err := awaitAck(ctx, ack)
		if isTooLarge(err) {
			dropped += chunk[i].count
		} else if err != nil {
			return err
		}
	}
	if dropped > 0 {
		p.dropped.Add(float64(dropped))
		p.cfg.Logger.Error("events were dropped, being past the max_payload of NATS or the stream's max_msg_size", zap.Int64("count", dropped))
	}
	return nil
}

// awaitAck takes a nil ack to mean that the event was too large to send.
func awaitAck(ctx context.Context, ack jetstream.PubAckFuture) error {
	if ack == nil {
		return nats.ErrMaxPayload
	}
	select {
	case <-ack.Ok():
		return nil
	case err := <-ack.Err():
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func isTooLarge(err error) bool {
	const pastMaxMsgSize = 10054
	refusal, refused := errors.AsType[*jetstream.APIError](err)
	return errors.Is(err, nats.ErrMaxPayload) || (refused && refusal.ErrorCode == pastMaxMsgSize)
}
