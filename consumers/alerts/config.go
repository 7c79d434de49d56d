package alerts

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
)

// Config is the settings of [Run]. Only NATS is required. Alerts always go to the log
// and to the subjects under ratelimit.v1.alert.
type Config struct {
	role.Env

	// PagerDutyKey is an Events API v2 integration key. With it, PagerDuty.URL defaults to PagerDuty's own.
	PagerDutyKey string
	PagerDuty    Target
	// Alertmanagers has every instance of a cluster, each by its base URL.
	Alertmanagers []Target
	Slack         Target
	Webhook       Target
	// DashboardURL is where on-call reaches the dashboard. With it, each alert links to its subject's page.
	DashboardURL string
}

// Target is a place that pages go to. Without a URL it is off.
type Target struct {
	URL string
	// MinSeverity is low, medium, high or critical. The default is high for PagerDuty, and otherwise low.
	MinSeverity string
}

// parseDashboardURL returns the URL without a last slash. It goes into every page, so it may hold no credentials.
func parseDashboardURL(text string) (string, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return "", nil
	}
	parsed, err := url.Parse(text)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Host == "" || strings.ContainsAny(text, "@?#") {
		return "", errors.New("dashboard URL: must be such as https://weir.example.com, with no password, ? or #")
	}
	return strings.TrimRight(parsed.String(), "/"), nil
}

// targets builds the on-call targets that are set. Its error names every setting that is wrong.
func (cfg *Config) targets() (targets []*oncall.Target, err error) {
	add := func(label string, setting Target, build func(url string) (*oncall.Target, error)) {
		if setting.URL == "" {
			return
		}
		target, wrong := build(setting.URL)
		if wrong != nil {
			err = errors.Join(err, fmt.Errorf("%s URL: %w", label, wrong))
			return
		}
		target.MinSeverity, wrong = policy.ParseSeverity(cmp.Or(setting.MinSeverity, string(target.MinSeverity)))
		if wrong != nil {
			err = errors.Join(err, fmt.Errorf("%s minimum severity: %w", label, wrong))
		}
		// An Alertmanager that is listed twice is one target.
		if !slices.ContainsFunc(targets, func(other *oncall.Target) bool { return other.Name == target.Name }) {
			targets = append(targets, target)
		}
	}
	if strings.TrimSpace(cfg.PagerDutyKey) != "" {
		setting := Target{cmp.Or(cfg.PagerDuty.URL, oncall.PagerDutyURL), cfg.PagerDuty.MinSeverity}
		add("PagerDuty", setting, func(address string) (*oncall.Target, error) { return oncall.PagerDuty(address, cfg.PagerDutyKey) })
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
