package app

import "context"

// DashboardConfig is the settings of the dashboard.
type DashboardConfig struct{}

func (w *web) runDashboard(ctx context.Context, env roleEnv) error { return idle(ctx, env) }
