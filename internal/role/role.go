// Package role holds what the Run functions of all of Weir's roles have in common.
package role

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
)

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
	case e.JS != nil:
		return e, nil
	}
	var err error
	e.JS, err = jetstream.New(e.NATS)
	return e, err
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
