package policy

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// price is what a million tokens cost in microusd, for each of [check.TokenKinds].
type price [len(check.TokenKinds)]int64

// priceKeys are the keys under which a policy gives the parts of a price.
var priceKeys = [len(price{})]string{"input", "cached_input", "cache_write", "output"}

const inputKind, outputKind = 0, len(price{}) - 1

// priceList finds a model's price. Its zero value has none.
type priceList struct {
	// byName holds every entry under its name as written, stars included.
	byName    map[string]*price
	wildcards literalTable[*pricePattern]
}

type pricePattern struct {
	name     string
	wildcard wildcard
}

func newPriceList(byName map[string]*price) priceList {
	list := priceList{byName: byName}
	for name := range byName {
		if pattern := (&pricePattern{name, strings.Split(name, "*")}); len(pattern.wildcard) > 1 {
			list.wildcards.add(pattern.wildcard.literals()[0], pattern)
		}
	}
	return list
}

// of returns the price under the model's own name, or else under the most specific wildcard that fits, or nil.
func (l *priceList) of(model string) *price {
	model = check.Name(model)
	if exact := l.byName[model]; exact != nil || model == "" {
		return exact
	}
	var best *pricePattern
	var scratch [8]*pricePattern
	for _, pattern := range l.wildcards.appendMatches(scratch[:0], model) {
		if pattern.wildcard.fits(model) && (best == nil || pattern.compare(best) > 0) {
			best = pattern
		}
	}
	if best == nil {
		return nil
	}
	return l.byName[best.name]
}

// compare ranks patterns by how many characters they spell out, and then by how many of those are at the start.
func (p *pricePattern) compare(other *pricePattern) int {
	spelled := func(p *pricePattern) int { return len(p.name) - len(p.wildcard) }
	return cmp.Or(spelled(p)-spelled(other), len(p.wildcard[0])-len(other.wildcard[0]), strings.Compare(other.name, p.name))
}

func (r *fileReader) readPrices(n *node) {
	byName := map[string]*price{}
	r.eachEntry(n, check.Name, func(model string, e entry) {
		if model == "" {
			r.faultAt(e.line, `a price needs the name of a model, such as "gpt-5*"`)
			return
		}
		r.inSection(model, func() { byName[model] = r.readPrice(model, e) })
	})
	r.policy.prices, r.pricesLine = newPriceList(byName), n.line
}

func (r *fileReader) warnOfUnusedPrices() {
	if len(r.policy.prices.byName) > 0 && !slices.ContainsFunc(r.policy.Rules, func(rule *Rule) bool { return rule.Unit == subjects.MicroUSD }) {
		r.warnAt(r.pricesLine, `prices: no rule counts money, which takes "unit: %s"`, subjects.MicroUSD)
	}
}

// readPrice gives each kind of token that has no price of its own that of input, so that none is free by omission.
func (r *fileReader) readPrice(model string, e entry) *price {
	read, readers, before := new(price), keyReaders{}, len(r.faults)
	for kind, key := range priceKeys {
		readers[key] = into(r, &read[kind], check.ParseMillionths)
	}
	for _, part := range e.value.entries {
		if part.value.shape == absent && strings.Trim(part.key, "0123456789") == "" {
			r.faultAt(part.line, "%q stands alone, since a comma inside { } ends a value; write 1.25, not 1,25", part.key)
			return read
		}
	}
	lines := r.readKeys(e.value, readers)
	switch {
	case len(r.faults) > before:
	case lines[priceKeys[inputKind]] == 0:
		r.faultAt(e.line, "needs the dollars for a million tokens, such as {input: 1.25, output: 10}")
	case lines[priceKeys[outputKind]] == 0 && !strings.Contains(model, "embed"):
		r.warnAt(e.line, "has no price for output, so that costs as much as input")
	}
	for kind, key := range priceKeys {
		if lines[key] == 0 {
			read[kind] = read[inputKind]
		}
	}
	return read
}

// document writes each price as dollars.
func (l *priceList) document() map[string]map[string]string {
	written := map[string]map[string]string{}
	for name, price := range l.byName {
		written[name] = map[string]string{}
		for kind, key := range priceKeys {
			written[name][key] = subjects.Dollars(price[kind])
		}
	}
	return written
}

// maxFormerPrices bounds how many prices that a reload has removed are remembered.
const maxFormerPrices = 10_000

// rememberPrices lets the calls that were reserved under an earlier policy be settled, although their model has lost its price.
func (p *Policy) rememberPrices(earlier *Policy) {
	former := map[string]*price{}
	if len(earlier.formerPrices.byName) < maxFormerPrices {
		maps.Copy(former, earlier.formerPrices.byName)
	}
	maps.Copy(former, earlier.prices.byName)
	p.formerPrices = newPriceList(former)
}

// tokenCount is the tokens of a call.
type tokenCount struct {
	byKind [len(price{})]int64
	// unsplit are those whose kind the caller has not said.
	unsplit int64
}

// countTokens reads the tokens among a check's units. Once the output is given, the kinds are taken to be complete.
func countTokens(units map[string]int64) (count tokenCount) {
	for kind, unit := range check.TokenKinds {
		count.byKind[kind] = units[unit]
	}
	if _, complete := units[subjects.OutputTokens]; !complete {
		count.unsplit = max(0, units[subjects.Tokens]-count.total())
	}
	return count
}

// countSettledTokens reads the tokens that a call really used.
func countSettledTokens(s check.Settlement) (count tokenCount) {
	total, hasTotal := s.Given[subjects.Tokens]
	if !hasTotal && !check.HasTokens(s.Given) {
		return countTokens(s.Real.Units)
	}
	for kind, unit := range check.TokenKinds {
		count.byKind[kind] = s.Real.Units[unit]
	}
	if !hasTotal {
		return count
	}
	// The total is a fact, and what was reserved is an estimate. The estimates of input stand as far as they fit in it.
	left := max(0, total-countTokens(s.Given).ofKnownKind())
	for kind, unit := range check.TokenKinds {
		if _, given := s.Given[unit]; given {
			continue
		}
		if count.byKind[kind] = min(count.byKind[kind], left); kind == outputKind {
			count.byKind[kind], count.unsplit = 0, left
		}
		left -= count.byKind[kind]
	}
	return count
}

func (t tokenCount) ofKnownKind() (sum int64) {
	for _, amount := range t.byKind {
		sum += amount
	}
	return sum
}

func (t tokenCount) total() int64 { return min(t.ofKnownKind()+t.unsplit, check.MaxAmount) }

// cost returns the microusd of some tokens, rounded up. Those of no known kind cost as much as the dearest.
func (p *price) cost(tokens tokenCount) int64 {
	const perMillion = 1_000_000
	high, low := uint64(0), uint64(perMillion-1)
	add := func(amount, rate int64) {
		productHigh, productLow := bits.Mul64(uint64(amount), uint64(rate))
		var carry uint64
		low, carry = bits.Add64(low, productLow, 0)
		high += productHigh + carry
	}
	for kind, amount := range tokens.byKind {
		add(amount, p[kind])
	}
	add(tokens.unsplit, slices.Max(p[:]))
	if high > 0 {
		return check.MaxAmount
	}
	return int64(min(low/perMillion, check.MaxAmount))
}

// Unit returns the amount of a unit that the check gives, or that follows from its tokens. It returns false if
// there is none.
func (c Call) Unit(name string) (int64, bool) {
	amount, given := c.Units[name]
	switch {
	case given || !check.IsModelUnit(name) || !check.HasTokens(c.Units):
		return amount, given
	case name == subjects.Tokens:
		return countTokens(c.Units).total(), true
	case name != subjects.MicroUSD:
		return 0, c.ID != "" // Its settlement may bring this kind, and can change only what the check was charged for.
	case c.price == nil:
		return 0, false
	default:
		return c.price.cost(countTokens(c.Units)), true
	}
}

// SettledAmount returns what a settlement of the call charges under a rule. It returns false if that is money,
// and no price is known.
func (c Call) SettledAmount(rule *Rule, s check.Settlement) (int64, bool) {
	if rule.Unit == "" {
		return s.Real.Cost, true
	}
	amount, known := s.Real.Units[rule.Unit]
	_, given := s.Given[rule.Unit]
	switch {
	case given, known && !check.HasTokens(s.Given):
		return amount, true
	case rule.Unit == subjects.Tokens:
		return countSettledTokens(s).total(), true
	case rule.Unit != subjects.MicroUSD:
		return amount, true
	case c.price != nil:
		return c.price.cost(countSettledTokens(s)), true
	default:
		return 0, countSettledTokens(s).total() == 0 && !known
	}
}

// cannotPrice says that the rule counts money, and the call has tokens whose price is not known.
func (r *Rule) cannotPrice(call Call) bool {
	if r.Unit != subjects.MicroUSD || !r.Limited || call.price != nil {
		return false
	}
	_, given := call.Units[subjects.MicroUSD]
	return !given && check.HasTokens(call.Units)
}

// concernsUnpriced says whether the rule would count a call, if only its model were known.
func (r *Rule) concernsUnpriced(call Call) bool {
	return !slices.ContainsFunc(r.Lacking(call), func(field string) bool { return field != modelField })
}

const modelField = "attrs." + subjects.ModelAttr

// MissingPrice says why the rule forbids a call for want of a price. It is empty if that is not the reason.
func (r *Rule) MissingPrice(call Call) string {
	if !r.cannotPrice(call) || !r.Require.Fits(call) {
		return ""
	}
	if model := call.Attrs[subjects.ModelAttr]; model != "" {
		return shortened(fmt.Sprintf("the model %.128q has no price", model))
	}
	return "the call has tokens but names no model in " + modelField + ", so it has no price"
}
