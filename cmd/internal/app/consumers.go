package app

import (
	"context"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/consumers/usage"
	"github.com/weir/weir/internal/auditlog"
)

// ConsumerConfig is the settings of the audit and alerts roles.
type ConsumerConfig struct {
	AuditMongo         string `group:"Audit" placeholder:"URI" help:"Write the audit log to this MongoDB's collection auditLog, instead of to files in --data."`
	AuditRetentionDays int    `group:"Audit" default:"90" help:"Days that audit files are kept. 0 keeps them for ever."`
	AuditDailySize     string `group:"Audit" default:"256MiB" help:"Size at which a day's audit file keeps only totals."`

	PagerDutyKey            string   `group:"On-call" name:"pagerduty-key" placeholder:"KEY" help:"PagerDuty Events v2 integration key."`
	PagerDutyURL            string   `group:"On-call" name:"pagerduty-url" placeholder:"URL" help:"PagerDuty's endpoint, if not that of the US region."`
	PagerDutyMinSeverity    string   `group:"On-call" name:"pagerduty-min-severity" default:"high" help:"low, medium, high or critical."`
	Alertmanager            []string `group:"On-call" placeholder:"URL" help:"Base URL of each Alertmanager instance."`
	AlertmanagerMinSeverity string   `group:"On-call" default:"low" help:"low, medium, high or critical."`
	SlackWebhook            string   `group:"On-call" placeholder:"URL" help:"Slack incoming webhook."`
	SlackMinSeverity        string   `group:"On-call" default:"low" help:"low, medium, high or critical."`
	AlertWebhook            string   `group:"On-call" placeholder:"URL" help:"Post each alert here as JSON."`
	AlertWebhookMinSeverity string   `group:"On-call" default:"low" help:"low, medium, high or critical."`
	DashboardURL            string   `group:"On-call" name:"dashboard-url" placeholder:"URL" help:"Where on-call reaches the dashboard. Each alert then links to its subject's page."`
}

func runAudit(ctx context.Context, env roleEnv) error {
	flags := &env.Config.Consumers
	dayBytes, err := parseSize("--audit-daily-size", flags.AuditDailySize, 1<<20)
	if err != nil {
		return err
	}
	return audit.Run(ctx, audit.Config{
		Env: env.Env,
		Dir: string(auditlog.In(env.Config.Data)), RetentionDays: flags.AuditRetentionDays, DayBytes: dayBytes, MongoURI: flags.AuditMongo,
	})
}

func runAlerts(ctx context.Context, env roleEnv) error {
	flags := &env.Config.Consumers
	cfg := alerts.Config{
		Env:          env.Env,
		PagerDutyKey: flags.PagerDutyKey,
		DashboardURL: flags.DashboardURL,
		PagerDuty:    alerts.Target{URL: flags.PagerDutyURL, MinSeverity: flags.PagerDutyMinSeverity},
		Slack:        alerts.Target{URL: flags.SlackWebhook, MinSeverity: flags.SlackMinSeverity},
		Webhook:      alerts.Target{URL: flags.AlertWebhook, MinSeverity: flags.AlertWebhookMinSeverity},
	}
	for _, url := range flags.Alertmanager {
		cfg.Alertmanagers = append(cfg.Alertmanagers, alerts.Target{URL: url, MinSeverity: flags.AlertmanagerMinSeverity})
	}
	return alerts.Run(ctx, cfg)
}

func runUsage(ctx context.Context, env roleEnv) error {
	return usage.Run(ctx, usage.Config{Env: env.Env})
}
