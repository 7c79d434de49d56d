package policy

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // A policy's zone must load on a machine, or in an image, that has no zone files.

	"github.com/weir/weir/internal/check"
)

const (
	// MaxFileBytes bounds a policy file.
	MaxFileBytes = 4 << 20
	maxRules     = 10_000
)

// fileReader builds a policy. It starts from the defaults, reads the preset that the file extends, if
// any, and then reads the file over both. It carries on after a fault, so that all are reported at once.
type fileReader struct {
	findings
	policy *Policy
	// onStoreFailure is the file's setting, for the rules that have none of their own.
	onStoreFailure FailureMode
	// disabledRules names the rules that were disabled, which a tier may still list.
	disabledRules map[string]bool
	// laterChecks run at the end of the file, when every rule, tier and queue is known.
	laterChecks []func()
	ownLines
}

// ownLines holds lines of the file itself, and none of its preset, for warnings about the policy as a whole.
type ownLines struct {
	ruleLines map[*Rule]int
	// changedPresetRules has the line on which each of the preset's rules is replaced or disabled.
	changedPresetRules                        map[string]int
	budgetAlertLine, cycleDayLine, pricesLine int
}

func newOwnLines() ownLines {
	return ownLines{ruleLines: map[*Rule]int{}, changedPresetRules: map[string]int{}}
}

// Parse reads a policy file. Its error is [Faults], with every fault in the file.
func Parse(data []byte) (*Policy, error) {
	if len(data) > MaxFileBytes {
		return nil, Faults{{1, "the file is larger than 4 MiB"}}
	}
	r := &fileReader{onStoreFailure: FailOpen, disabledRules: map[string]bool{}, ownLines: newOwnLines(), policy: &Policy{
		Zone:     time.UTC,
		Tiers:    map[string]Tier{DefaultTier: {Multiplier: 1}, AnonymousTier: {Multiplier: 1}},
		Tenants:  map[string]Tenant{},
		IDs:      IDs{Keep: 2 * time.Minute, KeepWithUnits: time.Hour},
		Outbound: defaultOutbound(),
		Alerts:   defaultAlerts(),
		Gateway:  defaultGateway(),
		byName:   map[string]*Rule{},
	}}
	r.readFile(data)
	r.finish()
	if len(r.faults) > 0 {
		return nil, r.faults.sorted()
	}
	r.policy.Warnings = r.warnings.sorted()
	return r.policy, nil
}

func (r *fileReader) readFile(data []byte) {
	root := r.readTree(data)
	if root == nil {
		return
	}
	if root.shape == absent {
		// An editor's half-written file must not switch every limit off.
		r.faultAt(1, `the file is empty; the least it can hold is "version: 1"`)
	}
	for _, e := range root.entries {
		if keyword(e.key) == "extends" && e.value.shape != absent {
			r.extend(e.value)
		}
	}
	p := r.policy
	lines := r.readKeys(root, keyReaders{
		"version":          into(r, new(int), parseVersion),
		"extends":          func(*node) {},
		"timezone":         into(r, &p.Zone, parseZone),
		"on_store_failure": into(r, &r.onStoreFailure, parseFailureMode),
		"doors":            intoList(r, &p.Doors, DoorNamed),
		"prices":           r.readPrices,
		"tiers":            r.readTiers,
		"tenants":          r.readTenants,
		"bypass":           r.readBypass,
		"rules":            r.readRules,
		"adaptive":         r.readAdaptive,
		"outbound":         r.readOutbound,
		"alerts":           r.readAlerts,
		"gateway":          r.readGateway,
		"ids": func(n *node) {
			r.readKeys(n, keyReaders{
				"keep":            into(r, &p.IDs.Keep, parsePositiveDuration),
				"keep_with_units": into(r, &p.IDs.KeepWithUnits, parsePositiveDuration),
			})
		},
	})
	p.setsUpGateway = lines["gateway"] != 0
}

// extend reads the preset that the node names.
func (r *fileReader) extend(n *node) {
	var preset []byte
	r.inSection("extends", func() { into(r, &preset, Preset)(n) })
	if preset != nil {
		r.readFile(preset)
		r.policy.Preset = check.Name(n.asList()[0].text)
		// Only the file's own lines are reported. It may disable a rule that the preset refers to.
		r.laterChecks, r.warnings, r.ownLines = nil, nil, newOwnLines()
	}
}

// checkLater postpones a check that needs a name which the file may define further down.
func (r *fileReader) checkLater(line int, verify func() error) {
	path := r.path
	r.laterChecks = append(r.laterChecks, func() {
		if err := verify(); err != nil {
			r.faultAt(line, "%s%v", path, err)
		}
	})
}

// finish puts the rules in order, builds the indexes and runs the postponed checks.
func (r *fileReader) finish() {
	p := r.policy
	// So far Rules gives only the order of the names. byName has what each name means now: the file's
	// rule where it replaced the preset's, and nothing where it disabled one.
	rules := make([]*Rule, 0, len(p.byName))
	for _, listed := range p.Rules {
		if rule := p.byName[listed.Name]; rule != nil {
			rule.position = len(rules)
			p.hasCooldowns = p.hasCooldowns || rule.Cooldown != nil
			rule.OnStoreFailure = cmp.Or(rule.OnStoreFailure, r.onStoreFailure)
			rules = append(rules, rule)
		}
	}
	p.Rules = rules
	p.services = servicesNamed(rules)
	p.ruleIndex = newIndex(convertEach(rules, func(rule *Rule) AnyOf { return rule.Match }))
	p.bypassIndex = newIndex(convertEach(p.Bypass, func(bypass Bypass) AnyOf { return bypass.Match }))
	for _, verify := range r.laterChecks {
		if len(r.faults) < maxFaults {
			verify()
		}
	}
	// The budget alert is on by default, but not every policy has the rule that it watches.
	if budget := p.Alerts.TenantBudget; budget != nil && p.checkBudgetRule(budget.Rule) != nil {
		p.Alerts.TenantBudget = nil
		r.warnOfAlertWithoutRule(budget.Rule)
	}
	r.warnOfUncoveredTiers()
	r.warnOfUnusedCycleDay()
	r.warnOfUnusedPrices()
	r.warnOfUnusedVariable()
	p.ownRuleLines = r.ruleLines
}

func parseVersion(text string) (int, error) {
	if version, err := strconv.ParseFloat(text, 64); err != nil || version != 1 {
		return 0, fmt.Errorf("%q is not a version that this release reads; it reads 1", text)
	}
	return 1, nil
}

var parseFailureMode = oneOf(FailOpen, FailLocal, FailClosed)

// parseZone also accepts a name in the wrong letter case, such as europe/bratislava or utc.
func parseZone(text string) (*time.Location, error) {
	if strings.EqualFold(text, "local") {
		return nil, errors.New("name the zone, such as Europe/Bratislava, so that all replicas agree")
	}
	titled := []byte(strings.ToLower(text))
	for i := range titled {
		if i == 0 || titled[i-1] == '/' || titled[i-1] == '_' {
			titled[i] = strings.ToUpper(string(titled[i : i+1]))[0]
		}
	}
	for _, spelling := range []string{text, string(titled), strings.ToUpper(text)} {
		if zone, err := time.LoadLocation(spelling); err == nil {
			return zone, nil
		}
	}
	return nil, fmt.Errorf("%q is not an IANA time zone, such as Europe/Bratislava", text)
}

func (r *fileReader) readTiers(n *node) {
	r.eachEntry(n, check.Name, func(name string, e entry) {
		if _, err := parseName(name); err != nil {
			r.faultAt(e.line, "%v", err)
		}
		tier := Tier{Multiplier: 1, onlySet: map[string]bool{}}
		r.inSection(name, func() {
			lines := r.readKeys(e.value, keyReaders{
				"multiplier": into(r, &tier.Multiplier, parseMultiplier),
				"only":       intoList(r, &tier.Only, parseName),
			})
			for _, rule := range tier.Only {
				tier.onlySet[rule] = true
				r.checkLater(lines["only"], func() error {
					if r.disabledRules[rule] {
						return nil
					}
					return r.policy.CheckRule(rule)
				})
			}
		})
		r.policy.Tiers[name] = tier
	})
}

func parseMultiplier(text string) (float64, error) {
	multiplier, err := strconv.ParseFloat(strings.Trim(normaliseText(text), "x× "), 64)
	if inRange := multiplier > 0 && multiplier <= 1e6; err != nil || !inRange {
		return 0, fmt.Errorf("%q is not a number above 0 and up to a million, such as 5 or 1.5", text)
	}
	return multiplier, nil
}

func (r *fileReader) readTenants(n *node) {
	r.eachEntry(n, strings.TrimSpace, func(id string, e entry) {
		tenant := Tenant{Limits: map[string]Limit{}}
		r.inSection(id, func() {
			r.warnOfSpelling(e.line, id)
			lines := r.readKeys(e.value, keyReaders{
				"tier":      into(r, &tenant.Tier, parseName),
				"cycle_day": into(r, &tenant.CycleDay, ParseCycleDay),
				"limits":    func(n *node) { r.readTenantLimits(n, tenant.Limits) },
			})
			r.cycleDayLine = cmp.Or(r.cycleDayLine, lines["cycle_day"])
			if tenant.Tier != "" {
				r.checkLater(lines["tier"], func() error { return r.policy.CheckTier(tenant.Tier) })
			}
		})
		r.policy.Tenants[id] = tenant
	})
}

func (r *fileReader) readTenantLimits(n *node, limits map[string]Limit) {
	r.eachEntry(n, check.Name, func(name string, e entry) {
		if limit, ok := parseScalar(r, e.value, ParseRuleLimit); ok {
			limits[name] = limit
			r.checkLater(e.line, func() error { return r.policy.CheckLimit(name, limit) })
		}
	})
}
