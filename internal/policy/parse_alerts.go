package policy

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

func defaultAlerts() Alerts {
	return Alerts{
		TokenHits:       &CountAlert{Above: 100, Within: time.Hour, Severity: Medium},
		AnonymousIPHits: &CountAlert{Above: 1000, Within: time.Hour, Severity: High},
		SubnetSurge:     &SurgeAlert{CountAlert: CountAlert{Above: 5000, Within: 10 * time.Minute, Severity: High}, Addresses: 5},
		TenantBudget:    &BudgetAlert{Rule: "tenant-total", Above: 0.8, For: 30 * time.Minute, Severity: Medium},
		StoreDown:       &LastingAlert{For: 5 * time.Second, Severity: Critical},
		WebhookBacklog:  &LastingAlert{For: 30 * time.Minute, Severity: Medium},
		DeadLetters:     &CountAlert{Above: 0, Within: time.Hour, Severity: Medium},
	}
}

// ParseSeverity reads low, medium, high or critical.
func ParseSeverity(text string) (Severity, error) { return oneOf(Low, Medium, High, Critical)(text) }

func (r *reading) readAlerts(n *node) {
	alerts, defaults := &r.policy.Alerts, defaultAlerts()
	r.section(n, keys{
		"token_hits":        alert(r, &alerts.TokenHits, defaults.TokenHits, r.countKeys),
		"anonymous_ip_hits": alert(r, &alerts.AnonymousIPHits, defaults.AnonymousIPHits, r.countKeys),
		"subnet_surge":      alert(r, &alerts.SubnetSurge, defaults.SubnetSurge, r.surgeKeys),
		"tenant_budget":     alert(r, &alerts.TenantBudget, defaults.TenantBudget, r.budgetKeys),
		"store_down":        alert(r, &alerts.StoreDown, defaults.StoreDown, r.lastingKeys),
		"webhook_backlog":   alert(r, &alerts.WebhookBacklog, defaults.WebhookBacklog, r.lastingKeys),
		"dead_letters":      alert(r, &alerts.DeadLetters, defaults.DeadLetters, r.countKeys),
	})
}

// alert reads one alert's section over its present values. "disabled: true" turns the alert off.
func alert[T any](r *reading, setting **T, fallback *T, keysOf func(*T) keys) func(*node) {
	return func(n *node) {
		if *setting == nil {
			*setting = fallback
		}
		readers, disabled := keysOf(*setting), false
		readers["disabled"] = into(r, &disabled, parseBool)
		if r.section(n, readers); disabled {
			*setting = nil
		}
	}
}

func (r *reading) countKeys(a *CountAlert) keys {
	return keys{
		"above":    into(r, &a.Above, parseCount),
		"within":   into(r, &a.Within, parsePositiveDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

func (r *reading) surgeKeys(a *SurgeAlert) keys {
	readers := r.countKeys(&a.CountAlert)
	readers["addresses"] = into(r, &a.Addresses, countBetween(1, 256))
	readers["block"] = into(r, &a.Block, ParseDuration)
	return readers
}

func (r *reading) budgetKeys(a *BudgetAlert) keys {
	return keys{
		"rule": func(n *node) {
			into(r, &a.Rule, parseName)(n)
			r.later(n.line, func() error { return r.policy.checkBudgetRule(a.Rule) })
		},
		"above":    into(r, &a.Above, parseShare),
		"for":      into(r, &a.For, parsePositiveDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

func (r *reading) lastingKeys(a *LastingAlert) keys {
	return keys{
		"for":      into(r, &a.For, ParseDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

func (p *Policy) checkBudgetRule(name string) error {
	if err := p.CheckRule(name); err != nil {
		return err
	}
	if rule := p.byName[name]; len(rule.Per) != 1 || !rule.PerTenant() || rule.Limit.Window == 0 {
		return fmt.Errorf("rule %q is no budget: it must have \"per: [tenant]\" and a limit with a window", name)
	}
	return nil
}

// parseShare reads "80%" or "0.8".
func parseShare(text string) (float64, error) {
	number, percent := strings.CutSuffix(text, "%")
	share, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if percent {
		share /= 100
	}
	if inRange := share > 0 && share <= 1; err != nil || !inRange {
		return 0, fmt.Errorf("%q is not a share above 0%% and up to 100%%, such as 80%%", text)
	}
	return share, nil
}
