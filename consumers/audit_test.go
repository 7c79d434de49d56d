package consumers_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func (d *deployment) startAudit(cfg audit.Config) *replica {
	d.t.Helper()
	r := newRole(d.t)
	cfg.NATS, cfg.Replicas, cfg.Now, cfg.Logger, cfg.Metrics = d.connect(), d.replicas, d.now, r.logger, r.metrics
	r.stop = testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		cfg.Ready = ready
		return audit.Run(ctx, cfg)
	})
	return r
}

// search returns the records of every page.
func (d *deployment) search(query auditlog.Query) (records []auditlog.Record) {
	d.t.Helper()
	for more := true; more; more = query.After != "" {
		var page auditlog.Page
		testenv.Eventually(d.t, "an answer to a search", func() bool { // The role may be reconnecting.
			ctx, cancel := context.WithTimeout(d.t.Context(), 15*time.Second)
			defer cancel()
			var err error
			page, err = rpc.Call[auditlog.Page](ctx, d.nc, admin.SearchAudit.Subject, query)
			return err == nil
		})
		records, query.After = append(records, page.Records...), page.Next
	}
	return records
}

func ids(records []auditlog.Record) string {
	var all []string
	for _, record := range records {
		all = append(all, record.ID)
	}
	return strings.Join(all, " ")
}

// expectIDs waits for enough records, and then compares them all.
func (d *deployment) expectIDs(want string) {
	d.t.Helper()
	var got string
	poll(d.t, "the records", func() bool { got = ids(d.search(auditlog.Query{})); return len(got) >= len(want) })
	expectEqual(d.t, got, want)
}

func (d *deployment) publishHits(ids ...string) {
	d.t.Helper()
	for _, id := range ids {
		d.publish(events.Hit, hitEvent(id, d.now(), "ada"))
	}
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	testenv.Must(t, err)
	return string(text)
}

func write(t *testing.T, text string, path ...string) {
	t.Helper()
	testenv.Must(t, os.WriteFile(filepath.Join(path...), []byte(text), 0o600))
}

const firstDay = "2027-01-04.jsonl"

func TestEveryKindOfRecordAndNothingPersonal(t *testing.T) {
	t.Parallel()
	d, folder := deploy(t, "rules: [{name: trial, match: {resource: trial}, per: [user], limit: 0/hour, shadow: true}]"), t.TempDir()
	auditRole := d.startAudit(audit.Config{Dir: folder})
	stopLimiter := d.startLimiter(inMemory)
	caller := func(resource string, scopes ...string) subjects.Check {
		return subjects.Check{Resource: resource, Scopes: scopes, User: "ada", Tenant: "slovan", IP: "192.0.2.7", Token: "t_5f"}
	}
	agent := caller("mcp.tool.list", "mcp.ai_agent")
	agent.Intent = "plan.training"

	d.send(11, caller("mcp.tool.create_comment"), 1)
	d.send(6, subjects.Check{Resource: "auth.login", IP: "192.0.2.7", Account: "ada@example.org"}, 1)
	d.send(1, caller("trial"), 0)
	d.send(1, caller("report", "bypass_rate_limits"), 0)
	d.send(1, caller("health"), 0)
	d.send(1, agent, 0)
	ask[overrides.Change](d, admin.SetBlock.Subject, overrides.Setting{IP: "192.0.2.7", By: "eva"})
	d.send(1, caller("report"), 1)
	stopLimiter()
	d.publish(events.Admin, `{"id":"x","type":"admin","time":"2027-01-04T01:00:00+01:00","count":1,"act":"webhook.purge","queue":"payments","later":1}`)
	auditRole.stop() // A clean stop first writes what is waiting.

	varying := regexp.MustCompile(`("id":|"stored":)"[^"]+"|("sequence":)\d+`)
	// An operator's act is stored at once, so it may come before the refusals of the same second.
	sorted := func(text string) string { return strings.Join(slices.Sorted(strings.Lines(text)), "") }
	written := varying.ReplaceAllString(read(t, folder, firstDay)+read(t, folder, "position.json"), "$1$2…")
	expectEqual(t, sorted(written), sorted(read(t, "testdata", "audit-version1.txt")))
}

func TestACrashBeforeThePositionIsStoredWritesNothingTwice(t *testing.T) {
	t.Parallel()
	d, cfg := deploy(t, ""), audit.Config{Dir: t.TempDir()}
	auditRole := d.startAudit(cfg)
	d.publishHits("a")
	d.expectIDs("a")
	auditRole.stop()
	position := read(t, cfg.Dir, "position.json")

	auditRole = d.startAudit(cfg)
	d.publishHits("b", "c")
	d.expectIDs("a b c")
	auditRole.stop()
	whole := read(t, cfg.Dir, firstDay)
	write(t, whole[:len(whole)-20], cfg.Dir, firstDay)
	write(t, position, cfg.Dir, "position.json")

	d.startAudit(cfg)
	d.expectIDs("a b c")
	expectEqual(t, read(t, cfg.Dir, firstDay), whole)
}

func TestAFolderThatCannotBeWrittenIsWaitedFor(t *testing.T) {
	t.Parallel()
	d, folder := deploy(t, ""), t.TempDir()
	obstacle := filepath.Join(folder, firstDay)
	testenv.Must(t, os.Mkdir(obstacle, 0o700))
	auditRole := d.startAudit(audit.Config{Dir: folder})
	d.publishHits("a", "b")
	auditRole.awaitMetric("weir_audit_sink_up 0")
	if !regexp.MustCompile(`weir_consumer_lag_messages\{consumer="audit"\} [12]\n`).MatchString(auditRole.scrape()) {
		t.Error("it shows no messages waiting")
	}
	if strings.Contains(auditRole.scrape(), `weir_consumer_lag_seconds{consumer="audit"} 0`+"\n") {
		t.Error("it shows no lag")
	}
	testenv.Must(t, os.Remove(obstacle))
	d.expectIDs("a b")
	auditRole.awaitMetric("weir_audit_sink_up 1")
	auditRole.awaitMetric(`weir_consumer_lag_seconds{consumer="audit"} 0`)
	auditRole.awaitMetric(`weir_consumer_lag_messages{consumer="audit"} 0`)
}

func TestASecondWriterOfAFolderWaitsItsTurn(t *testing.T) {
	t.Parallel()
	d, cfg := deploy(t, ""), audit.Config{Dir: t.TempDir()}
	first := d.startAudit(cfg)
	d.publishHits("a")
	d.expectIDs("a")
	d.startAudit(cfg).awaitMetric("weir_audit_sink_up 0")
	first.stop()
	d.publishHits("b")
	d.expectIDs("a b")
}

func TestOldFilesAreRemoved(t *testing.T) {
	t.Parallel()
	d, folder := deploy(t, ""), t.TempDir()
	for _, name := range []string{"2027-01-01.jsonl", "2027-01-02.jsonl", "2020-01-01.txt"} {
		write(t, "", folder, name)
	}
	auditRole := d.startAudit(audit.Config{Dir: folder, RetentionDays: 2})
	d.publishHits("a")
	d.expectIDs("a")
	auditRole.stop()
	left, err := filepath.Glob(filepath.Join(folder, "20*"))
	testenv.Must(t, err)
	expectEqual(t, strings.ReplaceAll(strings.Join(left, ""), folder, ""), "/2020-01-01.txt/2027-01-02.jsonl/"+firstDay)
}

// onBothSinks runs a test with files and with a real MongoDB.
func onBothSinks(t *testing.T, test func(*testing.T, audit.Config)) {
	t.Parallel()
	t.Run("files", func(t *testing.T) { t.Parallel(); test(t, audit.Config{Dir: t.TempDir()}) })
	t.Run("mongo", func(t *testing.T) { t.Parallel(); test(t, audit.Config{MongoURI: startMongo(t).uri}) })
}

func TestEachSink(t *testing.T) {
	onBothSinks(t, func(t *testing.T, cfg audit.Config) {
		d := deploy(t, "")
		auditRole := d.startAudit(cfg)
		setsAsideWhatItCannotParse(d, auditRole)

		d.server.RestartEmpty() // Sequences start again from 1.
		d.publishHits("d", "c", "e")
		d.expectIDs("a b c d e")
		checkSearches(d)
	})
}

func setsAsideWhatItCannotParse(d *deployment, auditRole *replica) {
	d.publishHits("a", "b", "a")
	unparsable := []string{"", "\xff", `{"id":"x"}`, `{"ip":["192.0.2.7"]}`, hitEvent("x", d.now(), strings.Repeat("x", 20_000))}
	for _, data := range unparsable {
		d.publish(events.Hit, data)
	}
	d.publish("of_a_later_release", "?")
	d.publishHits("c")
	d.expectIDs("a b c")
	auditRole.awaitMetric("weir_audit_records_total 3")
	auditRole.awaitMetric("weir_audit_set_aside_total 5")
	aside := d.stored("WEIR_SET_ASIDE")
	expectEqual(d.t, len(aside), len(unparsable))
	expectEqual(d.t, fmt.Sprintln(aside[2].Subject, aside[2].Header.Get("Weir-Subject"), aside[2].Header.Get("Weir-Error"), string(aside[2].Data)),
		`ratelimit.v1.internal.aside.v1 ratelimit.v1.event.hit type: "" does not match the subject {"id":"x"}`+"\n")
}

// checkSearches stores 1,200 records over three days, with many to a timestamp, so that pages end among equals.
func checkSearches(d *deployment) {
	const total = 1200
	day := func(n int) time.Time { return testenv.Epoch.AddDate(0, 0, n) }
	var all []string
	for i := range total {
		event := events.Event{ID: numbered("s", i), Type: events.Hit, Time: day(1 + i/450), Count: 1, Tenant: "trnava", User: fmt.Sprint(i % 500), Shadow: i == 7}
		data, _ := json.Marshal(event)
		testenv.Must(d.t, d.nc.Publish(events.Hit.Subject(), data))
		all = append(all, event.ID)
	}
	d.expectIDs("a b c d e " + strings.Join(all, " "))
	for query, want := range map[auditlog.Query]string{
		{Tenant: "trnava"}:                          strings.Join(all, " "),
		{Person: "5"}:                               "s0005 s0505 s1005",
		{Action: " Shadow-Limited"}:                 "s0007",
		{Person: "5", Since: day(2), Until: day(3)}: "s0505",
		{Person: "5", Tenant: "slovan"}:             "",
	} {
		expectEqual(d.t, ids(d.search(query)), want)
	}
	for request, want := range map[string]string{`{"after":"?"}`: "after: ", `{"action":"admn"}`: "did you mean", `{"user":"ada"}`: "unknown field"} {
		reply, err := d.nc.Request(admin.SearchAudit.Subject, []byte(request), testenv.Patience)
		testenv.Must(d.t, err)
		expectIn(d.t, string(reply.Data), "bad_request", want)
	}
}

func TestOneAddressWithANewKeyEachTimeLeavesATotalAndFewRecords(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: closed, per: [ip], limit: 0/hour}]")
	d.startAudit(audit.Config{Dir: t.TempDir()})
	stopLimiter := d.startLimiter(inMemory)
	checks := make([]subjects.Check, 1000)
	for i := range checks {
		checks[i] = subjects.Check{Resource: "page", IP: "192.0.2.1", APIKey: numbered("key", i)}
	}
	expectEqual(t, d.decide(checks), len(checks))
	stopLimiter()
	var records []auditlog.Record
	poll(t, "every refusal", func() bool {
		var total int64
		records = d.search(auditlog.Query{Action: auditlog.RateLimited})
		for _, record := range records {
			total += record.Count
		}
		return total == int64(len(checks))
	})
	if len(records) > len(checks)/10 {
		t.Errorf("the flood left %d records", len(records))
	}
}
