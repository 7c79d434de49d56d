// Package role holds what the Run functions of all of Weir's roles have in common.
package role

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
)

// Settings are the fields that every role's public Config has.
type Settings struct {
	NATS *nats.Conn
	// Replicas is how many copies JetStream keeps of each stream that the role creates.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	Now      func() time.Time
	// Ready is called once, when the role has started.
	Ready func()
	// Health is called with the cause when the role cannot work, and with nil when it works again.
	Health func(problem error)
}

// WithDefaults returns the settings with every optional field filled in, or says which is wrong.
func (s Settings) WithDefaults() (Settings, error) {
	s.Replicas = cmp.Or(s.Replicas, 1)
	s.Logger = cmp.Or(s.Logger, zap.NewNop())
	if s.Metrics == nil {
		s.Metrics = prometheus.NewRegistry()
	}
	if s.Now == nil {
		s.Now = time.Now
	}
	if s.Ready == nil {
		s.Ready = func() {}
	}
	if s.Health == nil {
		s.Health = func(error) {}
	}
	switch {
	case s.NATS == nil:
		return s, errors.New("Config.NATS is required")
	case s.Replicas < 1 || s.Replicas > 5:
		return s, errors.New("Config.Replicas must be from 1 to 5")
	}
	return s, nil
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
