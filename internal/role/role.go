// Package role holds what the Run functions of all of Weir's roles have in common.
package role

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
)

// flushTimeout is how long a role that has started waits for NATS to confirm its subscriptions.
const flushTimeout = 2 * time.Second

// Env is what every role is given. Only NATS is required.
type Env struct {
	// NATS must reach a server with JetStream, and should reconnect without limit. The role does not close it.
	NATS *nats.Conn
	// JS is the role's only way to JetStream. The default reaches the one of NATS's own domain.
	JS jetstream.JetStream
	// Policy is the text of a policy file. The default is the platform preset.
	Policy []byte
	// PolicyUpdates delivers new texts. A wrong one is logged, and the policy in force stays.
	PolicyUpdates <-chan []byte
	// PolicyProblem says why the newest policy is not in force, or returns "". Heartbeats carry that.
	PolicyProblem func() string
	// Replicas is how many copies JetStream keeps of each stream that the role creates.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is for tests, in which every role must get the same clock. A limiter gives it to Redis too.
	Now func() time.Time
	// Ready is called once, when the role has started.
	Ready func()
	// Health is called with the cause when the role cannot work, and with nil when it works again.
	Health func(problem error)

	// [Env.Start] sets the rest. The role tells on-call through Heart. What it sets in Problems goes both
	// there and to Health.
	Heart    *Heart
	Problems *Problems
	// ready is closed when the role has started.
	ready chan struct{}
}

// WithDefaults returns the environment with every optional field filled in, or says which is wrong.
func (e Env) WithDefaults() (Env, error) {
	e.Replicas = cmp.Or(e.Replicas, 1)
	e.Logger = cmp.Or(e.Logger, zap.NewNop())
	if e.Metrics == nil {
		e.Metrics = prometheus.NewRegistry()
	}
	if e.Now == nil {
		e.Now = time.Now
	}
	if e.Ready == nil {
		e.Ready = func() {}
	}
	if e.Health == nil {
		e.Health = func(error) {}
	}
	switch {
	case e.NATS == nil:
		return e, errors.New("Config.NATS is required")
	case e.Replicas < 1 || e.Replicas > 5:
		return e, errors.New("Config.Replicas must be from 1 to 5")
	case e.JS == nil:
		e.JS = streams.New(e.NATS, "", streams.Budget{})
	}
	return e, nil
}

// Start fills in the defaults, and sends the heartbeats of a new replica of the role until Heart is
// stopped. A role calls it before it waits for anything, so that on-call hears of one that cannot start.
func (e *Env) Start(role string) (err error) {
	if *e, err = e.WithDefaults(); err != nil {
		return fmt.Errorf("%s: %w", role, err)
	}
	heart, health, announce, ready := startHeart(e.NATS, role, "", e.PolicyProblem), e.Health, e.Ready, make(chan struct{})
	e.Heart, e.ready = heart, ready
	e.Problems = NewProblems(func(problem error) {
		health(problem)
		heart.SetProblem(problem)
	})
	e.Ready = func() {
		// The server must know of the role's subscriptions first. If it is away, they are sent on reconnecting.
		_ = e.NATS.FlushTimeout(flushTimeout)
		close(ready)
		announce()
	}
	return nil
}

// AwaitJetStream is [streams.Retry]. Until the role has started, what it waits for is the role's problem.
func (e *Env) AwaitJetStream(ctx context.Context, attempt func() error) error {
	return streams.Retry(ctx, e.Logger, func() error {
		err := attempt()
		select {
		case <-e.ready:
			e.Problems.Set("starting", nil)
		default:
			e.Problems.Set("starting", UnlessStopped(ctx, err))
		}
		return err
	})
}

// UnlessStopped returns err, or nil if the role has been asked to stop. A start that is cut short
// fails in many ways, and none of them is a failure of the role.
func UnlessStopped(ctx context.Context, err error) error {
	select {
	case <-ctx.Done():
		return nil
	default:
		return err
	}
}

// Problems collects what is wrong with each part of a role, so that one part's recovery does not
// hide another's failure. A nil *Problems ignores what it is told.
type Problems struct {
	report func(error)

	mu     sync.Mutex
	byPart map[string]error
}

// NewProblems returns a collection that calls report whenever a part starts or stops failing.
// The error names every failing part, and is nil when there is none.
func NewProblems(report func(error)) *Problems {
	return &Problems{report: report, byPart: map[string]error{}}
}

// Set records why a part cannot work. A nil error records that it works.
func (p *Problems) Set(part string, err error) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, failing := p.byPart[part]; !failing && err == nil {
		return
	}
	delete(p.byPart, part)
	if err != nil {
		p.byPart[part] = fmt.Errorf("%s: %w", part, err)
	}
	var all []error
	for _, name := range slices.Sorted(maps.Keys(p.byPart)) {
		all = append(all, p.byPart[name])
	}
	p.report(errors.Join(all...))
}
