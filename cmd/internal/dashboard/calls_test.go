package dashboard_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

type foundPage struct {
	Kind, Name string
	Findings   []struct{ Tone, Label, Text string }
	Calls      struct{ Data *admin.Calls }
}

func (p foundPage) labels() (labels []string) {
	for _, finding := range p.Findings {
		labels = append(labels, finding.Label)
	}
	return labels
}

type found struct {
	Search    string
	Searching bool
	Pages     []foundPage
}

func search(t *testing.T, handler http.Handler, text string, more ...string) (result found) {
	t.Helper()
	testenv.Eventually(t, "every answer about "+text, func() bool {
		_, reply := send(handler, "GET /api/find?q="+url.QueryEscape(text)+strings.Join(more, ""), "")
		result = found{}
		testenv.Must(t, json.Unmarshal([]byte(reply), &result))
		return !result.Searching
	})
	return result
}

func pageOf(t *testing.T, handler http.Handler, text string) foundPage {
	t.Helper()
	pages := search(t, handler, text).Pages
	if len(pages) != 1 || pages[0].Calls.Data == nil {
		t.Fatalf("%s has the pages %+v", text, pages)
	}
	return pages[0]
}

// scenario is one caller under a rule of its own.
type scenario struct {
	algorithm, state, search string
	check                    subjects.Check
	limit                    int
}

func (s scenario) send(d dashboardtest.Deployment) subjects.Decision {
	subject, request := subjects.CheckSubject, s.check
	if request.Detail, request.ID = true, fmt.Sprint(rand.Uint64()); s.algorithm == "concurrency" {
		subject = subjects.LeaseAcquireSubject
	}
	return dashboardtest.Call[subjects.Decision](d, subject, request)
}

// scenarios covers every algorithm, state and source of a tier. What the rule counts per is drawn.
func scenarios(random *rand.Rand) (policy string, all []scenario) {
	var rules, tenants, adaptive []string
	for _, algorithm := range []string{"sliding_window", "sliding_log", "fixed_window", "token_bucket", "leaky_bucket", "concurrency"} {
		for _, state := range []string{"plain", "operator", "block", "cooldown", "adaptive"} {
			if algorithm == "concurrency" && (state == "block" || state == "cooldown") {
				continue
			}
			for _, tier := range []string{"default", "own", "tenant's"} {
				name := fmt.Sprint("r", len(all))
				s := scenario{algorithm: algorithm, state: state, limit: 8, check: subjects.Check{
					Resource: name, User: "u" + name, Tenant: "t" + name, IP: fmt.Sprint("192.0.2.", len(all)),
				}}
				switch tier {
				case "own":
					s.check.Tier = "premium"
				case "tenant's":
					tenants = append(tenants, s.check.Tenant+": {tier: premium}")
				default:
					s.limit = 4
				}
				s.search = []string{"user:" + s.check.User, "tenant:" + s.check.Tenant, s.check.IP}[random.IntN(3)]
				per := []string{"user", "user, resource", "ip", "tenant", "principal"}[random.IntN(5)]
				limit := map[bool]string{false: "4/300d", true: "4"}[algorithm == "concurrency"]
				rules = append(rules, fmt.Sprintf("{name: %s, match: {resource: %[1]s}, per: [%s], algorithm: %s, limit: %s, scale: true%s}",
					name, per, algorithm, limit, map[string]string{"block": ", block: 350d", "cooldown": ", cooldown: {after: 2, for: [2h]}"}[state]))
				if state == "adaptive" {
					adaptive = append(adaptive, name)
				}
				all = append(all, s)
			}
		}
	}
	return fmt.Sprintf("tiers: {premium: {multiplier: 2}}\ntenants: {%s}\nrules: [%s]\nadaptive: [{name: api, service: api, rules: [%s], latency: 100ms, floor: 75%%}]",
		strings.Join(tenants, ", "), strings.Join(rules, ", "), strings.Join(adaptive, ", ")), all
}

// keepSlow reports a slow service until the test ends, and returns once the limiter has lowered its limits to the floor.
func keepSlow(t *testing.T, d dashboardtest.Deployment, floor float64) {
	slow, _ := json.Marshal(subjects.Load{Service: "api", Calls: 100, LatencyMS: 900})
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		for ready(); retry.Sleep(ctx, 100*time.Millisecond) == nil; {
			_ = d.Conn.Publish(subjects.LoadSubject, slow)
		}
		return nil
	})
	testenv.Eventually(t, "the limits to be lowered", func() bool {
		return dashboardtest.Call[admin.LimiterStatus](d, admin.ShowLimiters.Subject, nil).Adaptive[0].Factor == floor
	})
}

// enterStates has each scenario's caller spend its limit, and be blocked or cooled down if the scenario says so.
func enterStates(t *testing.T, d dashboardtest.Deployment, random *rand.Rand, all []scenario) {
	var cooling []scenario
	for _, s := range all {
		spends := []int{1, s.limit, s.limit + 3}[random.IntN(3)]
		if s.state == "cooldown" || s.state == "block" {
			spends = s.limit + 2
		}
		for range spends {
			s.send(d)
		}
		switch s.state {
		case "cooldown":
			cooling = append(cooling, s)
		case "operator":
			block := []overrides.Setting{{User: s.check.User}, {Tenant: s.check.Tenant}, {IP: s.check.IP}}[random.IntN(3)]
			dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Request{Setting: block, For: "3h"})
		}
	}
	testenv.Eventually(t, "the cooldowns", func() bool {
		cooling = slices.DeleteFunc(cooling, func(s scenario) bool { return s.send(d).Reason == subjects.Blocked })
		return len(cooling) == 0
	})
}

func TestACallersPageSaysWhatACheckWouldBeTold(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(27, 1))
	policy, all := scenarios(random)
	d := dashboardtest.Deploy(t)
	d.Serve(policy, "--roles=limiter")
	keepSlow(t, d, 0.75)
	enterStates(t, d, random, all)

	handler, reasons := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true}), map[subjects.Reason]int{}
	for _, s := range all {
		asked := time.Now()
		page := pageOf(t, handler, s.search)
		call, told := page.Calls.Data.Calls[0], s.send(d)
		shown, slack := *call.Explained.Decision, time.Since(asked).Milliseconds()+2
		reasons[told.Reason]++
		if told.Allowed { // The check has taken one.
			told.Remaining++
		}
		if shown.Allowed != told.Allowed || shown.Reason != told.Reason || shown.Rule != told.Rule || shown.Limit != told.Limit ||
			shown.Remaining != told.Remaining || shown.Adapted != told.Adapted || max(shown.RetryAfterMS-told.RetryAfterMS, told.RetryAfterMS-shown.RetryAfterMS) > slack {
			t.Errorf("%+v:\nthe page has %+v\na check gets %+v", s, shown, told)
		}
		if slices.Contains(page.labels(), "Allowed") != told.Allowed || slices.Contains(page.labels(), "Refused") == told.Allowed {
			t.Errorf("%+v: the page says %q of %+v", s, page.labels(), told)
		}
		for _, use := range page.Calls.Data.Usage {
			if use.Rule == told.Rule && (*use.Limit != told.Limit || (use.Factor == 0.75) != told.Adapted || (use.Note != "") != told.Adapted) {
				t.Errorf("%+v: its use is %+v of %d, where a check has the limit %d", s, use, *use.Limit, told.Limit)
			}
		}
		for _, offer := range call.Offers {
			if words := strings.Fields(offer.Command); words[1] == "limit" {
				dashboardtest.Call[overrides.Change](d, admin.SetLimit.Subject, overrides.Setting{Tenant: words[5], Rule: words[6], Limit: words[7]})
				if reasons["raised"]++; !s.send(d).Allowed {
					t.Errorf("%+v: %s did not help", s, offer.Command)
				}
			}
		}
	}
	if min(reasons[""], reasons[subjects.Limited], reasons[subjects.Blocked], reasons["raised"]) < 5 {
		t.Errorf("too few of some outcome: %v", reasons)
	}
}

func TestARefusalIsShownWithItsCauseAndWithWhatWouldHelp(t *testing.T) {
	t.Parallel()
	const policy = `
tiers: {premium: {multiplier: 5}}
rules:
  - {name: posts, match: {resource: post}, per: [principal], limit: 10/day, algorithm: sliding_log, scale: true}
  - {name: export, match: {resource: export}, per: [tenant], limit: {default: none, premium: 1/day}}
  - {name: admins, match: {resource: admin}, require: {scopes: admin}}
  - {name: global, match: {resource: global}, per: [], limit: 1/day, algorithm: sliding_log}
  - {name: bursts, match: {resource: burst}, per: [user], limit: 1/day, algorithm: token_bucket, burst: 1}
  - {name: logins, match: {resource: login}, per: [ip], limit: 1/day, algorithm: sliding_log, block: 2d}
`
	d, redis := dashboardtest.Deploy(t), testenv.StartRedis(t)
	for range 2 { // Either may have a caller's last call.
		d.Serve(policy, "--roles=limiter", "--redis", redis.URL)
	}
	handler := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true})
	dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{Tenant: "banned"})
	d.Check(1, subjects.Check{Resource: "global", User: "someone else"})
	for _, c := range []struct {
		check       subjects.Check
		times       int
		reason      subjects.Reason
		rule, offer string
	}{
		{subjects.Check{Resource: "post", Tenant: "a", Tier: "premium"}, 50, subjects.Limited, "posts", "weir limit set --for 2h a posts 100/day"},
		{subjects.Check{Resource: "post", Tenant: "b"}, 10, subjects.Limited, "posts", "weir limit set --for 2h b posts 50/day"}, // 20 would cut a premium colleague.
		{subjects.Check{Resource: "post", Tenant: "c", APIKey: "s3cret"}, 10, subjects.Limited, "posts", "weir limit set --for 2h c posts 50/day"},
		{subjects.Check{Resource: "post"}, 10, subjects.Limited, "posts", ""},
		{subjects.Check{Resource: "post", Tenant: "banned"}, 1, subjects.Blocked, "", "weir block remove --tenant banned"},
		{subjects.Check{Resource: "export", Tenant: "d"}, 1, subjects.NotInPlan, "export", ""},
		{subjects.Check{Resource: "admin", Tenant: "d"}, 1, subjects.Forbidden, "admins", ""},
		{subjects.Check{Resource: "global"}, 1, subjects.Limited, "global", ""},
		{subjects.Check{Resource: "burst", Tenant: "e"}, 1, subjects.Limited, "bursts", ""}, // A higher rate would not refill it at once.
		{subjects.Check{Resource: "login", Tenant: "f", IP: "192.0.2.7"}, 2, subjects.Blocked, "logins", "weir reset --rule logins --ip 192.0.2.7 --tenant f"},
	} {
		c.check.User = c.check.Resource + c.check.Tenant
		d.Check(c.times, c.check)
		call := pageOf(t, handler, "user:"+c.check.User).Calls.Data.Calls[0]
		var offered []string
		for _, offer := range call.Offers {
			offered = append(offered, offer.Command)
		}
		if got := call.Explained.Decision; got.Reason != c.reason || got.Rule != c.rule || strings.Join(offered, "; ") != c.offer {
			t.Errorf("%+v: got %+v, and the offers %q", c.check, got, offered)
		}
	}
	byKey := pageOf(t, handler, "api_key:"+check.Fingerprint("s3cret")).Calls.Data
	if call := byKey.Calls[0]; call.Check.APIKey != check.Fingerprint("s3cret") || call.Check.Tenant != "c" || byKey.Usage[0].Used != 10 {
		t.Errorf("by its fingerprint, the key has %+v", byKey)
	}
	if page := pageOf(t, handler, "user:nobody"); !slices.Equal(page.labels(), []string{"Not judged"}) || page.Findings[0].Tone != "plain" {
		t.Errorf("of a stranger it says %+v", page.Findings)
	}
}

func TestAnExactNameIsNeverCut(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve("outbound: {queues: {slow: {rate: 1/hour}}}", "--roles=limiter")
	for _, name := range []string{"Ján", "Ján Kováč", "7", "Power User 7", "Acme", "Acme Inc."} {
		d.Check(1, subjects.Check{Resource: "a", User: name})
	}
	for _, name := range []string{"acme", "eu/acme", "1234567890123456"} {
		d.Check(1, subjects.Check{Resource: "a", Tenant: name})
	}
	handler := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true})
	for text, want := range map[string]string{
		"user:Ján Kováč": "user Ján Kováč", "user:Ján Novák": "user Ján Novák", "Power User 7": "user Power User 7", "Acme Inc.": "user Acme Inc.",
		"eu/acme": "tenant eu/acme", "1234567890123456": "tenant 1234567890123456", "slow/acme": "tenant acme", " acme, ": "tenant acme",
		`"user:Ján Kováč" of tenant acme had 101 hits in 1h`: "user Ján Kováč",
	} {
		if page := pageOf(t, handler, search(t, handler, text, "&pasted").Search); page.Kind+" "+page.Name != want {
			t.Errorf("%s opens %s %s", text, page.Kind, page.Name)
		}
	}
	if pages := search(t, handler, "us/acme", "&pasted").Pages; len(pages) > 0 {
		t.Errorf("a name that nobody has opens %+v", pages)
	}
}

func TestWhatIsOnlyPartlyTrueOrNotKnownIsSaidSo(t *testing.T) {
	t.Parallel()
	d, redis := dashboardtest.Deploy(t), testenv.StartRedis(t)
	link := testenv.StartLink(t, strings.TrimPrefix(redis.URL, "redis://"))
	d.Serve("tiers: {pro: {}}\nrules: [{name: calls, per: [user], limit: 5/day}]", "--roles=limiter", "--redis=redis://"+link.Address)
	dashboardtest.Call[overrides.Change](d, admin.SetTier.Subject, json.RawMessage(`{"tenant": "acme", "tier": "pro", "cycle_day": 15, "for": "1ms"}`))
	dashboardtest.Call[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{IP: "192.0.2.7"})
	d.Check(1, subjects.Check{Resource: "a", User: "ada"})
	handler := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true})

	if terms := pageOf(t, handler, "acme").Calls.Data; terms.Tier != "" || terms.CycleDay != 15 {
		t.Errorf("after its tier has ended, the tenant has %+v", terms)
	}
	if got := pageOf(t, handler, "192.0.2.0/24").labels(); got[0] != "Partly blocked" {
		t.Errorf("the network is %q", got)
	}
	link.Stall()
	t.Cleanup(link.Resume)
	testenv.Eventually(t, "the page to blame Redis", func() bool {
		page := search(t, handler, "user:ada").Pages[0]
		if slices.Contains(page.labels(), "Allowed") {
			t.Fatalf("without its counts, the user is %q", page.labels())
		}
		return strings.Contains(page.Findings[0].Text, "Redis is failing") && page.Calls.Data.UsageError != ""
	})
}
