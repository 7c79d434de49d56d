package gateway_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestTokensArePricedOverHTTP(t *testing.T) {
	t.Parallel()
	d := deploy(t, "prices: {m: {input: 2, output: 10}}\nrules: [{name: spend, per: [user], unit: microusd, limit: $1/day}]", nil)
	decide := func(check string) (decision subjects.Decision) {
		testenv.Must(t, json.Unmarshal([]byte(send(t, "POST", d.api+"/v1/check", check).body), &decision))
		return decision
	}
	const reserved = `{"resource":"chat","user":"ada","id":"1","attrs":{"model":"m"},"units":{"tokens":50000}}`
	if got := decide(reserved); got.Remaining != 500_000 {
		t.Errorf("reserved: %+v", got)
	}
	send(t, "POST", d.api+"/v1/settle", `{"check":`+reserved+`,"units":{"input_tokens":1000,"output_tokens":100}}`).expect(200)
	if got := decide(`{"resource":"image","user":"ada","units":{"microusd":"$0.04"}}`); got.Remaining != 1_000_000-3000-40_000 {
		t.Errorf("settled: %+v", got)
	}
	if got := decide(strings.Replace(reserved, `"m"`, `"other"`, 1)); got.Reason != subjects.Forbidden || !strings.Contains(got.Message, `"other"`) {
		t.Errorf("without a price: %+v", got)
	}
}
