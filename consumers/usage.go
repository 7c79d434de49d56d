package consumers

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/consumers/internal/usage"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
)

// UsageConfig is the settings of [RunUsage]. Only NATS is required.
type UsageConfig struct {
	role.Env
}

// RunUsage keeps the history of what metered rules admit, and answers requests for reports, until ctx
// ends. Any number of processes may run it. It stores nothing until a rule has a meter.
func RunUsage(ctx context.Context, cfg UsageConfig) error {
	settings, err := cfg.WithDefaults()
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
	return usage.Run(running, usage.Config{Env: settings, JS: js, Policy: source})
}
