package limiter_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const moneyRules = `
rules:
  - {name: spend, per: [tenant], unit: microusd, algorithm: fixed_window, limit: $1/month, notify: [50%]}
  - {name: tokens, per: [tenant], unit: tokens, algorithm: fixed_window, limit: 1M/day}
  - {name: cached, per: [tenant], unit: cached_input_tokens, algorithm: fixed_window, limit: 1M/day}
`

func pricedAt(output int) string {
	return fmt.Sprintf(`prices: {"big-*": {input: 2, cached_input: 0.5, output: %d}}`, output) + moneyRules
}

func chat(id, model, units string) string {
	return fmt.Sprintf(`{"resource":"chat","tenant":"acme","id":%q,"attrs":{"model":%q},"units":{%s}}`, id, model, units)
}

const acme = `{"tenant":"acme"}`

func TestABudgetInDollarsIsReservedSettledAndToppedUp(t *testing.T) {
	onEveryStore(t, pricedAt(10), func(t *testing.T, d *deployment) {
		first := chat("1", "big-1", `"input_tokens":50000,"output_tokens":80000`)
		d.admit(2, first)
		d.expectUsed(acme, map[string]int64{"spend": 900_000, "tokens": 130_000})
		second := chat("2", "big-1", `"tokens":60000`)
		if got := d.decide("check", second); got.Reason != subjects.Limited || got.Rule != "spend" || got.Remaining != 100_000 {
			t.Fatalf("past the budget: %+v", got)
		}
		d.send("settle", settle(first, `"units":{"input_tokens":10000,"cached_input_tokens":40000,"output_tokens":50001}`))
		d.expectUsed(acme, map[string]int64{"spend": 540_010, "tokens": 100_001, "cached": 40_000})

		d.expect("admin.grant", `{"tenant":"acme","rule":"tokens","amount":"$1"}`, "counts tokens, not dollars")
		d.expect("admin.limit.set", `{"tenant":"acme","rule":"tokens","limit":"$1/day"}`, "counts tokens, not dollars")
		d.send("admin.grant", `{"tenant":"acme","rule":"spend","amount":"$0.25"}`)
		if got := d.decide("check", second); !got.Allowed || got.Limit != 1_250_000 || got.Remaining != 109_990 {
			t.Fatalf("after a grant: %+v", got)
		}
		d.send("internal.void", second)
		d.expectUsed(acme, map[string]int64{"spend": 540_010, "tokens": 100_001, "cached": 40_000})

		d.stop()
		if sent := d.events(events.Quota); len(sent) != 1 || sent[0].Unit != subjects.MicroUSD || sent[0].Limit != 1_000_000 {
			t.Errorf("the notices were %+v", sent)
		}
	})
}

func TestAnOpeningHoldsItsRoomUntilItIsSettled(t *testing.T) {
	onEveryStore(t, pricedAt(10), func(t *testing.T, d *deployment) {
		staged := func(stage subjects.Stage, id string, output int) string {
			return fmt.Sprintf(`{"stage":%q,`, stage) + chat(id, "big-1", fmt.Sprintf(`"input_tokens":5000,"output_tokens":%d`, output))[1:]
		}
		expect := func(check string, allowed bool, now, later int64) {
			t.Helper()
			if got := d.decide("check", check); got.Allowed != allowed || got.Room == nil || got.Room.Now != now || got.Room.Later != later {
				t.Fatalf("%s got %+v with room %+v", check, got, got.Room)
			}
		}
		first, second := staged(subjects.Opening, "1", 59_000), staged(subjects.Opening, "2", 59_000)
		expect(first, true, 99_000, 99_000)
		expect(second, false, 39_000, 99_000)
		expect(second, false, 39_000, 99_000)
		d.expectUsed(acme, map[string]int64{"spend": 600_000, "tokens": 64_000})
		for range 2 {
			d.send("settle", settle(first, `"units":{"output_tokens":9000}`))
			d.expectUsed(acme, map[string]int64{"spend": 100_000, "tokens": 14_000})
		}
		expect(second, true, 89_000, 89_000)
		expect(staged(subjects.Opening, "3", 59_000), false, 29_000, 89_000)
		d.admit(1, staged(subjects.Step, "2.1", 29_000))
		d.expectUsed(acme, map[string]int64{"spend": 1_000_000, "tokens": 112_000})
	})
}

func TestACallWithoutAPriceIsForbiddenAndChargesNothing(t *testing.T) {
	t.Parallel()
	d := deploy(t, pricedAt(10))
	for model, cause := range map[string]string{"small-1": `"small-1"`, "": "names no model"} {
		got := d.decide("check", chat("1", model, `"input_tokens":5`))
		if got.Reason != subjects.Forbidden || got.Rule != "spend" || !strings.Contains(got.Message, cause) {
			t.Errorf("%q: %+v", model, got)
		}
	}
	d.expectUsed(acme, map[string]int64{})
}

func TestASettlementReplacesItsReservationAfterThePricesChanged(t *testing.T) {
	t.Parallel()
	updates := make(chan []byte)
	d := deploy(t, pricedAt(10), onRedis(testenv.StartRedis(t).URL), func(d *deployment) { d.config.PolicyUpdates = updates })
	reload := func(policy string) {
		for range 2 { // The second is taken only once the first is in force.
			updates <- []byte(policy)
		}
	}
	reserved := func(id string) string { return chat(id, "big-1", `"output_tokens":1000`) }
	for _, id := range []string{"repriced", "unpriced", "void"} {
		d.admit(1, reserved(id))
	}
	reload(pricedAt(30))
	d.send("settle", settle(reserved("repriced"), `"units":{"output_tokens":100}`))
	d.expectUsed(acme, map[string]int64{"spend": 3000 + 20_000, "tokens": 2100})
	reload(moneyRules)
	d.send("settle", settle(reserved("unpriced"), `"units":{"output_tokens":10}`))
	d.send("internal.void", reserved("void"))
	d.expectUsed(acme, map[string]int64{"spend": 3000 + 300, "tokens": 110})
}

// Such a limit times its window is far past what Lua's numbers, or even 64 bits, hold.
func TestTheLargestMonthlyBudgetIsExactUnderEveryAlgorithm(t *testing.T) {
	algorithms, policy := []string{"fixed_window", "sliding_window", "sliding_log", "token_bucket"}, `prices: {m: {input: 1, output: 1000}}`+"\nrules:\n"
	for _, algorithm := range append(algorithms, "leaky_bucket") {
		policy += fmt.Sprintf("  - {name: %s, match: {resource: %[1]s}, algorithm: %[1]s, per: [user], unit: microusd, limit: $1000000/month}\n", algorithm)
	}
	call := func(algorithm, id string, input, output int64) string {
		return fmt.Sprintf(`{"resource":%q,"user":"ada","id":%q,"attrs":{"model":"m"},"units":{"input_tokens":%d,"output_tokens":%d}}`, algorithm, id, input, output)
	}
	onBothStores(t, policy, func(t *testing.T, d *deployment) {
		d.admit(1, call("leaky_bucket", "half", 0, 500_000_000))
		if delay := d.decide("check", call("leaky_bucket", "next", 1, 0)).DelayMS; delay != (15 * 24 * time.Hour).Milliseconds() {
			t.Errorf("after half of a leaky bucket's month, the delay is %d ms", delay)
		}
		for _, algorithm := range algorithms {
			all := call(algorithm, "all", 1000, 999_999_999)
			d.admit(1, all)
			d.send("settle", settle(all, `"units":{"input_tokens":999}`))
			if d.decide("check", call(algorithm, "two", 2, 0)).Allowed || !d.decide("check", call(algorithm, "one", 1, 0)).Allowed {
				t.Errorf("%s: a refund of one microusd did not make room for just that", algorithm)
			}
			next := call(algorithm, "next", 7, 333_333_333)
			wait := time.Duration(d.decide("peek", next).RetryAfterMS) * time.Millisecond
			d.clock.Advance(wait - time.Millisecond)
			early := d.decide("peek", next).Allowed
			if d.clock.Advance(time.Millisecond); early || !d.decide("check", next).Allowed {
				t.Errorf("%s: the wait of %v is not exact", algorithm, wait)
			}
		}
	})
}
