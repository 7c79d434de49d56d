package consumers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/consumers/internal/alerts"
	"github.com/weir/weir/consumers/internal/oncall"
	"github.com/weir/weir/internal/policy"
)

// AlertsConfig is the settings of [RunAlerts]. Only NATS is required. Alerts always go to the log
// and to the subjects under ratelimit.v1.alert.
type AlertsConfig struct {
	NATS *nats.Conn
	// Policy is the YAML of a policy, whose alerts section has the thresholds. Nil is the platform preset.
	Policy []byte
	// PolicyUpdates replaces the policy. A wrong one is logged and ignored.
	PolicyUpdates <-chan []byte
	// Replicas is how many copies a stream that has to be created gets. The default is 1.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is the clock by which events grow old. It must agree with the limiter's.
	Now func() time.Time
	// Ready is called once this process either leads or stands by.
	Ready func()

	// PagerDutyKey is an Events API v2 integration key. With it, PagerDuty.URL defaults to PagerDuty's own.
	PagerDutyKey string
	PagerDuty    Target
	// Alertmanagers has every instance of a cluster, each by its base URL.
	Alertmanagers []Target
	Slack         Target
	Webhook       Target
}

// Target is a place that pages go to. Without a URL it is off.
type Target struct {
	URL string
	// MinSeverity is low, medium, high or critical. The default is high for PagerDuty, and otherwise low.
	MinSeverity string
}

// RunAlerts fires and resolves alerts, and delivers them, until ctx ends. Any number of processes
// may run it, and on-call is paged once. It returns nil after a clean stop.
func RunAlerts(ctx context.Context, cfg AlertsConfig) error {
	c := common{cfg.NATS, cfg.Replicas, cfg.Logger, cfg.Metrics, cfg.Now, cfg.Ready}
	js, err := c.open()
	if err != nil {
		return err
	}
	targets, err := cfg.targets()
	if err != nil {
		return err
	}
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	source, err := policy.Follow(running, cfg.Policy, cfg.PolicyUpdates, c.logger)
	if err != nil {
		return err
	}
	return unlessStopped(ctx, alerts.Run(running, alerts.Config{
		JS: js, Policy: source, Replicas: c.replicas, Targets: targets, Logger: c.logger, Metrics: c.metrics, Now: c.now, Ready: c.ready,
	}))
}

func (cfg *AlertsConfig) targets() (targets []*oncall.Target, err error) {
	add := func(label string, setting Target, build func(url string) (*oncall.Target, error)) {
		if setting.URL == "" {
			return
		}
		target, wrong := build(setting.URL)
		if wrong != nil {
			err = errors.Join(err, fmt.Errorf("%s URL: %w", label, wrong))
			return
		}
		if target.MinSeverity, wrong = policy.ParseSeverity(cmp.Or(setting.MinSeverity, string(target.MinSeverity))); wrong != nil {
			err = errors.Join(err, fmt.Errorf("%s minimum severity: %w", label, wrong))
		}
		if !slices.ContainsFunc(targets, func(other *oncall.Target) bool { return other.Name == target.Name }) {
			targets = append(targets, target)
		}
	}
	if strings.TrimSpace(cfg.PagerDutyKey) != "" {
		setting := Target{cmp.Or(cfg.PagerDuty.URL, oncall.PagerDutyURL), cfg.PagerDuty.MinSeverity}
		add("PagerDuty", setting, func(url string) (*oncall.Target, error) { return oncall.PagerDuty(url, cfg.PagerDutyKey) })
	} else if cfg.PagerDuty.URL != "" {
		err = errors.New("PagerDuty: has a URL but no key, so nobody would be paged")
	}
	for _, instance := range cfg.Alertmanagers {
		add("Alertmanager", instance, oncall.Alertmanager)
	}
	add("Slack webhook", cfg.Slack, oncall.Slack)
	add("alert webhook", cfg.Webhook, oncall.Webhook)
	return targets, err
}
