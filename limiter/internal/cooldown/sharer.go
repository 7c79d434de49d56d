package cooldown

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/subjects"
)

const (
	// liftPrefix and a replica's name make the subject on which it confirms that it has heard of a lift.
	liftPrefix = rpc.InternalPrefix + "peer.lift."
	// newsInterval is how often a replica tells the others what it has refused.
	newsInterval = 100 * time.Millisecond
	// entriesPerMessage of the largest size fit NATS's default max_payload.
	entriesPerMessage = 128
	// rivalsHeardWithin is how long a replica waits before it audits a cooldown that it began. If another
	// began the same one a moment earlier, only that one audits it.
	rivalsHeardWithin = 500 * time.Millisecond
	sweepInterval     = 5 * time.Second
)

// Config is what a [Sharer] needs. Every field is required.
type Config struct {
	NATS *nats.Conn
	JS   jetstream.JetStream
	// Replicas is how many copies JetStream keeps of the cooldowns.
	Replicas int
	Replica  string
	Policy   func() *policy.Policy
	Events   *events.Publisher
	Guard    admin.Guard
	AskPeers admin.AskPeers
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	Now      func() time.Time
}

// Sharer is the [pipeline.Observer] that makes one replica's table part of the deployment's. Until the
// policy has a cooldown, it only answers operators.
type Sharer struct {
	Config
	table   *Table
	peers   rpc.Peers
	started *prometheus.CounterVec
	subs    []*nats.Subscription
	// storage is nil until the policy has a cooldown.
	storage atomic.Pointer[storage]
	// unaudited holds the cooldowns that this replica began, oldest first.
	unaudited []begun

	stop    context.CancelFunc
	running sync.WaitGroup
}

type begun struct {
	record *Record
	told   time.Time
}

// Start returns a sharer that works until [Sharer.Close]. If the policy has cooldowns, it first loads
// those that are stored.
func Start(cfg Config) *Sharer {
	ctx, stop := context.WithCancel(context.Background())
	s := &Sharer{Config: cfg, table: NewTable(cfg.Replica), peers: rpc.NewPeers(cfg.NATS, "cooldown", cfg.Replica), stop: stop}
	s.connectIfNeeded(ctx)
	subs, err := s.Guard.Serve(admin.ListCooldowns.HandledBy(s.list), admin.LiftCooldown.HandledBy(s.lift))
	s.keep(err, subs...)
	s.running.Go(func() { s.runPeriodicTasks(ctx) })
	return s
}

// Close tells, audits and stores what is left. Call it after the last outcome.
func (s *Sharer) Close() {
	s.stop()
	s.running.Wait()
	for _, sub := range s.subs {
		_ = sub.Unsubscribe() // It fails only on a closed connection.
	}
	if s.storage.Load() == nil {
		return
	}
	s.tellPeers()
	s.auditToldBefore(time.Now().Add(time.Hour))
	s.storage.Load().close()
}

// Observe implements [pipeline.Observer].
func (s *Sharer) Observe(outcome *pipeline.Outcome) {
	if d := outcome.Decision; d != nil && (!d.Allowed || len(d.Shadow) > 0) && outcome.Task.Policy.HasCooldowns() && !outcome.Task.IsTrial() {
		s.table.Count(outcome.Task, outcome.Age, s.Now())
	}
}

// Until implements the engine's Cooldowns.
func (s *Sharer) Until(gate *policy.Gate, now time.Time) time.Time { return s.table.Until(gate, now) }

// Lift implements the engine's Cooldowns. Before the operator is answered, the other replicas are told and
// the lift is stored, so that the cooldown does not come back if this replica is killed.
func (s *Sharer) Lift(counter string, now time.Time) {
	s.table.Lift(counter, now)
	lift := s.table.record(counter, now)
	if lift == nil { // The table is full, and had no cooldown of this counter.
		return
	}
	s.publish(News{Records: []*Record{lift}})
	if storage := s.storage.Load(); storage != nil {
		storage.tryToWrite(lift)
	}
}

// InForce is how many cooldowns are in force.
func (s *Sharer) InForce() (count int) {
	s.table.inForce(s.Policy(), s.Now(), func(*Record) { count++ })
	return count
}

func (s *Sharer) runPeriodicTasks(ctx context.Context) {
	news, sweeps := time.Tick(newsInterval), time.Tick(sweepInterval)
	for {
		select {
		case <-ctx.Done():
			return
		case <-sweeps:
			s.table.Sweep(s.Now())
		case <-news:
			if s.connectIfNeeded(ctx); s.storage.Load() != nil {
				s.tellPeers()
				s.auditToldBefore(time.Now().Add(-rivalsHeardWithin))
			}
		}
	}
}

// connectIfNeeded starts sharing, the first time that it finds a cooldown in the policy.
func (s *Sharer) connectIfNeeded(ctx context.Context) {
	if s.storage.Load() != nil || !s.Policy().HasCooldowns() {
		return
	}
	s.registerMetrics()
	news, newsErr := s.peers.Listen(s.hearPeer)
	lifts, liftsErr := rpc.Handle(s.NATS, liftPrefix+subjects.Escape(s.Replica), s.confirmLift)
	s.keep(errors.Join(newsErr, liftsErr), news, lifts)
	s.storage.Store(openStorage(ctx, &s.Config, func(records []*Record) { s.table.Hear(News{Records: records}, s.Now()) }))
}

// keep holds subscriptions until [Sharer.Close], and logs why any could not be made.
func (s *Sharer) keep(err error, subs ...*nats.Subscription) {
	s.subs = append(s.subs, subs...)
	if err != nil {
		s.Logger.Error("cannot subscribe to a subject that cooldowns need", zap.Error(err))
	}
}

func (s *Sharer) hearPeer(msg *nats.Msg) {
	var news News
	if json.Unmarshal(msg.Data, &news) == nil {
		s.table.Hear(news, s.Now())
	}
}

func (s *Sharer) tellPeers() {
	news := s.table.TakeNews()
	for records := range slices.Chunk(news.Records, entriesPerMessage) {
		s.publish(News{Records: records})
	}
	for refusals := range slices.Chunk(news.Refusals, entriesPerMessage) {
		s.publish(News{Refusals: refusals})
	}
	for _, record := range news.Records {
		if record.Lifted {
			s.storage.Load().save(record)
		} else {
			s.unaudited = append(s.unaudited, begun{record, time.Now()})
		}
	}
}

// publish may lose the news. Lost refusals only delay a cooldown, and records also travel through storage.
func (s *Sharer) publish(news News) {
	text, _ := json.Marshal(news) // Plain fields always encode.
	s.peers.Tell(text)
}

// auditToldBefore audits and stores the cooldowns that the others were told of before a moment, unless a
// rival has replaced them.
func (s *Sharer) auditToldBefore(moment time.Time) {
	for len(s.unaudited) > 0 && s.unaudited[0].told.Before(moment) {
		record := s.unaudited[0].record
		s.unaudited = s.unaudited[1:]
		standing := cmp.Or(s.table.record(record.Counter, record.Since), record)
		if standing == record {
			s.storage.Load().save(record)
		} else if standing.rivals(record) {
			continue
		}
		s.audit(record)
	}
}

func (s *Sharer) audit(record *Record) {
	length := record.Until.Sub(record.Since)
	s.started.WithLabelValues(record.Rule).Inc()
	s.Events.Emit(events.Event{
		Type: events.Cooldown, Time: record.Since, Rule: record.Rule, Resource: record.Resource, Shadow: record.Shadow,
		Tenant: record.Tenant, User: record.User, Principal: record.Principal, IP: record.IP,
		Detail: fmt.Sprintf("step %d, for %s, until %s", record.Step, policy.FormatDuration(length), record.Until.Format(time.RFC3339)),
	})
}

func (s *Sharer) registerMetrics() {
	with := promauto.With(s.Metrics)
	s.started = with.NewCounterVec(prometheus.CounterOpts{
		Name: "weir_cooldowns_total", Help: "Cooldowns that this replica began, including those of shadow rules.",
	}, []string{"rule"})
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_cooldowns_in_force", Help: "Cooldowns in force. Every replica knows them all.",
	}, func() float64 { return float64(s.InForce()) })
	with.NewCounterFunc(prometheus.CounterOpts{
		Name: "weir_cooldown_overflows_total", Help: "Refusals that could not count towards a cooldown, because their tenant's share of the table is full.",
	}, func() float64 {
		s.table.mu.Lock()
		defer s.table.mu.Unlock()
		return float64(s.table.overflows)
	})
}

func (s *Sharer) list(_ context.Context, r admin.CooldownsRequest) (admin.Cooldowns, error) {
	return s.table.List(s.Policy(), r.After, s.Now()), nil
}

func (s *Sharer) lift(ctx context.Context, r admin.LiftRequest) (admin.Cooldown, error) {
	now := s.Now()
	record := s.table.record(strings.TrimSpace(r.Counter), now)
	if record == nil || !now.Before(record.Until) {
		return admin.Cooldown{}, rpc.Errorf(subjects.UnknownID, "counter: no cooldown is in force on %.100q", r.Counter)
	}
	s.Lift(record.Counter, now)
	event := events.OperatorAct("cooldown.lift", r.By, r.Reason)
	event.Rule, event.Tenant, event.User, event.Principal = record.Rule, record.Tenant, record.User, record.Principal
	event.AddressFingerprint = events.AddressFingerprint(record.IP)
	s.Events.Emit(event)
	s.Logger.Info("operator act", zap.String("act", "cooldown.lift"), zap.String("by", r.By), zap.String("counter", record.Counter))
	lift := s.table.record(record.Counter, now)
	if lift == nil {
		return record.Cooldown, nil
	}
	return record.Cooldown, s.AskPeers(ctx, liftPrefix, News{Records: []*Record{lift}}, "limiter")
}

func (s *Sharer) confirmLift(_ context.Context, news News) (struct{}, error) {
	s.table.Hear(news, s.Now())
	return struct{}{}, nil
}
