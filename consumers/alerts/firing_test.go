package alerts

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
)

// The states of the leader's reading of events.
const upToDate, behind = false, true

// runRounds runs rounds until nothing changes, and counts the changes by status and by why they are held.
func runRounds(f *firingAlerts, on detector, elapsed time.Duration, behind bool) string {
	counts := map[string]int{}
	r := round{definition: definition{name: admin.TokenHits, input: countedEvents, detector: on}, now: at(elapsed), behind: behind}
	for changes := f.changes(r); len(changes) > 0; changes = f.changes(r) {
		for _, alert := range changes {
			f.record(alert, r.now)
			counts[alert.Status+"/"+alert.Held]++
		}
	}
	return fmt.Sprint(counts)
}

func expectChanges(t *testing.T, got, want string) {
	t.Helper()
	if got != "map["+want+"]" {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAHoveringCountPagesOnceAndNothingResolvesUnread(t *testing.T) {
	d, f := platformDetectors(t, ""), newFiringAlerts()
	hit := events.Event{Type: events.Hit, Principal: "user:ada", Count: 101}
	d.observeAt(0, hit)
	expectChanges(t, runRounds(f, d.principals, 59*time.Minute, upToDate), "firing/:1")
	expectChanges(t, runRounds(f, d.principals, 63*time.Minute, upToDate), "")
	d.observeAt(63*time.Minute, hit)
	expectChanges(t, runRounds(f, d.principals, 64*time.Minute, upToDate), "")
	expectChanges(t, runRounds(f, d.principals, 3*time.Hour, behind), "")
	expectChanges(t, runRounds(f, d.principals, 3*time.Hour, upToDate), "resolved/:1")
}

func TestAStormIsBoundedAndPagesAgainOnlyForNewMembers(t *testing.T) {
	d, f := platformDetectors(t, ""), newFiringAlerts()
	f.capacity = 1000
	storm := func(elapsed time.Duration, from, to int) {
		for i := from; i < to; i++ {
			d.observeAt(elapsed, events.Event{Type: events.Hit, Principal: fmt.Sprint("user:", i), Count: 101})
		}
	}
	storm(0, 0, 100)
	expectChanges(t, runRounds(f, d.principals, 0, upToDate), "firing/:11 firing/grouped:90")
	storm(time.Minute, 100, f.capacity+500)
	expectChanges(t, runRounds(f, d.principals, time.Minute, upToDate), "firing/grouped:900")
	expectChanges(t, runRounds(f, d.principals, repeatGroupAfter, upToDate), "firing/:1")
	expectChanges(t, runRounds(f, d.principals, 30*time.Minute, upToDate), "")
	expectChanges(t, runRounds(f, d.principals, 2*time.Hour, upToDate), "resolved/:11 resolved/grouped:990")
}

func TestOneTenantsStormKeepsNoOtherFromFiringOrPaging(t *testing.T) {
	d, f := platformDetectors(t, ""), newFiringAlerts()
	f.capacity = 1000
	for i := range f.capacity + 1 {
		d.observeAt(0, events.Event{Type: events.Hit, Principal: fmt.Sprint("user:", i), Tenant: "loud", Count: 101})
	}
	expectChanges(t, runRounds(f, d.principals, 0, upToDate), "firing/:11 firing/grouped:990")
	if tenant, overflowed := f.takeOverflow(); !overflowed || tenant != "loud" {
		t.Errorf("overflowed: %v, and the largest tenant is %q", overflowed, tenant)
	}

	for i := range 30 {
		d.observeAt(0, events.Event{Type: events.Hit, Principal: fmt.Sprint("user:quiet", i), Tenant: fmt.Sprint("quiet", i), Count: 101})
	}
	expectChanges(t, runRounds(f, d.principals, 0, upToDate), "firing/:9 firing/grouped:21")
}

func TestALevelReadInAReplayDoesNotFireUntilTheReplayEnds(t *testing.T) {
	d, f := platformDetectors(t, "alerts: {tenant_budget: {rule: ai-tokens-tenant}}"), newFiringAlerts()
	d.observeAt(0, events.Event{Type: events.Budget, Tenant: "slovan", Rule: "ai-tokens-tenant", Limit: 100, WindowMS: 86_400_000, Used: 99})
	expectChanges(t, runRounds(f, d.budgets, time.Hour, behind), "")
	expectChanges(t, runRounds(f, d.budgets, time.Hour, upToDate), "firing/:1")
}
