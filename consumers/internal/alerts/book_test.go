package alerts

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/events"
)

// settle runs rounds until nothing changes, and counts the changes by status and by why they are held.
func settle(b *book, on detector, elapsed, steady time.Duration) string {
	counts := map[string]int{}
	r := round{alarm: alarm{name: alertadmin.TokenHits, detector: on}, now: at(elapsed), steady: steady}
	for changes := b.changes(r); len(changes) > 0; changes = b.changes(r) {
		for _, alert := range changes {
			b.record(alert, r.now)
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
	d, b := platform(t, ""), newBook()
	hit := events.Event{Type: events.Hit, Principal: "user:ada", Count: 101}
	d.hear(0, hit)
	expectChanges(t, settle(b, d.principals, 59*time.Minute, 0), "firing/:1")
	expectChanges(t, settle(b, d.principals, 63*time.Minute, 0), "")
	d.hear(63*time.Minute, hit)
	expectChanges(t, settle(b, d.principals, 64*time.Minute, 0), "")
	expectChanges(t, settle(b, d.principals, 3*time.Hour, -1), "")
	expectChanges(t, settle(b, d.principals, 3*time.Hour, 0), "resolved/:1")
}

func TestAStormIsBoundedAndPagesAgainOnlyForNewMembers(t *testing.T) {
	d, b := platform(t, ""), newBook()
	storm := func(elapsed time.Duration, from, to int) {
		for i := from; i < to; i++ {
			d.hear(elapsed, events.Event{Type: events.Hit, Principal: fmt.Sprint("user:", i), Count: 101})
		}
	}
	storm(0, 0, 100)
	expectChanges(t, settle(b, d.principals, 0, 0), "firing/:11 firing/grouped:90")
	storm(time.Minute, 100, maxFiring+500)
	expectChanges(t, settle(b, d.principals, time.Minute, 0), "firing/grouped:9900")
	expectChanges(t, settle(b, d.principals, regroupAfter, 0), "firing/:1")
	expectChanges(t, settle(b, d.principals, 30*time.Minute, 0), "")
	expectChanges(t, settle(b, d.principals, 2*time.Hour, 0), "resolved/:11 resolved/grouped:9990")
}

func TestALevelReadInAReplayDoesNotFireUntilTheReplayEnds(t *testing.T) {
	d, b := platform(t, "alerts: {tenant_budget: {rule: ai-tokens-tenant}}"), newBook()
	d.hear(0, events.Event{Type: events.Budget, Tenant: "slovan", Rule: "ai-tokens-tenant", Limit: 100, WindowMS: 86_400_000, Used: 99})
	expectChanges(t, settle(b, d.budgets, time.Hour, -1), "")
	expectChanges(t, settle(b, d.budgets, time.Hour, 0), "firing/:1")
}
