package consumers

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/consumers/internal/usage"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
)

// UsageConfig is the settings of [RunUsage]. Only NATS is required.
type UsageConfig struct {
	NATS *nats.Conn
	// Policy is the YAML of the limiters' policy. Nil is the platform preset.
	Policy []byte
	// PolicyUpdates replaces the policy. A wrong one is logged and ignored.
	PolicyUpdates <-chan []byte
	// Replicas is how many copies JetStream keeps of the history. The default is 1.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is for tests. It says which periods have ended, so it must agree with the limiter's.
	Now func() time.Time
	// Ready is called once, when requests are being answered.
	Ready func()
	// Health is called with the cause when the history cannot be written, and with nil when it can.
	Health func(problem error)
}

// RunUsage keeps the history of what metered rules admit, and answers requests for reports, until ctx
// ends. Any number of processes may run it. It stores nothing until a rule has a meter.
func RunUsage(ctx context.Context, cfg UsageConfig) error {
	settings, err := role.Settings{
		NATS: cfg.NATS, Replicas: cfg.Replicas, Logger: cfg.Logger, Metrics: cfg.Metrics, Now: cfg.Now, Ready: cfg.Ready, Health: cfg.Health,
	}.WithDefaults()
	if err != nil {
		return err
	}
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	source, err := policy.Follow(running, cfg.Policy, cfg.PolicyUpdates, settings.Logger)
	if err != nil {
		return err
	}
	js, err := jetstream.New(cfg.NATS)
	if err != nil {
		return err
	}
	return usage.Run(running, usage.Config{Settings: settings, JS: js, Policy: source})
}
