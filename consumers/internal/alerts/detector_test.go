package alerts

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// platform is the detectors of the platform preset, with changes.
func platform(t testing.TB, changes string) *detectors {
	t.Helper()
	p, err := policy.Parse([]byte("extends: platform\n" + changes))
	testenv.Must(t, err)
	return newDetectors(settingsOf(p), testPages{})
}

func at(elapsed time.Duration) time.Time { return testenv.Epoch.Add(elapsed) }

// hear hands over an event at the moment that it happens.
func (d *detectors) hear(elapsed time.Duration, event events.Event) {
	event.Time = at(elapsed)
	d.observe(&event, event.Time)
}

func expectOver(t *testing.T, on detector, elapsed time.Duration, want ...string) {
	t.Helper()
	if got := slices.Sorted(slices.Values(on.over(at(elapsed)))); !slices.Equal(got, want) {
		t.Errorf("at %v, over: %v, want %v", elapsed, got, want)
	}
}

func TestATotalIsNeverTooHighAndMissesAtMostOneSlot(t *testing.T) {
	random, sums := rand.New(rand.NewPCG(1, 2)), newTable[struct{}](time.Hour, 100)
	var added []time.Time
	now := testenv.Epoch
	since := func(from time.Time) (count int64) {
		for _, when := range added {
			if when.After(from) {
				count++
			}
		}
		return count
	}
	for range 2000 {
		now = now.Add(time.Duration(random.Int64N(int64(70 * time.Second))))
		added = append(added, now.Add(-time.Duration(random.Int64N(int64(2*time.Minute))))) // Replicas' events interleave.
		total := sums.total(sums.add("ada", 1, added[len(added)-1], now), now)
		if least, most := since(now.Add(-time.Hour+30*time.Second)), since(now.Add(-time.Hour)); total < least || total > most {
			t.Fatalf("at %v the total is %d, want %d to %d", now, total, least, most)
		}
		if over := len(sums.over(now)) == 1; over != (total > 100) {
			t.Fatalf("a total of %d is over: %v", total, over)
		}
	}
}

func TestAMillionAddressesStayBoundedAndHideNoHeavyOne(t *testing.T) {
	t.Parallel()
	d := platform(t, "")
	for i := range 1_000_000 {
		elapsed := time.Duration(i) * 500 * time.Microsecond
		own48 := netip.AddrFrom16([16]byte{0x20, 0x01, 0, byte(i >> 16), byte(i >> 8), byte(i)})
		d.hear(elapsed, events.Event{Type: events.Hit, Count: 1, IP: own48.String() + "/64"})
		if i%999 == 0 { // 1,002 times
			for host := range 5 {
				d.hear(elapsed, events.Event{Type: events.Hit, Count: 1, IP: fmt.Sprint("192.0.2.", host)})
			}
		}
		if rows := max(len(d.addresses.rows), len(d.subnets.rows)); rows > maxRows {
			t.Fatalf("%d rows", rows)
		}
	}
	expectOver(t, d.addresses, 500*time.Second, "192.0.2.0", "192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4")
	expectOver(t, d.subnets, 500*time.Second, "192.0.2.0/24")
	if d.sweep(at(2 * time.Hour)); len(d.addresses.rows)+len(d.subnets.rows)+len(d.addresses.hot) > 0 {
		t.Error("quiet addresses are still held")
	}
}

func TestASurgesAddressesMustAllBeRecent(t *testing.T) {
	d := platform(t, "")
	d.hear(0, events.Event{Type: events.Hit, Count: 1, IP: "192.0.2.4"})
	for host := range 4 {
		d.hear(5*time.Minute, events.Event{Type: events.Hit, Count: 2000, IP: fmt.Sprint("192.0.2.", host)})
	}
	expectOver(t, d.subnets, 10*time.Minute-time.Second, "192.0.2.0/24")
	expectOver(t, d.subnets, 10*time.Minute)
}

func TestABudgetNeedsItsFullTimeAndAddsUpReplicas(t *testing.T) {
	d := platform(t, "")
	for elapsed := time.Duration(0); elapsed <= 30*time.Minute; elapsed += events.LevelInterval {
		expectOver(t, d.budgets, elapsed-time.Second)
		for tenant, share := range map[string]int64{"full": 100, "high": 82, "edge": 80} {
			for range 2 {
				d.hear(elapsed, events.Event{Type: events.Budget, Tenant: tenant, Rule: "tenant-total", Limit: 12_000, WindowMS: 60_000, Count: 10 * share})
			}
		}
	}
	expectOver(t, d.budgets, 30*time.Minute, "full", "high")
}

func TestADailyBudgetIsJudgedByItsLevel(t *testing.T) {
	d := platform(t, "alerts: {tenant_budget: {rule: ai-tokens-tenant}}")
	level := func(elapsed time.Duration, used int64) {
		d.hear(elapsed, events.Event{Type: events.Budget, Tenant: "slovan", Rule: "ai-tokens-tenant", Limit: 100, WindowMS: 86_400_000, Count: 1, Used: used})
	}
	level(0, 80)
	expectOver(t, d.budgets, time.Hour)
	level(time.Hour, 81)
	expectOver(t, d.budgets, 89*time.Minute)
	expectOver(t, d.budgets, 90*time.Minute, "slovan")
	level(24*time.Hour, 1)
	expectOver(t, d.budgets, 24*time.Hour)
}

func TestTheStoreIsDownAfterItsTimeAndUntilEveryReplicaIsBack(t *testing.T) {
	d := platform(t, "")
	say := func(elapsed time.Duration, replica, status string) {
		d.hear(elapsed, events.Event{Type: events.Store, Replica: replica, Status: status, Since: at(elapsed)})
	}
	say(0, "a", events.Down)
	say(time.Second, "b", events.Down)
	expectOver(t, d.store, 5*time.Second-time.Millisecond)
	expectOver(t, d.store, 5*time.Second, "redis")
	say(6*time.Second, "a", events.Up)
	expectOver(t, d.store, 6*time.Second, "redis")
	expectOver(t, d.store, time.Second+storeQuiet) // b has stopped.
}

func BenchmarkAnAnonymousHit(b *testing.B) {
	d := platform(b, "")
	data := []byte(`{"id":"uGh3kXq0YJc1n5bT8wzR2e","type":"hit","time":"2027-01-04T00:00:00Z","count":3,"resource":"page",` +
		`"service":"registry-mcp","ip":"192.0.2.7","rule":"ip-anonymous","reason":"limited","limit":30}`)
	for b.Loop() {
		event, err := events.Decode(events.Hit.Subject(), data)
		testenv.Must(b, err)
		d.observe(&event, testenv.Epoch)
	}
}

func TestTheAlertsPageShowsTheDefaults(t *testing.T) {
	page, err := os.ReadFile("../../../docs/alerts.md")
	testenv.Must(t, err)
	shown, err := policy.Parse(regexp.MustCompile("(?s)```yaml\n(.*?)```").FindSubmatch(page)[1])
	testenv.Must(t, err)
	preset, err := policy.Parse([]byte("extends: platform"))
	testenv.Must(t, err)
	if diff := cmp.Diff(preset.Alerts, shown.Alerts); diff != "" {
		t.Error(diff)
	}
}
