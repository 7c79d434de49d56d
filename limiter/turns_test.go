package limiter_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/internal/engine"
)

func (d *deployment) expectDelays(check string, want ...int64) {
	d.t.Helper()
	var got []int64
	for range want {
		decision := d.decide("check", check)
		if got = append(got, decision.DelayMS); !decision.Allowed {
			got[len(got)-1] = -decision.RetryAfterMS
		}
	}
	if !slices.Equal(got, want) {
		d.t.Errorf("%s: the delays, or negative retry times, are %v, want %v", check, got, want)
	}
}

func (d *deployment) hits() (count int64) {
	d.stop()
	for _, hit := range d.events(events.Hit) {
		count += max(hit.Count, 1)
	}
	return count
}

func TestACallWithoutAnIDCanGiveItsTurnBackAndOnlyARefusalIsAHit(t *testing.T) {
	onBothStores(t, "rules: [{name: pay, per: [user], limit: 5/second, wait: 700ms}]", func(t *testing.T, d *deployment) {
		const check = `{"resource":"r","user":"ada"}`
		d.expectDelays(check, 0)
		turn := d.decide("check", check).Turn
		d.expectDelays(check, 410, 615, -120)
		d.expectDelays(`{"resource":"r","user":"ada","retry":true}`, -120, -120, -120)
		if gates := d.decide("peek", `{"resource":"r","user":"ada","detail":true}`).Gates; gates[0].Waiting != 3 {
			t.Errorf("the gates are %+v", gates)
		}
		d.expect("usage", `{"user":"ada"}`, `"waiting":3`, `"next_turn_ms":820`)
		d.send("settle", settle(fmt.Sprintf(`{"resource":"r","user":"ada","id":%q}`, turn), `"cost":0`))
		d.expectDelays(check, 205)
		if hits := d.hits(); hits != 1 {
			t.Errorf("there were %d hits", hits)
		}
	})
}

func TestTurnsOfTokensFollowSettlementsAndPlans(t *testing.T) {
	const text = `
tenants: {free: {limits: {tokens: unlimited}}, slow: {limits: {tokens: 1000/2s}}}
rules: [{name: tokens, per: [tenant], unit: tokens, limit: 1000/second, wait: 1m}]`
	onBothStores(t, text, func(_ *testing.T, d *deployment) {
		const reserved = `{"resource":"r","tenant":"acme","units":{"tokens":400},"id":"a"}`
		d.expectDelays(reserved, 0, 0)
		d.send("settle", settle(reserved, `"units":{"tokens":100}`))
		d.expectDelays(`{"resource":"r","tenant":"acme","units":{"tokens":400}}`, 102, 512)
		d.expectDelays(`{"resource":"r","tenant":"free","units":{"tokens":4000}}`, 0, 0, 0)
		d.expectDelays(`{"resource":"r","tenant":"slow","units":{"tokens":500}}`, 0, 1025)
		d.expect("admin.reset", `{"check":{"tenant":"acme"}}`, "tokens")
		d.expectDelays(`{"resource":"r","tenant":"acme","units":{"tokens":400}}`, 0)
	})
}

func TestTurnsGoOnWithoutRedis(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: pay, per: [], limit: 5/second, wait: 1m}]", func(d *deployment) {
		d.config.Redis = limiter.Redis{URL: redis.URL, Timeout: time.Second}
	})
	redis.Kill()
	d.expectDelays(`{"resource":"r"}`, 0, 205, 410)
}

func TestWithoutRedisEachReplicaGivesItsShareOfTheTurns(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, `
rules:
  - {name: pay, match: {resource: pay}, per: [user], limit: 5/second, wait: 1h}
  - {name: bulk, match: {resource: bulk}, per: [], limit: 4/second, wait: 1h, algorithm: token_bucket}`, func(d *deployment) {
		d.config.Redis = limiter.Redis{URL: redis.URL, Timeout: time.Second}
	})
	d.addReplica()
	redis.Kill()
	leaveWithin := func(check string, ms int64) (count int) {
		for range 40 {
			if d.decide("check", check).DelayMS < ms {
				count++
			}
		}
		return count
	}
	round := 0
	testenv.Eventually(t, "the replicas, once they know of each other, to give 10 turns in 2 s", func() bool {
		round++
		return leaveWithin(fmt.Sprintf(`{"resource":"pay","user":%d}`, round), 2000) == 10
	})
	if burst := leaveWithin(`{"resource":"bulk"}`, 1); burst != 4 {
		t.Errorf("%d calls left at once, want 4", burst)
	}
	if pace := d.decide("check", `{"resource":"pay","user":0,"pace":true}`).Pace; pace.GapMicros != 410_000 {
		t.Errorf("the pace is %+v, want the replica's share", pace)
	}
}

func TestTurnsQueueBehindThoseGivenBeforeRedisWentOrCameBack(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: pay, match: {resource: pay}, per: [user], limit: 5/second, wait: 1m}]", func(d *deployment) {
		d.config.Redis = limiter.Redis{URL: redis.URL, Timeout: 2 * time.Second}
	})
	const check = `{"resource":"pay","user":"ada"}`
	d.expectDelays(check, 0, 205, 410)
	redis.Kill()
	d.expectDelays(check, 615, 820)
	d.at(time.Second)
	d.expectDelays(check, 25, 230, 435)
	redis.Start()
	testenv.Eventually(t, "Redis to be used", func() bool { return !d.decide("peek", check).Degraded })
	d.expectDelays(check, 640, 845)
	d.at(time.Minute)
	d.expectDelays(check, 0, 205)
}

func TestAReplicaQueuesItsTurnsBehindThoseThatItIsToldOf(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	d := deploy(t, "rules: [{name: pay, per: [user], limit: 5/second, wait: 1m}]", func(d *deployment) {
		d.config.Redis = limiter.Redis{URL: redis.URL, Timeout: 2 * time.Second}
	})
	const turns = "ratelimit.v1.internal.peer.turns."
	told, err := d.nc.SubscribeSync(turns + "*")
	testenv.Must(t, err)
	d.expectDelays(`{"resource":"r","user":"ada"}`, 0, 205)
	var news []engine.LastTurn
	testenv.Must(t, json.Unmarshal([]byte(d.next(told)), &news))
	if len(news) != 1 || news[0].InMS != 205 || news[0].Local {
		t.Fatalf("it tells %+v", news)
	}
	news[0].InMS, news[0].Local = 50_000, true
	text, _ := json.Marshal(news)
	testenv.Must(t, d.nc.Publish(turns+"other", text))
	testenv.Eventually(t, "a turn behind the other's", func() bool {
		d.clock.Advance(205 * time.Millisecond) // Its own queue then does not grow.
		return d.decide("check", `{"resource":"r","user":"ada"}`).DelayMS > 1000
	})
}

func TestThePresetGivesPaymentsTurns(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.expectDelays(`{"resource":"payments.send"}`, 0, 12, 25, 38, 51)
}

func TestTheFilesOfTheGuideToThrottling(t *testing.T) {
	for _, file := range excerpts(t, "guides/throttle-your-own-calls.md", "(?s)```yaml\n(.*?)```") {
		if p, err := policy.Parse([]byte(file[1])); err != nil || len(p.Warnings) > 0 {
			t.Errorf("%s\n%v", file[1], err)
		}
	}
}
