// Package service connects the limiter to NATS. It passes callers' requests to the pipeline and
// publishes the replies, answers operators' requests, and keeps the other replicas informed.
package service

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/attribute"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/keys"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/lastcall"
	"github.com/weir/weir/limiter/internal/meter"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/recording"
	"github.com/weir/weir/subjects"
)

// drainTimeout is how long a stopping replica waits for NATS to deliver its last requests and replies.
const drainTimeout = 10 * time.Second

// maxReaders keeps each reader's part of the unread bytes far above the largest request.
const maxReaders = 4

// requestKinds holds the subjects whose requests go through the pipeline.
var requestKinds = map[string]pipeline.Kind{
	subjects.CheckSubject:        pipeline.Check,
	subjects.BatchSubject:        pipeline.Batch,
	subjects.PeekSubject:         pipeline.Peek,
	subjects.UsageSubject:        pipeline.Usage,
	subjects.SettleSubject:       pipeline.Settle,
	subjects.LeaseAcquireSubject: pipeline.Acquire,
	subjects.LeaseRenewSubject:   pipeline.Renew,
	subjects.LeaseReleaseSubject: pipeline.Release,
	rpc.ChargeSubject:            pipeline.Charge,
	rpc.VoidSubject:              pipeline.Void,
}

// Config is what the service needs. Every field is required.
type Config struct {
	NATS      *nats.Conn
	Engine    *engine.Engine
	Overrides *overrides.Live
	Keys      *keys.Live
	Events    *events.Publisher
	Meter     *meter.Meter
	Logger    *zap.Logger
	Metrics   prometheus.Registerer
	// Guard stands before the handlers of operators' requests.
	Guard    admin.Guard
	AskPeers admin.AskPeers
	// LongestRoundTrip is the most that the store can take over one check.
	LongestRoundTrip time.Duration
	// Replica is this replica's name, which no other has.
	Replica string
	// Observers are told the outcome of each request.
	Observers []pipeline.Observer
	// These supply the reply to an operator's status request.
	StoreStatus      func() admin.StoreStatus
	Tallies          func() map[string]admin.Tally
	Adaptations      func() []admin.Adaptation
	CooldownsInForce func() int
	// Roster lists the replicas that this one has heard of.
	Roster func() admin.Roster
	// Ready is called once requests are being answered, with the way in for callers in this process.
	Ready func(direct.Limiter)
}

type service struct {
	Config
	started  time.Time
	pipeline *pipeline.Pipeline
	// recordings holds the calls that wait for `weir record`.
	recordings *recording.Recordings
	lastCalls  *lastcall.Table
	// publishFailures keeps a flood of failed publishes from flooding the log too.
	publishFailures rate.Sometimes
}

// Run answers until ctx ends. It then answers what it has accepted, and returns.
func Run(ctx context.Context, cfg Config) error {
	s := &service{Config: cfg, started: time.Now(), publishFailures: rate.Sometimes{Interval: time.Second}}
	s.recordings, s.lastCalls = recording.New(cfg.Engine), lastcall.New()
	if trace.IsOn() {
		cfg.Observers = append(slices.Clip(cfg.Observers), spanRecorder{})
	}
	s.pipeline = pipeline.Start(pipeline.Config{
		Engine: cfg.Engine, Observers: append([]pipeline.Observer{settlementForwarder{s}, s.recordings, callRecorder{s.lastCalls}}, cfg.Observers...),
		Reply: s.publish, MaxReplyBytes: cfg.NATS.MaxPayload, Metrics: cfg.Metrics, LongestRoundTrip: cfg.LongestRoundTrip,
	})
	defer cfg.Overrides.Audit(cfg.Events, s.auditChange)()
	defer cfg.Keys.Audit(cfg.Events)()
	watching, stopWatching := context.WithCancel(ctx)
	var watchers sync.WaitGroup
	watchers.Go(func() { s.lastCalls.Sweep(watching, cfg.Engine.Now) })
	watchers.Go(func() { s.keepTellingTurns(watching) })
	subs, err := s.subscribe(watching, &watchers)
	if err == nil {
		cfg.Ready(s)
		<-ctx.Done()
	}
	stopWatching()
	watchers.Wait()

	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainTimeout)
	defer cancel()
	rpc.Drain(draining, subs...)
	s.pipeline.Close()
	if s.NATS.IsConnected() {
		_ = s.NATS.FlushWithContext(draining) // An embedded NATS stops next, and must have read the last replies.
	}
	return err
}

// subscribe returns the subscriptions that were made, even if one failed. Until ctx ends, watchers
// look for a backlog in those that can be flooded.
func (s *service) subscribe(ctx context.Context, watchers *sync.WaitGroup) ([]*nats.Subscription, error) {
	var subs []*nats.Subscription
	var failure error
	add := func(sub *nats.Subscription, err error) {
		if err != nil {
			failure = fmt.Errorf("subscribe: %w", err)
		} else {
			subs = append(subs, sub)
		}
	}
	for subject := range requestKinds {
		for range s.readers() {
			add(s.read(ctx, subject, watchers))
		}
	}
	s.subscribePeers(add)
	adminSubs, err := s.Guard.Serve(s.adminHandlers()...)
	subs = append(subs, adminSubs...)
	if err := cmp.Or(failure, err); err != nil {
		return subs, err
	}
	return subs, s.NATS.Flush()
}

// readers is how many subscriptions share each subject, each with a goroutine that parses its requests. One
// parses faster than one partition of the store can count.
func (s *service) readers() int {
	return min(s.Engine.Store.Partitions(), runtime.GOMAXPROCS(0), maxReaders)
}

// read makes one of a subject's subscriptions. Together they hold as much as a single one would.
func (s *service) read(ctx context.Context, subject string, watchers *sync.WaitGroup) (*nats.Subscription, error) {
	kind, unread := requestKinds[subject], new(backlog)
	sub, err := s.NATS.QueueSubscribe(subject, rpc.QueueGroup, func(msg *nats.Msg) {
		s.pipeline.Submit(pipeline.Request{
			Kind: kind, Text: msg.Data, ReplyTo: msg.Reply, Overdue: unread.nextIsOverdue(), Trace: trace.Receive(msg),
		})
	})
	if err != nil {
		return nil, err
	}
	s.Guard.Heart.Announce(sub)
	if kind == pipeline.Check || kind == pipeline.Batch {
		watchers.Go(func() { unread.watch(ctx, sub) })
	}
	return sub, sub.SetPendingLimits(nats.DefaultSubPendingMsgsLimit/s.readers(), nats.DefaultSubPendingBytesLimit/s.readers())
}

// Serves implements [direct.Limiter].
func (s *service) Serves(subject string) bool {
	_, served := requestKinds[subject]
	return served
}

// Submit implements [direct.Limiter].
func (s *service) Submit(subject string, data []byte, header nats.Header, patience time.Duration, reply func([]byte)) {
	s.pipeline.Submit(pipeline.Request{
		Kind: requestKinds[subject], Text: data, Reply: reply, Patience: patience,
		Trace: trace.Receive(&nats.Msg{Subject: subject, Header: header}),
	})
}

// publish does nothing without a subject, which is the case for a request that wants no reply.
func (s *service) publish(subject string, text []byte) {
	if subject == "" {
		return
	}
	if err := s.NATS.Publish(subject, text); err != nil {
		s.publishFailures.Do(func() { s.Logger.Warn("cannot send a reply, or a message to the other replicas", zap.Error(err)) })
	}
}

// spanRecorder is the observer that gives each outcome of a traced request a span. It names no user,
// token or address, because traces are read more widely than the audit log is.
type spanRecorder struct{}

func (spanRecorder) Observe(outcome *pipeline.Outcome) {
	if outcome.Trace == nil {
		return
	}
	span := outcome.Trace.Span(outcome.Index)
	if decision := outcome.Decision; decision != nil && span.IsRecording() {
		span.SetAttributes(
			attribute.String("weir.resource", strings.Clone(decision.Resource)),
			attribute.Bool("weir.allowed", decision.Allowed),
			attribute.Bool("weir.degraded", decision.Degraded),
		)
		if decision.Rule != "" {
			span.SetAttributes(attribute.String("weir.rule", decision.Rule), attribute.Int64("weir.remaining", decision.Remaining))
		}
		if !decision.Allowed {
			span.SetAttributes(attribute.String("weir.reason", string(decision.Reason)))
		}
	}
	trace.End(span, outcome.Err)
}
