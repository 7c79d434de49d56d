package policy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/big"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

const pricedRules = `
rules:
  - {name: tokens, per: [user], unit: tokens, limit: 1M/day}
  - {name: cached, per: [user], unit: cached_input_tokens, limit: 1M/day}
  - {name: spend, per: [user, attrs.model], unit: microusd, algorithm: fixed_window, limit: $20/month}
`

const pricedPolicy = `
prices:
  "gpt-5*": {input: 1.25, cached_input: 0.125, output: 10}
  "gpt-5-mini*": {input: $0.25, output: 2}
  "gpt-5*-pro": {input: 15, output: 120}
  gpt-5-mini-free: {input: 0, output: 0}
  "Claude-*": {input: 3, cached_input: 0.3, cache_write: 3.75, output: 15}
  "*embedding*": {input: 0.02}
` + pricedRules

type noSettings struct{}

func (noSettings) Tier(*Policy, string, time.Time) string                 { return "" }
func (noSettings) HasOwnLimits(*Policy, string) bool                      { return false }
func (noSettings) Limit(*Policy, string, string, time.Time) (Limit, bool) { return Limit{}, false }
func (noSettings) Cycle(*Policy, string) *calendar.Cycle                  { return nil }
func (noSettings) Grants(string, string, time.Time) []Grant               { return nil }

type amounts = map[string]int64

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func modelCheck(model, units string) string {
	return fmt.Sprintf(`{"resource": "chat", "user": "ada", "id": "1", "attrs": {"model": %q}, "units": {%s}}`, model, units)
}

func TestACheckIsPricedByItsModel(t *testing.T) {
	p := must(Parse([]byte(pricedPolicy)))
	if len(p.Warnings) > 0 {
		t.Error(p.Warnings)
	}
	const each = `"input_tokens": 1000, "cached_input_tokens": 2000, "cache_write_tokens": 400, "output_tokens": 100`
	for _, c := range []struct {
		model, units  string
		tokens, spend int64
	}{
		{"claude-x", each, 3500, 3000 + 600 + 1500 + 1500},
		{"GPT-5", each, 3500, 1250 + 250 + 500 + 1000},
		{"gpt-5-mini-2", each, 3500, 250 + 500 + 100 + 200},
		{"gpt-5.1-pro", `"output_tokens": 1`, 1, 120},
		{"gpt-5-mini-free", each, 3500, 0},
		{"text-embedding-3", `"input_tokens": 1`, 1, 1},
		{"gpt-5", `"input_tokens": 1, "cached_input_tokens": 6`, 7, 2}, // The sum is rounded, and not its parts.
		{"gpt-5", `"tokens": 100`, 100, 1000},
		{"gpt-5", `"tokens": 100, "input_tokens": 80`, 100, 100 + 200},
		{"gpt-5", `"tokens": 7, "input_tokens": 80, "output_tokens": 1`, 7, 110},
		{"unheard-of", `"input_tokens": 80, "microusd": "$0.50"`, 80, 500_000},
		{"gpt-5-pro", `"input_tokens": 1e12, "output_tokens": 1e12`, 1e12, 1e12},
	} {
		request := must(check.Parse([]byte(modelCheck(c.model, c.units))))
		sent, got := maps.Clone(request.Units), amounts{}
		for _, gate := range must(p.Resolve(request, false, noSettings{}, time.Time{})).Gates {
			got[gate.Rule.Name] = gate.Amount
		}
		if want := (amounts{"tokens": c.tokens, "cached": sent[subjects.CachedInputTokens], "spend": c.spend}); !maps.Equal(got, want) {
			t.Errorf("%s %s: charged %v, want %v", c.model, c.units, got, want)
		}
		if !maps.Equal(sent, request.Units) {
			t.Errorf("the check, by which its receipt is found, has changed to %v", request.Units)
		}
	}
}

func settledAmounts(p *Policy, reserved, used string) amounts {
	s := must(check.ParseSettlement(fmt.Appendf(nil, `{"check": %s, "units": {%s}}`, modelCheck("gpt-5", reserved), used)))
	r, got := must(p.ResolveInto(nil, s.Reserved, Purpose{Settlement: true}, noSettings{}, time.Time{})), amounts{}
	for _, gate := range r.Gates {
		if amount, known := r.Call.SettledAmount(gate.Rule, s); known {
			got[gate.Rule.Name] = amount
		}
	}
	return got
}

func TestASettlementIsPricedFromWhatItGives(t *testing.T) {
	p := must(Parse([]byte(pricedPolicy)))
	const split = `"input_tokens": 1000, "output_tokens": 4000`
	for _, c := range []struct {
		reserved, used        string
		tokens, cached, spend int64
	}{
		{split, ``, 5000, 0, 41_250},
		{split, `"output_tokens": 200`, 1200, 0, 3250},
		{split, `"input_tokens": 200, "cached_input_tokens": 800, "output_tokens": 100`, 1100, 800, 250 + 100 + 1000},
		{split, `"tokens": 1200`, 1200, 0, 3250},
		{split, `"tokens": 400`, 400, 0, 500},
		{split, `"tokens": 9000`, 9000, 0, 81_250},
		{split, `"tokens": 0`, 0, 0, 0},
		{split, `"tokens": 1200, "input_tokens": 400`, 1200, 0, 8500},
		{split, `"tokens": 500, "output_tokens": 100`, 500, 0, 1500},
		{split, `"microusd": 77`, 5000, 0, 77},
		{`"tokens": 4000`, ``, 4000, 0, 40_000},
		{`"tokens": 4000`, `"tokens": 100`, 100, 0, 1000},
		{`"tokens": 4000`, `"input_tokens": 80`, 80, 0, 100},
		{`"tokens": 0`, `"cached_input_tokens": 80, "output_tokens": 5`, 85, 80, 60},
		{`"tokens": 9, "microusd": 5`, ``, 9, 0, 5},
		{`"tokens": 9, "microusd": 5`, `"output_tokens": 3`, 3, 0, 30},
	} {
		if got, want := settledAmounts(p, c.reserved, c.used), (amounts{"tokens": c.tokens, "cached": c.cached, "spend": c.spend}); !maps.Equal(got, want) {
			t.Errorf("{%s} settled as {%s}: %v, want %v", c.reserved, c.used, got, want)
		}
	}
	if _, err := check.ParseSettlement(fmt.Appendf(nil, `{"check": %s, "units": {"output_tokens": 1}}`, modelCheck("gpt-5", `"bytes": 1`))); err == nil {
		t.Error("tokens were settled on a check that reserved none")
	}
}

func TestACallIsSettledAfterItsPriceWasRemoved(t *testing.T) {
	source := new(Source)
	source.current.Store(must(Parse([]byte(pricedPolicy))))
	for range 2 {
		source.takeUp(must(Parse([]byte(pricedRules))))
		if got := settledAmounts(source.Current(), `"tokens": 0`, `"output_tokens": 7`)["spend"]; got != 70 {
			t.Errorf("charged %d, want the last price that was known", got)
		}
	}
	if amount, changed := settledAmounts(must(Parse([]byte(pricedRules))), `"tokens": 9`, `"output_tokens": 7`)["spend"]; changed {
		t.Errorf("a replica that never knew the price replaced the reservation by %d", amount)
	}
}

func TestMoneyRulesForbidWhatHasNoPrice(t *testing.T) {
	p := must(Parse([]byte(pricedPolicy)))
	for text, want := range map[string]string{
		modelCheck("llama", `"input_tokens": 0`):       `forbidden: the model "llama" has no price`,
		modelCheck("llama", `"tokens": 5`):             `forbidden: the model "llama" has no price`,
		modelCheck("", `"output_tokens": 5`):           "forbidden: the call has tokens but names no model in attrs.model, so it has no price",
		modelCheck("llama", `"bytes": 5`):              "the check carries no units.microusd",
		`{"resource": "chat", "units": {"tokens": 5}}`: "it counts per attrs.model, which the check lacks",
	} {
		if got := must(p.Explain(must(check.Parse([]byte(text))), false, noSettings{}, time.Time{})).Rules[2].Why; got != want {
			t.Errorf("%s: %q, want %q", text, got, want)
		}
	}
}

func TestCostEqualsExactArithmetic(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	anySize := func() int64 { return random.Int64N(check.MaxAmount) >> random.IntN(40) }
	for range 5000 {
		var rates price
		var tokens tokenCount
		sum := big.NewInt(999_999)
		for kind := range rates {
			rates[kind], tokens.byKind[kind] = anySize(), anySize()
			sum.Add(sum, new(big.Int).Mul(big.NewInt(rates[kind]), big.NewInt(tokens.byKind[kind])))
		}
		if want := min(sum.Div(sum, big.NewInt(1e6)).Int64(), check.MaxAmount); rates.cost(tokens) != want {
			t.Fatalf("%v at %v cost %d, want %d", tokens, rates, rates.cost(tokens), want)
		}
	}
}

func TestDollarsAreReadAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]string{
		"$20/month": "", "$0.50/day": "", "$1.125/hour": "", "$0.000001/second": "", "$1000000/year": "",
		"$ 1,000.5 per month": "$1000.50/month", "$.5 a day": "$0.50/day", "20 USD/month": "$20/month", "US$1.5k/mo": "$1500/month", "20$/day": "$20/day",
	} {
		if limit, err := ParseRuleLimit(text); err != nil || limit.String() != cmp.Or(want, text) {
			t.Errorf("%s: %v, %v", text, limit, err)
		}
	}
	for text, want := range map[string]string{
		"$0,50/day": "such as $20 or $0.50", "$/day": "such as $20", "$-1/day": "such as $20", "$1.500/day": "write $1500 or $1.50",
		"$0.0000001/day": "six decimal places", "$1000001/day": "more than $1000000",
	} {
		if _, err := ParseRuleLimit(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", text, err, want)
		}
	}
}

func FuzzDollarsReadBack(f *testing.F) {
	f.Add("$1,000.50")
	f.Add("1.5k usd")
	f.Fuzz(func(t *testing.T, text string) {
		if amount, err := ParseAmount(text); err == nil && must(ParseAmount(amount.String())) != amount {
			t.Errorf("%q is written as %s", text, amount)
		}
	})
}

func TestDollarsGoWithRulesOfMoneyOnly(t *testing.T) {
	const file = `
prices: {m: {input: 1.250, output: 2}}
tiers: {pro: {}}
tenants: {acme: {limits: {plan: $7/month}}}
rules:
  - {name: plan, per: [tenant], unit: UNIT, algorithm: fixed_window, limit: {default: 5/month, pro: $50/month}, included: $0.000002}
  - {name: pace, per: [user], unit: UNIT, algorithm: token_bucket, limit: $1/hour, burst: $0.25}
`
	p := must(Parse([]byte(strings.ReplaceAll(file, "UNIT", "microusd"))))
	got := []int64{p.Tenants["acme"].Limits["plan"].Count, p.Rules[0].ByTier["pro"].Count, p.Rules[0].Included["default"], p.Rules[1].Limit.Count, *p.Rules[1].Capacity}
	if want := []int64{7e6, 50e6, 2, 1e6, 250_000}; !reflect.DeepEqual(got, want) {
		t.Errorf("read %v, want %v", got, want)
	}
	if again := must(Parse(must(json.Marshal(p.Document())))); !reflect.DeepEqual(again.prices, p.prices) || !reflect.DeepEqual(again.Document(), p.Document()) {
		t.Errorf("the document reads back as %+v", again.Document())
	}
	_, err := Parse([]byte(strings.ReplaceAll(file, "UNIT", "tokens")))
	if strings.Count(fmt.Sprint(err), `counts tokens, not dollars; those need "unit: microusd"`) != 5 {
		t.Errorf("want a fault for each of five amounts, got:\n%v", err)
	}
}

func TestAMultiplierIsExactOnLargeAmounts(t *testing.T) {
	for hundredths := int64(1); hundredths < 1000; hundredths++ {
		for _, amount := range []int64{100, 20e6, 20e6 + 1, 99_999_999_999} {
			if got, want := (Tier{Multiplier: float64(hundredths) / 100}).Scale(amount), amount*hundredths/100; got != want {
				t.Fatalf("%d × %d/100 = %d, want %d", amount, hundredths, got, want)
			}
		}
	}
}

func TestPricesThatDoNothingAreWarnedOf(t *testing.T) {
	got := warningsAt(t, "prices: {m: {input: 1}}\nrules: [{name: r, per: [user], unit: tokens, limit: 99/day}]")
	if len(got) != 2 || !strings.Contains(got[0], "no price for output") || !strings.Contains(got[1], "no rule counts money") {
		t.Errorf("%q", got)
	}
}

func TestADoorThatReportsTokensMeetsRulesOfMoney(t *testing.T) {
	door := &Door{Title: "it", profiles: func(*Policy, Setup) []profile {
		return freeProfiles("attrs.model", "units."+subjects.InputTokens)
	}}
	if got := warningsAt(t, pricedPolicy, door); len(got) > 0 {
		t.Errorf("%q", got)
	}
	if got := warningsAt(t, pricedRules, door); len(got) != 1 || !strings.Contains(got[0], "spend: forbids every call to a model") {
		t.Errorf("without prices: %q", got)
	}
	if got := warningsAt(t, pricedRules, NATS); len(got) > 0 {
		t.Errorf("a program can give microusd itself: %q", got)
	}
}

func TestAWrongPriceIsExplained(t *testing.T) {
	for price, want := range map[string]string{
		"{input: 1,25, output: 10}": "write 1.25, not 1,25", "{output: 10}": "such as {input: 1.25, output: 10}",
		"{input: €3}": "not an amount of dollars", "{input: 0.0000001}": "six decimal places", "{input: 1, outptu: 2}": `did you mean "output"`,
	} {
		if _, err := Parse([]byte("prices: {m: " + price + "}")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", price, err, want)
		}
	}
}
