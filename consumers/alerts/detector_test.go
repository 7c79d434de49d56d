package alerts

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/roster"
	"github.com/weir/weir/internal/testenv"
)

// platformDetectors returns the detectors of the platform preset, with some lines of policy added.
func platformDetectors(t testing.TB, changes string) *detectors {
	t.Helper()
	p, err := policy.Parse([]byte("extends: platform\n" + changes))
	testenv.Must(t, err)
	return newDetectors(thresholdsOf(p), testPageDetector{}, new(roster.Roster))
}

func at(elapsed time.Duration) time.Time { return testenv.Epoch.Add(elapsed) }

// observeAt hands over an event at the moment that it happens.
func (d *detectors) observeAt(elapsed time.Duration, event events.Event) {
	event.Time = at(elapsed)
	d.observe(&event, event.Time)
}

func expectBreaching(t *testing.T, on detector, elapsed time.Duration, want ...string) {
	t.Helper()
	if got := slices.Sorted(maps.Keys(on.breaching(at(elapsed)))); !slices.Equal(got, want) {
		t.Errorf("at %v, breaching: %v, want %v", elapsed, got, want)
	}
}

func TestATotalIsNeverTooHighAndMissesAtMostOneSlot(t *testing.T) {
	random, sums := rand.New(rand.NewPCG(1, 2)), newWindowSums[struct{}](time.Hour, 100)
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
		total := sums.total(sums.add("ada", "", 1, added[len(added)-1], now), now)
		if least, most := since(now.Add(-time.Hour+30*time.Second)), since(now.Add(-time.Hour)); total < least || total > most {
			t.Fatalf("at %v the total is %d, want %d to %d", now, total, least, most)
		}
		if over := len(sums.aboveThreshold(now)) == 1; over != (total > 100) {
			t.Fatalf("a total of %d is over: %v", total, over)
		}
	}
}

func TestManyAddressesStayBoundedAndHideNoHeavyOne(t *testing.T) {
	const most = 1000
	d := platformDetectors(t, "")
	d.addresses.capacity, d.subnets.capacity = most, most
	for i := range 50_000 {
		elapsed := time.Duration(i) * 10 * time.Millisecond
		own48 := netip.AddrFrom16([16]byte{0x20, 0x01, 0, byte(i >> 16), byte(i >> 8), byte(i)})
		d.observeAt(elapsed, events.Event{Type: events.Hit, Count: 1, IP: own48.String() + "/64"})
		if i%49 == 0 { // 1,021 times
			for host := range 5 {
				d.observeAt(elapsed, events.Event{Type: events.Hit, Count: 1, IP: fmt.Sprint("192.0.2.", host)})
			}
		}
		if rows := max(len(d.addresses.bySubject), len(d.subnets.bySubject)); rows > most {
			t.Fatalf("%d rows", rows)
		}
	}
	expectBreaching(t, d.addresses, 500*time.Second, "192.0.2.0", "192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4")
	expectBreaching(t, d.subnets, 500*time.Second, "192.0.2.0/24")
	d.forgetIdle(at(2 * time.Hour))
	if len(d.addresses.bySubject)+len(d.subnets.bySubject)+len(d.addresses.candidates) > 0 {
		t.Error("quiet addresses are still held")
	}
}

func TestAFullTableKeepsAQuietTenantsCountAndNamesTheLargestTenant(t *testing.T) {
	d := platformDetectors(t, "")
	d.principals.capacity = 100
	quiet := events.Event{Type: events.Hit, Principal: "user:ada", Tenant: "quiet", Count: 60}
	d.observeAt(0, quiet)
	for i := range 1000 {
		d.observeAt(0, events.Event{Type: events.Hit, Principal: fmt.Sprint("user:", i), Tenant: "loud", Count: 90})
	}
	d.observeAt(0, quiet)
	expectBreaching(t, d.principals, 0, "user:ada")
	if tenant, overflowed := d.principals.takeOverflow(); !overflowed || tenant != "loud" {
		t.Errorf("overflowed: %v, and the largest tenant is %q", overflowed, tenant)
	}
}

func TestRefundsLeaveABudgetsAverage(t *testing.T) {
	d := platformDetectors(t, "")
	for elapsed := time.Duration(0); elapsed <= 30*time.Minute; elapsed += 2 * events.LevelInterval {
		report := events.Event{Type: events.Budget, Rule: "tenant-total", Limit: 600, WindowMS: 60_000, Count: 200}
		for _, report.Tenant = range []string{"kept", "refunded"} {
			d.observeAt(elapsed, report)
		}
		report.Count, report.Refunded = 0, 190
		d.observeAt(elapsed, report)
	}
	expectBreaching(t, d.budgets, 30*time.Minute, "kept")
}

func TestAnAlertNamesAnIssuedKey(t *testing.T) {
	d := platformDetectors(t, "")
	alert := admin.Alert{Subject: "api_key:5c1e0f6a9b27d843"}
	d.observeAt(0, events.Event{Type: events.Hit, Count: 5000, Principal: alert.Subject, KeyName: "production", Tenant: "acme"})
	d.principals.describe(&alert, testenv.Epoch)
	if alert.KeyName != "production" || !strings.HasPrefix(alert.Summary, alert.Subject+" (production) of tenant acme had") {
		t.Errorf("got %+v", alert)
	}
}

func TestASurgesAddressesMustAllBeRecent(t *testing.T) {
	d := platformDetectors(t, "")
	d.observeAt(0, events.Event{Type: events.Hit, Count: 1, IP: "192.0.2.4"})
	for host := range 4 {
		d.observeAt(5*time.Minute, events.Event{Type: events.Hit, Count: 2000, IP: fmt.Sprint("192.0.2.", host)})
	}
	expectBreaching(t, d.subnets, 10*time.Minute-time.Second, "192.0.2.0/24")
	expectBreaching(t, d.subnets, 10*time.Minute)
}

func TestABudgetNeedsItsFullTimeAndAddsUpReplicas(t *testing.T) {
	d := platformDetectors(t, "")
	for elapsed := time.Duration(0); elapsed <= 30*time.Minute; elapsed += events.LevelInterval {
		expectBreaching(t, d.budgets, elapsed-time.Second)
		for tenant, share := range map[string]int64{"full": 100, "high": 82, "edge": 80} {
			for range 2 {
				d.observeAt(elapsed, events.Event{Type: events.Budget, Tenant: tenant, Rule: "tenant-total", Limit: 12_000, WindowMS: 60_000, Count: 10 * share})
			}
		}
	}
	expectBreaching(t, d.budgets, 30*time.Minute, "full", "high")
}

func TestADailyBudgetIsJudgedByItsLevel(t *testing.T) {
	d := platformDetectors(t, "alerts: {tenant_budget: {rule: ai-tokens-tenant}}")
	level := func(elapsed time.Duration, used int64) {
		d.observeAt(elapsed, events.Event{Type: events.Budget, Tenant: "slovan", Rule: "ai-tokens-tenant", Limit: 100, WindowMS: 86_400_000, Count: 1, Used: used})
	}
	level(0, 80)
	expectBreaching(t, d.budgets, time.Hour)
	level(time.Hour, 81)
	expectBreaching(t, d.budgets, 89*time.Minute)
	expectBreaching(t, d.budgets, 90*time.Minute, "slovan")
	level(24*time.Hour, 1)
	expectBreaching(t, d.budgets, 24*time.Hour)
}

func TestTheStoreIsDownAfterItsTimeAndUntilEveryReplicaIsBack(t *testing.T) {
	d := platformDetectors(t, "")
	say := func(elapsed time.Duration, replica, status string) {
		d.observeAt(elapsed, events.Event{Type: events.Store, Replica: replica, Status: status, Since: at(elapsed)})
	}
	say(0, "a", events.Down)
	say(time.Second, "b", events.Down)
	expectBreaching(t, d.store, 5*time.Second-time.Millisecond)
	expectBreaching(t, d.store, 5*time.Second, "redis")
	say(6*time.Second, "a", events.Up)
	expectBreaching(t, d.store, 6*time.Second, "redis")
	expectBreaching(t, d.store, time.Second+storeReportLasts) // b has stopped.
}

func BenchmarkAnAnonymousHit(b *testing.B) {
	d := platformDetectors(b, "")
	data := []byte(`{"id":"uGh3kXq0YJc1n5bT8wzR2e","type":"hit","time":"2027-01-04T00:00:00Z","count":3,"resource":"page",` +
		`"service":"registry-mcp","ip":"192.0.2.7","rule":"ip-anonymous","reason":"limited","limit":30}`)
	for b.Loop() {
		event, err := events.Decode(events.Hit.Subject(), data)
		testenv.Must(b, err)
		d.observe(&event, testenv.Epoch)
	}
}

func TestTheAlertsPageShowsTheDefaults(t *testing.T) {
	page, err := os.ReadFile("../../docs/alerts.md")
	testenv.Must(t, err)
	shown, err := policy.Parse(regexp.MustCompile("(?s)```yaml\n(.*?)```").FindSubmatch(page)[1])
	testenv.Must(t, err)
	preset, err := policy.Parse([]byte("extends: platform"))
	testenv.Must(t, err)
	if diff := cmp.Diff(preset.Alerts, shown.Alerts); diff != "" {
		t.Error(diff)
	}
}
