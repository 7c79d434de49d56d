package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // A policy's zone must load on a machine, or in an image, that has no zone files.

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/suggest"
)

const (
	// MaxFileBytes bounds a policy file.
	MaxFileBytes = 4 << 20
	maxRules     = 10_000
)

// reading is one file being read on top of the defaults, or on top of the preset that it extends.
type reading struct {
	report
	policy         *Policy
	onStoreFailure FailureMode
	// dropped names the rules that were disabled, which a tier may still list.
	dropped map[string]bool
	// references are checked once every name is known.
	references []func()
}

// Parse reads a policy file. Its error is [Faults], with every fault in the file.
func Parse(data []byte) (*Policy, error) {
	if len(data) > MaxFileBytes {
		return nil, Faults{{1, "the file is larger than 4 MiB"}}
	}
	r := &reading{onStoreFailure: FailOpen, dropped: map[string]bool{}, policy: &Policy{
		Zone:     time.UTC,
		Tiers:    map[string]Tier{DefaultTier: {Multiplier: 1}, AnonymousTier: {Multiplier: 1}},
		Tenants:  map[string]Tenant{},
		IDs:      IDs{Keep: 2 * time.Minute, KeepWithUnits: time.Hour},
		Outbound: defaultOutbound(),
		Alerts:   defaultAlerts(),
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

func (r *reading) readFile(data []byte) {
	root := r.readTree(data)
	if root == nil {
		return
	}
	if root.shape == nothing {
		// An editor's half-written file must not switch every limit off.
		r.faultAt(1, `the file is empty; the least it can hold is "version: 1"`)
	}
	for _, e := range root.entries {
		if keyword(e.key) == "extends" && e.value.shape != nothing {
			r.extend(e.value)
		}
	}
	p := r.policy
	r.section(root, keys{
		"version":          into(r, new(int), parseVersion),
		"extends":          func(*node) {},
		"timezone":         into(r, &p.Zone, parseZone),
		"on_store_failure": into(r, &r.onStoreFailure, parseFailureMode),
		"tiers":            r.readTiers,
		"tenants":          r.readTenants,
		"bypass":           r.readBypass,
		"rules":            r.readRules,
		"outbound":         r.readOutbound,
		"alerts":           r.readAlerts,
		"ids": func(n *node) {
			r.section(n, keys{
				"keep":            into(r, &p.IDs.Keep, parsePositiveDuration),
				"keep_with_units": into(r, &p.IDs.KeepWithUnits, parsePositiveDuration),
			})
		},
	})
}

func (r *reading) extend(n *node) {
	var preset []byte
	r.within("extends", func() { into(r, &preset, Preset)(n) })
	if preset != nil {
		r.readFile(preset)
		// The file may drop what the preset refers to, and answers only for its own lines.
		r.policy.Preset, r.references, r.warnings = check.Name(n.asList()[0].text), nil, nil
	}
}

// later checks a reference after the whole file is read.
func (r *reading) later(line int, verify func() error) {
	path := r.path
	r.references = append(r.references, func() {
		if err := verify(); err != nil {
			r.faultAt(line, "%s%v", path, err)
		}
	})
}

func (r *reading) finish() {
	p := r.policy
	// A replacement takes the place of the preset's rule.
	rules := make([]*Rule, 0, len(p.byName))
	for _, listed := range p.Rules {
		if rule := p.byName[listed.Name]; rule != nil {
			rule.position, rule.OnStoreFailure = len(rules), cmp.Or(rule.OnStoreFailure, r.onStoreFailure)
			rules = append(rules, rule)
		}
	}
	p.Rules, p.index, p.services = rules, newIndex(rules), servicesNamed(rules)
	for _, verify := range r.references {
		verify()
	}
	if budget := p.Alerts.TenantBudget; budget != nil && p.checkBudgetRule(budget.Rule) != nil {
		p.Alerts.TenantBudget = nil
	}
}

func parseVersion(text string) (int, error) {
	if version, err := strconv.ParseFloat(text, 64); err != nil || version != 1 {
		return 0, fmt.Errorf("%q is not a version that this release reads; it reads 1", text)
	}
	return 1, nil
}

var parseFailureMode = oneOf(FailOpen, FailLocal, FailClosed)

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

func (r *reading) readTiers(n *node) {
	r.named(n, check.Name, func(name string, e entry) {
		if _, err := parseName(name); err != nil {
			r.faultAt(e.line, "%v", err)
		}
		tier := Tier{Multiplier: 1}
		r.within(name, func() {
			lines := r.section(e.value, keys{
				"multiplier": into(r, &tier.Multiplier, parseMultiplier),
				"only":       intoList(r, &tier.Only, parseName),
			})
			for _, rule := range tier.Only {
				r.later(lines["only"], func() error {
					if r.dropped[rule] {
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
	multiplier, err := strconv.ParseFloat(strings.Trim(tidy(text), "x× "), 64)
	if inRange := multiplier > 0 && multiplier <= 1e6; err != nil || !inRange {
		return 0, fmt.Errorf("%q is not a number above 0 and up to a million, such as 5 or 1.5", text)
	}
	return multiplier, nil
}

func (r *reading) readTenants(n *node) {
	r.named(n, strings.TrimSpace, func(id string, e entry) {
		tenant := Tenant{Limits: map[string]Limit{}}
		r.within(id, func() {
			lines := r.section(e.value, keys{
				"tier":   into(r, &tenant.Tier, parseName),
				"limits": func(n *node) { r.readTenantLimits(n, tenant.Limits) },
			})
			if tenant.Tier != "" {
				r.later(lines["tier"], func() error { return r.policy.CheckTier(tenant.Tier) })
			}
		})
		r.policy.Tenants[id] = tenant
	})
}

func (r *reading) readTenantLimits(n *node, limits map[string]Limit) {
	r.named(n, check.Name, func(name string, e entry) {
		into(r, new(Limit), func(text string) (Limit, error) {
			limit, err := ParseLimit(text)
			if err == nil {
				limits[name] = limit
				r.later(e.line, func() error { return r.policy.CheckLimit(name, limit) })
			}
			return limit, err
		})(e.value)
	})
}

// CheckTier says whether the policy has the tier.
func (p *Policy) CheckTier(name string) error {
	if _, ok := p.Tiers[name]; !ok {
		return fmt.Errorf("no tier is named %.64q%s", name, suggest.Hint(name, slices.Sorted(maps.Keys(p.Tiers))))
	}
	return nil
}

// CheckRule says whether the policy has the rule.
func (p *Policy) CheckRule(name string) error {
	if p.byName[name] == nil {
		return fmt.Errorf("no rule is named %.64q%s", name, suggest.Hint(name, slices.Sorted(maps.Keys(p.byName))))
	}
	return nil
}

// CheckLimit says whether a tenant can be given this limit for the rule or queue of that name.
func (p *Policy) CheckLimit(name string, limit Limit) error {
	if queue, ok := p.Outbound.Queues[name]; ok {
		if !queue.PerTenant {
			return fmt.Errorf("queue %q has one bucket for all, so a tenant cannot have a rate of its own", name)
		}
		return checkWindow(limit, LeakyBucket)
	}
	if err := p.CheckRule(name); err != nil {
		return err
	}
	if !p.byName[name].Limited {
		return fmt.Errorf("rule %q has no limit to replace", name)
	}
	return checkWindow(limit, p.byName[name].Algorithm)
}

func checkWindow(limit Limit, algorithm Algorithm) error {
	switch {
	case algorithm == Concurrency && limit.Window != 0:
		return fmt.Errorf("a concurrency limit is a bare number, such as %d", limit.Count)
	case algorithm != Concurrency && limit.Window == 0 && limit.Count != 0:
		return fmt.Errorf("the limit needs a window, such as %d/minute", limit.Count)
	}
	return nil
}
