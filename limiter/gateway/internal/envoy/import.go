package envoy

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// Note names something in a file that the policy does not carry over, and says what happens instead.
type Note struct {
	File    string
	Line    int
	Message string
}

func (n Note) String() string { return fmt.Sprintf("%s:%d: %s", n.File, n.Line, n.Message) }

// importer collects the rules of a policy.
type importer struct {
	rules []importedRule
	names map[string]bool
	notes []Note
}

// level is one step on the way from a domain to a descriptor.
type level struct {
	*descriptorConfig
	// outranking holds the values of the siblings that Envoy tries first.
	outranking []string
}

// Import returns the policy that does what these files do, and notes on whatever it cannot carry over.
// Files with the same domain are merged. The error is for a file that Envoy's service would refuse too.
func Import(files []File) (policyText []byte, notes []Note, err error) {
	var order []string
	byDomain := map[string][]*descriptorConfig{}
	im := &importer{names: map[string]bool{}}
	for _, file := range files {
		domains, err := readDomains(file)
		if err != nil {
			return nil, nil, err
		}
		for _, config := range domains {
			domain := config.Domain.text
			if !slices.Contains(order, domain) {
				if slices.ContainsFunc(order, func(other string) bool { return strings.EqualFold(other, domain) }) {
					im.notes = append(im.notes, Note{file.Name, config.Domain.line, "domains are compared without case, so this one shares its limits with another"})
				}
				order = append(order, domain)
			}
			byDomain[domain] = append(byDomain[domain], config.Descriptors...)
		}
	}
	for _, domain := range order {
		if err := im.addAll(domain, nil, byDomain[domain]); err != nil {
			return nil, nil, err
		}
	}
	im.notes = uniqueNotes(im.notes)
	policyText = writePolicy(im.rules, im.notes)
	if _, err := policy.Parse(policyText); err != nil {
		return nil, nil, fmt.Errorf("the rules do not make a valid policy:\n%w", err)
	}
	return policyText, im.notes, nil
}

// addAll adds the rules for the descriptors beneath one parent.
func (im *importer) addAll(domain string, parents []level, siblings []*descriptorConfig) error {
	firstLine := map[[2]string]int{}
	for i, d := range siblings {
		identity := [2]string{d.Key.text, d.Value.text}
		if line, repeated := firstLine[identity]; repeated {
			return d.errorAt(d.Key, "this key and value are given twice, first on line %d", line)
		}
		firstLine[identity] = d.Key.line
		path := append(slices.Clone(parents), level{d, outranking(siblings, i)})
		im.noteIgnored(d)
		if d.RateLimit != nil && !d.RateLimit.Unlimited.isTrue() {
			if err := im.add(domain, path); err != nil {
				return err
			}
		}
		if err := im.addAll(domain, path, d.Descriptors); err != nil {
			return err
		}
	}
	return nil
}

// outranking lists the values that never reach siblings[at]. Envoy takes an exact value first, then
// the first wildcard that fits, then the bare key. It does not turn back from a descriptor once taken,
// so a sibling counts here even if it has no limit.
func outranking(siblings []*descriptorConfig, at int) []string {
	own := siblings[at]
	if own.Value.text != "" && !own.isWildcard() {
		return nil
	}
	ownStart, _, _ := strings.Cut(own.Value.text, "*")
	var values []string
	for i, other := range siblings {
		start, _, _ := strings.Cut(other.Value.text, "*")
		mayOverlap := strings.HasPrefix(start, ownStart) || (other.isWildcard() && strings.HasPrefix(ownStart, start))
		triedFirst := own.Value.text == "" || !other.isWildcard() || i < at
		if other.Key.text == own.Key.text && other.Value.text != "" && mayOverlap && triedFirst {
			values = append(values, other.Value.text)
		}
	}
	return values
}

func (d *descriptorConfig) isWildcard() bool { return strings.Contains(d.Value.text, "*") }

func (im *importer) noteIgnored(d *descriptorConfig) {
	const noLabels = "is left out: Weir's metrics name rules, and never callers' values"
	if d.DetailedMetric.isTrue() {
		im.note(d, d.DetailedMetric, "detailed_metric "+noLabels)
	}
	if d.ValueToMetric.isTrue() {
		im.note(d, d.ValueToMetric, "value_to_metric "+noLabels)
	}
	if d.QuotaMode.isTrue() {
		im.note(d, d.QuotaMode, "quota_mode is left out, so this limit refuses like any other")
	}
	if d.Metadata != nil {
		im.note(d, d.Key, "metadata is left out: Weir sends Envoy none")
	}
	if d.RateLimit != nil {
		for _, replaced := range d.RateLimit.Replaces {
			im.note(d, replaced.Name, "replaces is left out: each descriptor is judged alone, so %q still applies beside this limit", replaced.Name.text)
		}
	}
}

// add makes the rule for the descriptor at the end of a path.
func (im *importer) add(domain string, path []level) error {
	leaf := path[len(path)-1]
	limit, err := limitOf(leaf.descriptorConfig)
	if err != nil {
		return err
	}
	keys := make([]string, len(path))
	for i, step := range path {
		keys[i] = step.Key.text
	}
	fields := fieldsOf(keys)
	rule := importedRule{
		source: fmt.Sprintf("%s:%d", leaf.file, leaf.Key.line), limit: limit, shadow: leaf.ShadowMode.isTrue(),
		match: []condition{{"service", []string{domain}}},
	}
	// The joined keys make a rule match only descriptors of exactly this depth and order.
	if at := slices.Index(fields, "resource"); at < 0 {
		rule.match = append(rule.match, condition{"resource", []string{strings.Join(keys, ".")}})
	} else {
		im.note(path[at].descriptorConfig, path[at].Key, "the key resource replaces the descriptor's joined keys, so its limits also count descriptors that have further entries")
	}
	for i, step := range path {
		if !im.addLevel(&rule, fields[i], step) {
			return nil
		}
	}
	rule.name = im.uniqueName(domain, path)
	im.rules = append(im.rules, rule)
	return nil
}

// addLevel adds the conditions for one entry. It returns false if a rule cannot express them.
func (im *importer) addLevel(rule *importedRule, field string, step level) bool {
	value, matchable := conditionValue(field, cmp.Or(step.Value.text, "*"))
	if !matchable {
		im.note(step.descriptorConfig, step.Value, "the limits for %q are left out, since a policy cannot match %s against it", step.Value.text, field)
		return false
	}
	if step.Value.text != "" && comparedWithoutCase(field) && strings.ToLower(value) != value {
		im.note(step.descriptorConfig, step.Value, "%s is compared without case, so %q also matches its other spellings", field, value)
	}
	rule.match = append(rule.match, condition{field, []string{value}})
	if step.Value.text == "" || (step.isWildcard() && !step.ShareThreshold.isTrue()) {
		rule.per = append(rule.per, field)
	}
	unless := condition{field: field}
	for _, other := range step.outranking {
		if value, matchable := conditionValue(field, other); matchable {
			unless.values = append(unless.values, value)
		}
	}
	if len(unless.values) > 0 {
		rule.unless = append(rule.unless, unless)
	}
	return true
}

func comparedWithoutCase(field string) bool {
	return field == "resource" || field == "operation" || field == "account"
}

// conditionValue writes a descriptor's value as a condition on its field, if that can be done.
func conditionValue(field, value string) (written string, matchable bool) {
	switch {
	case value == "*":
		return value, true
	case field != "ip":
		isList := comparedWithoutCase(field) && strings.Contains(value, ",")
		return value, !isList && value == strings.TrimSpace(value) && len(value) <= maxBytesOf(field)
	}
	if address, err := check.ParseAddress(value); err == nil {
		return address.String() + "/" + strconv.Itoa(address.BitLen()), true
	}
	// A wildcard after whole octets, such as 10.1.*, is a network.
	octets, isWildcard := strings.CutSuffix(value, ".*")
	given := strings.Count(octets, ".") + 1
	network := octets + strings.Repeat(".0", max(0, 4-given)) + "/" + strconv.Itoa(8*given)
	_, err := check.ParseNetwork(network)
	return network, isWildcard && err == nil
}

// limitOf writes a descriptor's limit as a policy does.
func limitOf(d *descriptorConfig) (string, error) {
	config := d.RateLimit
	count, err := strconv.ParseUint(cmp.Or(config.RequestsPerUnit.text, "0"), 0, 32)
	if err != nil {
		return "", d.errorAt(config.RequestsPerUnit, "requests_per_unit: %q is not a whole number", config.RequestsPerUnit.text)
	}
	multiplier, err := strconv.ParseUint(cmp.Or(config.UnitMultiplier.text, "1"), 10, 8)
	if err != nil || multiplier == 0 {
		return "", d.errorAt(config.UnitMultiplier, "unit_multiplier: %q is not a number from 1 to 255", config.UnitMultiplier.text)
	}
	for _, u := range units {
		switch {
		case !strings.EqualFold(u.unit.String(), config.Unit.text):
		case u.length <= day && multiplier == 1:
			return fmt.Sprintf("%d/%s", count, strings.ToLower(config.Unit.text)), nil
		case u.length >= time.Hour:
			// Envoy's weeks and months are fixed lengths of time, where a policy's follow the calendar.
			return fmt.Sprintf("%d/%dh", count, multiplier*uint64(u.length/time.Hour)), nil
		default:
			return fmt.Sprintf("%d/%ds", count, multiplier*uint64(u.length/time.Second)), nil
		}
	}
	return "", d.errorAt(config.Unit, "unit: %q is none of second, minute, hour, day, week, month and year", config.Unit.text)
}

var notInNames = regexp.MustCompile(`[^a-z0-9_.]+`)

// uniqueName is the limit's own name if it has one, and is otherwise made of its keys and values.
func (im *importer) uniqueName(domain string, path []level) string {
	parts := []string{domain}
	for _, step := range path {
		parts = append(parts, step.Key.text, step.Value.text)
	}
	written := cmp.Or(path[len(path)-1].RateLimit.Name.text, strings.Join(parts, "-"))
	base := strings.Trim(notInNames.ReplaceAllString(strings.ToLower(written), "-"), "-_.")
	base = cmp.Or(base[:min(len(base), 58)], "limit") // This leaves room for a number within a name's 64 bytes.
	name := base
	for n := 2; im.names[name] || name == policy.DefaultQueue; n++ {
		name = base + "-" + strconv.Itoa(n)
	}
	im.names[name] = true
	return name
}

func (im *importer) note(d *descriptorConfig, at scalar, format string, args ...any) {
	im.notes = append(im.notes, Note{d.file, cmp.Or(at.line, d.Key.line), fmt.Sprintf(format, args...)})
}

func (d *descriptorConfig) errorAt(at scalar, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %s", d.file, cmp.Or(at.line, d.Key.line), fmt.Sprintf(format, args...))
}

// uniqueNotes sorts the notes. One about a parent is made again for each limit beneath it.
func uniqueNotes(notes []Note) []Note {
	slices.SortFunc(notes, func(a, b Note) int {
		return cmp.Or(strings.Compare(a.File, b.File), a.Line-b.Line, strings.Compare(a.Message, b.Message))
	})
	return slices.Compact(notes)
}
