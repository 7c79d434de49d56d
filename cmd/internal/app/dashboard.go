package app

import (
	"context"
	"regexp"
	"slices"

	"github.com/weir/weir/cmd/internal/dashboard"
)

// DashboardConfig is the settings of the dashboard.
type DashboardConfig struct {
	Token string `name:"dashboard-token" placeholder:"TOKEN" help:"Password of the dashboard. Without it, the dashboard works only when --http is a loopback address."`
}

func (s *service) runDashboard(ctx context.Context, env roleEnv) error {
	d := dashboard.New(ctx, dashboard.Config{
		NATS: env.NATS, Domain: env.Config.Access.Domain,
		CommandNATS: commandNATS(s.addresses.NATS), Token: env.Config.Dashboard.Token, Loopback: s.http.loopback,
	})
	s.http.dashboardOff = d.Off()
	if d.Off() {
		env.Logger.Warn("the dashboard is off: --http is not a loopback address, so it needs --dashboard-token")
	}
	d.Mount(s.http.mux)
	env.Ready()
	// Of the users in docker/nats.conf, only the limiter may ask.
	d.Record(ctx, s.embedded != nil || slices.Contains(env.Config.Roles, "limiter"))
	return nil
}

// urlCredentials matches the user, password or token of each URL in a list, and captures what comes before it.
var urlCredentials = regexp.MustCompile(`((?:^|,)\s*(?:\w+://)?)[^,]*@`)

// commandNATS returns the --nats with which a command reaches this deployment, or "" if it needs none.
// It leaves out the process's credentials, which are not the reader's to have.
func commandNATS(urls string) string {
	if urls = urlCredentials.ReplaceAllString(urls, "$1"); urls == DefaultNATS {
		return ""
	}
	return urls
}
