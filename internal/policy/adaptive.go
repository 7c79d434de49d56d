package policy

import (
	"fmt"
	"slices"
	"time"

	"github.com/weir/weir/internal/check"
)

const (
	// An entry's name is a metric label, and the whole section goes on every page of a [Document].
	maxAdaptive      = 100
	maxAdaptiveRules = 50
	defaultFloor     = 0.1
)

// Adaptive lowers some rules' limits while a service reports that it is slow or failing.
type Adaptive struct {
	Name string
	// Service is the name under which the service reports its load.
	Service string
	Rules   []string
	// Latency is the target for the 90th percentile, and Errors is the share of calls that may fail.
	// One that is zero is not watched.
	Latency time.Duration
	Errors  float64
	// Floor is the share of a limit below which it is never lowered.
	Floor float64
	// Spare names the tiers whose limits stay as they are.
	Spare []string
}

// Spares says whether the entry leaves a gate's limit alone, for the tier of the call or of its tenant.
func (a *Adaptive) Spares(call Call, gate *Gate) bool {
	return slices.Contains(a.Spare, call.AppliedTier) || slices.Contains(a.Spare, gate.Tier)
}

// AdaptiveDocument is an entry of the adaptive section in a [Document].
type AdaptiveDocument struct {
	Name    string   `json:"name"`
	Service string   `json:"service"`
	Rules   []string `json:"rules" yaml:"rules,flow"`
	Latency string   `json:"latency,omitempty"`
	Errors  string   `json:"errors,omitempty"`
	Floor   string   `json:"floor"`
	Spare   []string `json:"spare,omitempty" yaml:"spare,omitempty,flow"`
}

func (a *Adaptive) document() AdaptiveDocument {
	d := AdaptiveDocument{Name: a.Name, Service: a.Service, Rules: a.Rules, Floor: formatShare(a.Floor), Spare: a.Spare}
	if a.Latency > 0 {
		d.Latency = FormatDuration(a.Latency)
	}
	if a.Errors > 0 {
		d.Errors = formatShare(a.Errors)
	}
	return d
}

func (r *fileReader) readAdaptive(n *node) {
	if len(n.items) > maxAdaptive {
		r.faultAt(n.line, "%d entries is more than the %d allowed", len(n.items), maxAdaptive)
		return
	}
	r.eachNamedItem(n, func(name string, item *node) {
		entry, before := &Adaptive{Name: name, Floor: defaultFloor}, len(r.faults)
		lines := r.readKeys(item, keyReaders{
			"name":    func(*node) {},
			"service": into(r, &entry.Service, parseCheckValue),
			"rules":   intoList(r, &entry.Rules, parseName),
			"latency": into(r, &entry.Latency, parsePositiveDuration),
			"errors":  into(r, &entry.Errors, parseShare),
			"floor":   into(r, &entry.Floor, parseShare),
			"spare":   intoList(r, &entry.Spare, parseName),
		})
		entry.Service = check.Fold(entry.Service)
		switch {
		case len(r.faults) > before:
		case entry.Service == "" || len(entry.Rules) == 0:
			r.faultAt(item.line, "needs the service that reports its load, and the rules to lower")
		case entry.Latency == 0 && entry.Errors == 0:
			r.faultAt(item.line, "needs latency or errors, such as \"latency: 300ms\" or \"errors: 5%%\"")
		case len(entry.Rules) > maxAdaptiveRules:
			r.faultAt(lines["rules"], "rules: %d is more than the %d allowed", len(entry.Rules), maxAdaptiveRules)
		case entry.Floor == 1:
			r.warnAt(lines["floor"], "floor: at 100%% no limit is ever lowered")
		}
		r.policy.Adaptive = append(r.policy.Adaptive, entry)
		for _, tier := range entry.Spare {
			r.checkLater(lines["spare"], func() error { return r.policy.CheckTier(tier) })
		}
		path := r.path
		for _, rule := range entry.Rules {
			r.checkLater(lines["rules"], func() error { return r.attachAdaptive(entry, rule, path, lines["rules"]) })
		}
	})
}

// attachAdaptive links an entry to one of the rules that it names, once all rules are known.
func (r *fileReader) attachAdaptive(entry *Adaptive, name, path string, line int) error {
	if err := r.policy.CheckRule(name); err != nil {
		return err
	}
	rule := r.policy.Rule(name)
	switch {
	case !rule.Limited:
		return fmt.Errorf("rule %q has no limit to lower", name)
	case slices.Contains(rule.Adaptive, entry):
		return fmt.Errorf("rule %q is given twice", name)
	case rule.Limit.Window > time.Hour:
		r.warnAt(line, "%srule %q counts over more than an hour, so lowering it refuses those who have used the most so far, "+
			"not those who are busy now; name a rule per second or per minute", path, name)
	}
	rule.Adaptive = append(rule.Adaptive, entry)
	return nil
}
