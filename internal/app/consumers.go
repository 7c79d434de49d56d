package app

import "context"

// ConsumerConfig is the settings of the audit and alerts roles.
type ConsumerConfig struct{}

func runAudit(ctx context.Context, env roleEnv) error { return idle(ctx, env) }

func runAlerts(ctx context.Context, env roleEnv) error { return idle(ctx, env) }
