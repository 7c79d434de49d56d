package app

import (
	"context"

	"github.com/weir/weir/internal/dashboard"
)

// DashboardConfig is the settings of the dashboard.
type DashboardConfig struct {
	Token string `name:"dashboard-token" placeholder:"TOKEN" help:"Password of the dashboard. Without it, the dashboard works only when --http is a loopback address."`
}

func (w *web) runDashboard(ctx context.Context, env roleEnv) error {
	d := dashboard.New(ctx, dashboard.Config{NATS: env.NATS, Token: env.Config.Dashboard.Token, Loopback: w.loopback})
	if w.dashboardOff = d.Off(); w.dashboardOff {
		env.Logger.Warn("the dashboard is off: --http is not a loopback address, so it needs --dashboard-token")
	}
	d.Mount(w.mux)
	env.Ready()
	d.Record(ctx)
	return nil
}
