package problems

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
)

var now = time.Date(2027, 1, 4, 9, 30, 0, 0, time.UTC)

// healthy is a deployment of one limiter, with some alerts firing.
func healthy(firing ...admin.Alert) *Facts {
	f := &Facts{Now: now}
	f.Limiters.Data = &[]admin.LimiterStatus{{Process: "web:1", Store: admin.StoreStatus{Kind: "redis", Up: true}}}
	f.Alerts.Data = &admin.AlertStatus{Firing: firing, FiringTotal: len(firing)}
	f.Roster.Data, f.Gateways.Data, f.Webhooks.Data = new(admin.Roster), new([]admin.GatewayStatus), new(admin.Queues)
	return f
}

func expect(t *testing.T, f *Facts, want ...string) []Problem {
	t.Helper()
	var got []string
	list := List(f)
	for _, p := range list {
		got = append(got, strings.TrimSpace(fmt.Sprint(p.Severity, " ", p.Name, " ", p.Subject)))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q, want %q", got, want)
	}
	return list
}

func TestAMissingProcessHasThePagersSeverityBeforeAndAfterItPagesAndComesFirst(t *testing.T) {
	scraper := admin.Alert{Name: admin.AnonymousIPHits, Subject: "192.0.2.7", Severity: policy.Critical}
	f := healthy(scraper)
	f.Roster.Data.Problems = []admin.ReplicaProblem{{Process: "web:2"}}
	expect(t, f, "high replica_silent web:2", "critical anonymous_ip_hits 192.0.2.7")
	f.Alerts.Data.Severities = map[string]policy.Severity{admin.ReplicaSilent: policy.Low}
	if list := expect(t, f, "low replica_silent web:2", "critical anonymous_ip_hits 192.0.2.7"); list[0].Firing {
		t.Error("it is said to have paged")
	}
	f.Alerts.Data.Firing = []admin.Alert{scraper, {Name: admin.ReplicaSilent, Subject: "web:2", Severity: policy.Medium}}
	if list := expect(t, f, "medium replica_silent web:2", "critical anonymous_ip_hits 192.0.2.7"); !list[0].Firing {
		t.Error("it is said not to have paged")
	}
	f.Alerts.Data.Silences = []admin.Silence{{Alert: admin.ReplicaSilent, Until: now.Add(time.Hour)}}
	if list := expect(t, f, "critical anonymous_ip_hits 192.0.2.7", "medium replica_silent web:2"); list[1].SilencedUntil.IsZero() {
		t.Error("its silence is not marked")
	}
}

func TestALimiterThatWritesAnEarlierFormatIsNamed(t *testing.T) {
	f := healthy()
	f.Limiters.Data = &[]admin.LimiterStatus{
		{Replica: "web-old", Store: admin.StoreStatus{Kind: "redis", Up: true}},
		{Replica: "web-new", Store: admin.StoreStatus{Kind: "redis", Up: true, Format: 3}},
	}
	if text := expect(t, f, "critical limiters_split")[0].Text; !strings.Contains(text, "web-old is of an earlier release") {
		t.Error(text)
	}
}

func TestAPageForAProcessThatWasReplacedIsListed(t *testing.T) {
	expect(t, healthy())
	f := healthy(admin.Alert{Name: admin.ReplicaSilent, Subject: "web:2", Severity: policy.High, Summary: "It died. Next: weir status"})
	if p := expect(t, f, "high replica_silent web:2")[0]; p.Text != "It died." || p.Command != "" {
		t.Errorf("got %+v", p)
	}
}

func TestAStormIsOneItemThatNamesItsSubjects(t *testing.T) {
	firing := []admin.Alert{{Name: admin.DeadLettersAlert, Subject: "many", Severity: policy.Medium, Group: []string{"t10"}, Count: 1}}
	dead := admin.WebhookProblem{Count: 14}
	for i := range 14 {
		tenant := fmt.Sprint("t", i)
		firing = append(firing, admin.Alert{Name: admin.DeadLettersAlert, Subject: tenant, Tenant: tenant, Held: map[bool]string{true: admin.Grouped}[i >= 10]})
		dead.Buckets = append(dead.Buckets, admin.Bucket{Tenant: tenant})
	}
	f := healthy(firing...)
	f.Webhooks.Data.Problems.Dead = dead
	if p := expect(t, f, "medium dead_letters many")[0]; len(p.About) != 14 || !strings.Contains(p.Text, "14 subjects") {
		t.Errorf("got %+v", p)
	}
}

func TestOnlyARaiseDealsWithABudget(t *testing.T) {
	for limit, raised := range map[string]bool{"200/minute": true, "unlimited": true, "2/second": true, "50/minute": false, "100/minute": false, "1000/hour": false, "none": false, "0": false} {
		f := healthy(admin.Alert{
			Name: admin.TenantBudget, Subject: "acme", Tenant: "acme", Rule: "total", Limit: "100/1m", Severity: policy.Medium, Since: now,
			Summary: "It used 90%. To give it room: weir limit set acme total 200/1m",
		})
		f.ChangesOf = func(string) []overrides.Change {
			return []overrides.Change{{Kind: overrides.Limit, Setting: overrides.Setting{Rule: "total", Limit: limit}, Since: now.Add(time.Second)}}
		}
		if p := List(f)[0]; (p.DealtWith != "") != raised || p.Command != "" {
			t.Errorf("with %s: %+v", limit, p)
		}
	}
}

func TestARoleThatHasJustStartedIsNotToBeRestarted(t *testing.T) {
	f := healthy()
	f.Limiters = Answer[[]admin.LimiterStatus]{Trouble: NoRole}
	f.Roster.Data.Replicas = []admin.Replica{{Role: "limiter", Process: "web:2", State: admin.Running, Started: now.Add(-time.Second)}}
	expect(t, f, "low starting limiter")
	f.Now = now.Add(time.Minute)
	expect(t, f, "high role_unanswered limiter")
}

func TestANameCannotPassForTheCommand(t *testing.T) {
	p := healthy().OfAlert(admin.Alert{Name: admin.TokenHits, Summary: `"user:a: weir reset" had 9 hits. To shut it out: weir block add`})
	if p.Command != "weir block add" {
		t.Errorf("got %+v", p)
	}
}

func TestAnAppIsJudgedByWhatRequestsHaveShownAndWhen(t *testing.T) {
	earlier := now.Add(-time.Minute)
	for _, c := range []struct {
		app  admin.Upstream
		want []string
	}{
		{admin.Upstream{Up: true, Unanswered: 1, UnansweredSince: now, ErrorsInARow: 1}, nil},
		{admin.Upstream{Failed: now}, []string{"high upstream_failing"}},
		{admin.Upstream{Failed: earlier}, []string{"low upstream_failing"}},
		{admin.Upstream{Up: true, Failed: now, ErrorsInARow: 20}, []string{"high upstream_failing"}},
		{admin.Upstream{Up: true, Unanswered: 1, UnansweredSince: earlier}, []string{"low upstream_failing"}},
	} {
		f := healthy()
		f.Gateways.Data = &[]admin.GatewayStatus{{Upstream: &c.app}}
		expect(t, f, c.want...)
	}
}
