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
		ReplicaSilent:   &LastingAlert{For: 15 * time.Second, Severity: High},
		RoleFailing:     &LastingAlert{For: 30 * time.Second, Severity: High},
		CapacityFull:    &LastingAlert{For: 0, Severity: Medium},
		TargetFailing:   &LastingAlert{For: 30 * time.Second, Severity: High},
	}
}

// DefaultSeverity is that of an alert whose policy gives it none.
func DefaultSeverity(alert string) Severity { return defaultAlerts().document()[alert].Severity }

// ParseSeverity reads low, medium, high or critical.
func ParseSeverity(text string) (Severity, error) { return oneOf(Low, Medium, High, Critical)(text) }

func (r *fileReader) readAlerts(n *node) {
	alerts, defaults := &r.policy.Alerts, defaultAlerts()
	lines := r.readKeys(n, keyReaders{
		"token_hits":        alertReader(r, &alerts.TokenHits, defaults.TokenHits, r.countKeys),
		"anonymous_ip_hits": alertReader(r, &alerts.AnonymousIPHits, defaults.AnonymousIPHits, r.countKeys),
		"subnet_surge":      alertReader(r, &alerts.SubnetSurge, defaults.SubnetSurge, r.surgeKeys),
		"tenant_budget":     alertReader(r, &alerts.TenantBudget, defaults.TenantBudget, r.budgetKeys),
		"store_down":        alertReader(r, &alerts.StoreDown, defaults.StoreDown, r.lastingKeys),
		"webhook_backlog":   alertReader(r, &alerts.WebhookBacklog, defaults.WebhookBacklog, r.lastingKeys),
		"dead_letters":      alertReader(r, &alerts.DeadLetters, defaults.DeadLetters, r.countKeys),
		"replica_silent":    alertReader(r, &alerts.ReplicaSilent, defaults.ReplicaSilent, r.lastingKeys),
		"role_failing":      alertReader(r, &alerts.RoleFailing, defaults.RoleFailing, r.lastingKeys),
		"capacity_full":     alertReader(r, &alerts.CapacityFull, defaults.CapacityFull, r.lastingKeys),
		"target_failing":    alertReader(r, &alerts.TargetFailing, defaults.TargetFailing, r.lastingKeys),
	})
	r.budgetAlertLine = lines["tenant_budget"]
}

// alertReader returns a reader for one alert's section. Keys that are left out keep their values, or take
// those of fallback if the preset had disabled the alert. "disabled: true" sets the alert to nil.
func alertReader[T any](r *fileReader, setting **T, fallback *T, keysOf func(*T) keyReaders) func(*node) {
	return func(n *node) {
		if *setting == nil {
			*setting = fallback
		}
		readers, disabled := keysOf(*setting), false
		readers["disabled"] = into(r, &disabled, parseBool)
		r.readKeys(n, readers)
		if disabled {
			*setting = nil
		}
	}
}

func (r *fileReader) countKeys(a *CountAlert) keyReaders {
	return keyReaders{
		"above":    into(r, &a.Above, parseCount),
		"within":   into(r, &a.Within, parsePositiveDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

func (r *fileReader) surgeKeys(a *SurgeAlert) keyReaders {
	readers := r.countKeys(&a.CountAlert)
	readers["addresses"] = into(r, &a.Addresses, countBetween(1, 256))
	readers["block"] = into(r, &a.Block, ParseDuration)
	return readers
}

func (r *fileReader) budgetKeys(a *BudgetAlert) keyReaders {
	return keyReaders{
		"rule": func(n *node) {
			into(r, &a.Rule, parseName)(n)
			r.checkLater(n.line, func() error { return r.policy.checkBudgetRule(a.Rule) })
		},
		"above":    into(r, &a.Above, parseShare),
		"for":      into(r, &a.For, parsePositiveDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

func (r *fileReader) lastingKeys(a *LastingAlert) keyReaders {
	return keyReaders{
		"for":      into(r, &a.For, ParseDuration),
		"severity": into(r, &a.Severity, ParseSeverity),
	}
}

// checkBudgetRule returns an error unless the tenant_budget alert can watch the rule.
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
