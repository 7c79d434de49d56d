// Package adaptive lowers limits while a service reports that it is slow or failing, and raises them as
// it recovers.
//
// Each entry of the policy's adaptive section has a factor, which the engine applies to its rules' limits.
// controller.go works the factor out, as a pure function. Every replica hears the load reports and measures
// what it admits, but only the oldest takes the steps, and the others copy it. So all show the same limit,
// a new replica starts with the factor in force, and each change is one event.
package adaptive

import (
	"context"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/subjects"
)

// tickInterval is how often a replica looks whether a step is due.
const tickInterval = 100 * time.Millisecond

// Config is what an [Adapter] needs. Every field is required.
type Config struct {
	NATS    *nats.Conn
	Replica string
	Policy  func() *policy.Policy
	Events  *events.Publisher
	Logger  *zap.Logger
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Adapter keeps one replica's factors. It is a [pipeline.Observer], and the engine's Factors. It makes no
// use of NATS until the policy has an adaptive section.
type Adapter struct {
	Config
	// entries is replaced when the policy's section changes, so that checks read it without a lock.
	entries atomic.Pointer[map[string]*entry]

	// mu guards what follows, and the fields of each entry that say so.
	mu       sync.Mutex
	followed *policy.Policy
	peers    peers
	subs     []*nats.Subscription
	metrics  *metrics

	stop    context.CancelFunc
	running sync.WaitGroup
}

// entry is a replica's knowledge of one entry of the policy's adaptive section.
type entry struct {
	// factor holds the bits of state.Factor.
	factor atomic.Uint64
	meter  meter

	// These need the adapter's lock.
	settings *policy.Adaptive
	state    state
	// reports are those that have come since collecting. Fresh says that one has come since the last step.
	reports             []subjects.Load
	fresh               bool
	collecting, stepped time.Time
	used                use
}

func (e *entry) set(s state) {
	e.state = s
	e.factor.Store(math.Float64bits(s.Factor))
}

// Start returns an adapter that works until [Adapter.Close].
func Start(cfg Config) *Adapter {
	ctx, stop := context.WithCancel(context.Background())
	a := &Adapter{Config: cfg, stop: stop}
	a.entries.Store(&map[string]*entry{})
	a.tick()
	a.running.Go(func() {
		for retry.Sleep(ctx, tickInterval) == nil {
			a.tick()
		}
	})
	return a
}

// Close stops the adapter.
func (a *Adapter) Close() {
	a.stop()
	a.running.Wait()
	for _, sub := range a.subs {
		_ = sub.Unsubscribe() // It fails only on a closed connection.
	}
}

// Factor implements the engine's Factors.
func (a *Adapter) Factor(settings *policy.Adaptive) float64 {
	if e := (*a.entries.Load())[settings.Name]; e != nil {
		return max(math.Float64frombits(e.factor.Load()), settings.Floor)
	}
	return 1
}

// Observe implements [pipeline.Observer]. It measures what is admitted.
func (a *Adapter) Observe(outcome *pipeline.Outcome) {
	if !outcome.Charged() || len(outcome.Task.Policy.Adaptive) == 0 {
		return
	}
	task, entries := outcome.Task, *a.entries.Load()
	for i := range task.Gates {
		gate := &task.Gates[i]
		for _, settings := range gate.Rule.Adaptive {
			// A spared call matters only where it uses up a counter that the other tiers are held to.
			apart := settings.Spares(task.Call, gate) && (gate.Rule.IsBucket() || len(gate.Rule.Per) > 0)
			if e := entries[settings.Name]; e != nil && !apart && gate.Limit.Count > 0 {
				e.meter.add(gate, task.Adaptation(gate).Usual, task.Usage()[i].Used)
			}
		}
	}
}

// Status describes every entry, in the order of the policy.
func (a *Adapter) Status() (all []admin.Adaptation) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, settings := range a.followed.Adaptive {
		s := (*a.entries.Load())[settings.Name].state
		all = append(all, admin.Adaptation{
			Name: settings.Name, Service: settings.Service, Rules: settings.Rules, Factor: rounded(s.Factor), Since: s.Since, Cause: s.Cause,
		})
	}
	return all
}

func rounded(factor float64) float64 { return math.Floor(factor*10_000+1e-6) / 10_000 }

func (a *Adapter) tick() {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := a.Now()
	a.followPolicy(now)
	entries := *a.entries.Load()
	if len(entries) == 0 {
		return
	}
	leads, changed := a.peers.leads(a.Replica), false
	for _, e := range entries {
		// A step waits a little for a report that is about due, so that it is judged as soon as it comes.
		if elapsed := now.Sub(e.stepped); elapsed >= stepInterval*3/2 || (e.fresh && elapsed >= stepInterval-2*tickInterval) {
			a.step(e, leads, now)
			changed = true
		}
	}
	a.tellPeers(changed, leads)
}

// followPolicy keeps the state of each entry that a new policy still has for the same service.
func (a *Adapter) followPolicy(now time.Time) {
	current := a.Policy()
	if current == a.followed {
		return
	}
	a.followed = current
	if a.metrics == nil && len(current.Adaptive) > 0 {
		a.connect()
	}
	dropped, entries := maps.Clone(*a.entries.Load()), map[string]*entry{}
	for _, settings := range current.Adaptive {
		e := dropped[settings.Name]
		if e == nil || e.settings.Service != settings.Service {
			e = &entry{collecting: now, stepped: now}
			e.set(state{Factor: 1})
		} else {
			delete(dropped, settings.Name)
		}
		e.settings, entries[settings.Name] = settings, e
	}
	a.entries.Store(&entries)
	for _, e := range dropped {
		if e.state.Factor < 1 && a.peers.leads(a.Replica) {
			a.announce(e.settings, e.state, state{Factor: 1})
		}
	}
}

func (a *Adapter) connect() {
	a.metrics, a.peers = newMetrics(a.Metrics, gauges{a}), newPeers(a.NATS, a.Replica)
	keep := func(sub *nats.Subscription, err error) {
		if err != nil {
			a.Logger.Error("cannot subscribe to a subject that adaptive limits need", zap.Error(err))
			return
		}
		a.subs = append(a.subs, sub)
	}
	keep(a.NATS.Subscribe(subjects.LoadSubject, a.hearReport))
	keep(a.peers.Listen(a.hearPeer))
}

func (a *Adapter) step(e *entry, leads bool, now time.Time) {
	e.used = e.meter.take(now.Sub(e.stepped))
	reported := summarise(e.reports, now.Sub(e.collecting))
	e.stepped, e.fresh = now, false
	// A quiet service's reports are collected until they cover enough calls.
	if reported.calls == 0 || reported.calls >= fewestCalls || reported.length >= silence {
		e.reports, e.collecting = e.reports[:0], now
	}
	if !leads {
		return
	}
	before := e.state
	e.set(before.step(e.settings, reported, a.peers.totalUse(e.settings.Name, e.used), now))
	a.announce(e.settings, before, e.state)
}

// announce emits an event for each fall of a factor, and for its return to 1.
func (a *Adapter) announce(settings *policy.Adaptive, before, after state) {
	event := events.Event{Type: events.Adaptive, Adaptive: settings.Name, Service: settings.Service, Factor: rounded(after.Factor)}
	switch {
	case after.Factor < before.Factor:
		event.Status, event.Detail, event.Since = events.Lowered, after.Cause, after.Since
	case after.Factor == 1 && before.Factor < 1:
		event.Status, event.Since = events.Restored, before.Since
	default:
		return
	}
	a.Events.Emit(event)
	if before.Factor == 1 || after.Factor == 1 {
		a.Logger.Info("adaptive limits "+event.Status, zap.String("name", settings.Name), zap.Float64("factor", event.Factor), zap.String("cause", after.Cause))
	}
}
