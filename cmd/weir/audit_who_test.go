package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
)

func TestTheAuditLogSaysWho(t *testing.T) {
	t.Parallel()
	const rules = `rules:
  - {name: closed, match: {resource: r}, per: [principal], limit: 0/hour}
  - {name: mails, per: [account], limit: 3/hour}
  - {name: logins, per: [ip, account], limit: 5/hour}
`
	file := policyFile(t, rules)
	service := serve(t, app.Host{}, "--policy", file, "--roles=limiter,audit,alerts")
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", service.NATS)...) }
	first, second := "api_key:"+check.Fingerprint("k1"), "api_key:"+check.Fingerprint("k2")
	for _, key := range []string{"k1", "k1", "k2"} {
		on("check", "r", "--tenant=slovan", "--api-key", key)
	}
	on("block", first, "--by=eva", "--reason=leaked key").expect(t, 0)
	on("block", "192.0.2.7", "--by=eva", "--reason", strings.Repeat("x", 257)).expect(t, exitError, "reason: is up to 256 bytes")
	on("block", "192.0.2.7", "--by=eva", "--reason=scraper").expect(t, 0)
	on("block", "list").expect(t, 0, "leaked key", "scraper")
	on("alerts", "silence", "anonymous_ip_hits", "192.0.2.7", "--by=ivo", "--reason=known").expect(t, 0)
	on("alerts").expect(t, 0, "by ivo: known")
	on("reset", "--account=Ada@example.org").expect(t, 0, "Reset under: mails\nNot reset without --ip: logins\n")
	on("reset", "--account=ada@example.org", "--rule=logins").expect(t, exitError, "logins also needs ip")
	on("reset", "--account=ada@example.org", "--ip=192.0.2.7", "--reason=locked out").expect(t, 0, "Reset under: mails, logins\n")
	testenv.Must(t, os.WriteFile(file, []byte(rules+"  - {name: more, per: [user], limit: 1/hour}\n"), 0o600))
	audit := func() outcome { return on("audit") }
	awaitOutput(t, "alerts.silence", audit)
	all := awaitOutput(t, `policy.reload detail="policy `, audit).out
	if strings.Contains(all, "192.0.2") || strings.Contains(strings.ToLower(all), "ada@") {
		t.Errorf("the log holds personal data:\n%s", all)
	}

	expectRecords := func(want []string, flags ...string) {
		t.Helper()
		got := on(append([]string{"audit"}, flags...)...)
		got.expect(t, 0, want...)
		if strings.Count(got.out, "\n") != len(want) {
			t.Errorf("%v gave:\n%s", flags, got.out)
		}
	}
	expectRecords([]string{"rule=closed principal=" + second}, "--principal", second)
	expectRecords([]string{`by=eva reason="leaked key"`}, "--principal", strings.ToUpper(first), "--action=admin")
	expectRecords([]string{"reason=scraper", "by=ivo reason=known", `reason="locked out"`}, "--principal=::ffff:192.0.2.7")
	expectRecords([]string{"counters: 1", "counters: 2"}, "--principal=account:ADA@example.org")
	on("audit", "--principal=ada").expect(t, exitError, "must be user:ID")
	on("audit", "--rule=Closed", "--summary", "--json").expect(t, 0, `{"count":3,"rules":[{"name":"closed","action":"rate_limited","count":3}],`,
		fmt.Sprintf(`"principals":[{"name":%q,"action":"rate_limited","count":2},{"name":%q,`, first, second))
	on("audit", "--rule=closed", "--summary").expect(t, 0, first+"  rate_limited  2\n", "3 in all.")
}

func TestARecordOfTheFirstReleaseIsFoundByItsUser(t *testing.T) {
	folder := t.TempDir()
	const record = `{"id":"a","action":"rate_limited","resource":"r","personId":"ada","timestamp":"2027-01-04T00:00:00Z","rule":"x","count":4}`
	testenv.Must(t, os.WriteFile(filepath.Join(folder, "2027-01-04.jsonl"), []byte(record+"\n"), 0o600))
	weir(t, "audit", "--files", folder, "--since=2027-01-01", "--principal=user:ada", "--json").expect(t, 0, record)
	weir(t, "audit", "--files", folder, "--since=2027-01-01", "--principal=user:bob").expect(t, 0, "No records")
}
