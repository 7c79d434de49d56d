package main

import (
	"encoding/csv"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
)

// guideStep matches a comment that tells the test what to do, or a command and its output.
var guideStep = regexp.MustCompile("(?m)^<!-- (.+) -->$|^\\$ weir (.+)\n((?:[^$`<].*\n)*)")

// These steps carry the guide's story further, through a cycle day, two new months and a lost Redis.
const (
	usageAfterTheUpgrade = `$ weir usage --tenant acme
RULE    USED          LIMIT                   LEFT    RESETS
calls   1002          60000 (50000 included)  58998   2027-01-31T23:00:00Z
export  1             10                      9       2027-01-20T23:00:00Z
ai      25000 tokens  1000000                 975000  2027-01-20T23:00:00Z
`
	monthsAfterTheGuide = `$ weir tier set globex enterprise --cycle-day 31
Set: tenant globex has tier enterprise and cycle day 31
<!-- at 2027-01-31T23:00:00Z -->
$ weir check search --tenant acme --cost 300
allowed  59700 of 60000 left under calls; resets 2027-02-28T23:00:00Z
$ weir check search --tenant globex --cost 70000
allowed  unlimited under calls
$ weir usage --tenant globex
RULE    USED      LIMIT      LEFT  RESETS
calls   70000     unlimited  -     2027-02-27T23:00:00Z
export  0         unlimited  -     2027-02-01T23:00:00Z
ai      0 tokens  unlimited  -     2027-02-01T23:00:00Z
<!-- lose Redis -->
$ weir usage --tenant acme
RULE    USED      LIMIT                   LEFT     RESETS
calls   300       60000 (50000 included)  59700    2027-02-28T23:00:00Z
export  0         10                      10       2027-02-01T23:00:00Z
ai      0 tokens  1000000                 1000000  2027-02-01T23:00:00Z
<!-- at 2027-02-28T09:00:00Z -->
$ weir check search --tenant globex --cost 40
allowed  unlimited under calls
<!-- at 2027-03-01T09:00:00Z -->
$ weir usage report --month 2027-01
TENANT  RULE   UNIT    FROM        TO          USED   INCLUDED  OVERAGE
acme    ai     tokens  2027-01-01  2027-01-31  25000  -         -
acme    calls  -       2027-01-01  2027-01-31  62000  50000     12000
$ weir usage report --month 2027-02 --by period --csv
tenant,principal,detail,rule,unit,from,to,used,included,overage,degraded,key_name
acme,,,calls,,2027-02-01,2027-02-28,300,50000,0,,
globex,,,calls,,2027-01-01,2027-02-27,70000,,,,
globex,,,calls,,2027-02-28,2027-03-30,40,,,,
`
)

func TestThePlansGuideEndsWithTheReportThatWasSpent(t *testing.T) {
	t.Parallel()
	_, guide := sellersGuide(t)
	const tokensSpent = "975000 of 1000000 left under ai; resets 2027-01-20T23:00:00Z\n"
	before, after, found := strings.Cut(guide, tokensSpent)
	if !found {
		t.Fatal("the guide spends no tokens")
	}
	script := before + tokensSpent + usageAfterTheUpgrade + after + monthsAfterTheGuide
	policyFile := policyFile(t, regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(guide)[1])
	zone, err := time.LoadLocation("Europe/Bratislava")
	testenv.Must(t, err)
	clock, redis := new(testenv.Clock), testenv.StartRedis(t)
	url := serve(t, app.Host{Now: clock.Now, Tick: 100 * time.Millisecond}, "--policy", policyFile, "--redis", redis.URL, "--store-timeout=10s", "--roles=limiter,usage").NATS
	notices, err := testenv.Connect(t, url).SubscribeSync(events.Quota.Subject())
	testenv.Must(t, err)

	tally := map[string]int64{}
	for _, step := range guideStep.FindAllStringSubmatch(script, -1) {
		instruction, command, want := step[1], step[2], step[3]
		args := append(strings.Fields(command), "--nats", url)
		switch {
		case instruction == "lose Redis":
			awaitReport(t, url, tally)
			testenv.Must(t, redis.Client.FlushAll(t.Context()).Err())
		case instruction != "":
			at, err := time.Parse(time.RFC3339, strings.TrimPrefix(instruction, "at "))
			testenv.Must(t, err)
			clock.Set(at)
		case args[0] == "usage":
			expectEventually(t, want, args)
		default:
			got := weir(t, args...)
			if got.out != want {
				t.Errorf("weir %s printed:\n%s%s", command, got.out, got.err)
			}
			if args[0] == "check" && got.code == 0 {
				addToTally(tally, args, clock.Now().In(zone).Format(time.DateOnly))
			}
		}
	}
	if len(tally) < 6 {
		t.Fatalf("the guide spent only %v", tally)
	}
	awaitReport(t, url, tally)

	weir(t, "usage", "report", "--month=2027-01", "--tenant=acme", "--rule=cals", "--nats", url).
		expect(t, 0, `Nothing was metered for the tenant "acme" under the rule "cals" from 2027-01-01`)

	var sent []string
	for len(sent) < 2 {
		msg, err := notices.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		event, err := events.Decode(msg.Subject, msg.Data)
		testenv.Must(t, err)
		sent = append(sent, fmt.Sprint(event.Tenant, " ", event.Rule, " ", event.Threshold, "% ", event.Used, "/", event.Limit))
	}
	if slices.Sort(sent); !slices.Equal(sent, []string{"acme calls 100% 1000/1000", "acme calls 80% 1000/1000"}) {
		t.Errorf("the notices were %q", sent)
	}
}

// expectEventually runs a command that changes nothing until it prints what is wanted.
func expectEventually(t *testing.T, want string, args []string) {
	t.Helper()
	var got outcome
	defer func() {
		if got.out != want {
			t.Logf("weir %s printed:\n%s%s", strings.Join(args, " "), got.out, got.err)
		}
	}()
	testenv.Eventually(t, "the output", func() bool {
		got = weir(t, args...)
		return got.out == want
	})
}

// addToTally counts an admitted check under "TENANT RULE DATE".
func addToTally(tally map[string]int64, args []string, date string) {
	value := func(flag, otherwise string) string {
		if at := slices.Index(args, flag); at >= 0 {
			return args[at+1]
		}
		return otherwise
	}
	for rule, text := range map[string]string{"calls": value("--cost", "1"), "ai": strings.TrimPrefix(value("--units", ""), "tokens=")} {
		if amount, err := strconv.ParseInt(text, 10, 64); err == nil {
			tally[value("--tenant", "")+" "+rule+" "+date] += amount
		}
	}
}

// awaitReport waits until the report by day equals the tally.
func awaitReport(t *testing.T, url string, tally map[string]int64) {
	t.Helper()
	var reported map[string]int64
	defer func() {
		if !reflect.DeepEqual(reported, tally) {
			t.Logf("reported %v\n tallied %v", reported, tally)
		}
	}()
	testenv.Eventually(t, "the report to equal the tally", func() bool {
		var report admin.UsageReport
		_ = json.Unmarshal([]byte(weir(t, "usage", "report", "--from=2027-01-01", "--to=2028-12-31", "--by=day", "--json", "--nats", url).out), &report)
		reported = map[string]int64{}
		for _, row := range report.Rows {
			reported[row.Tenant+row.Principal+" "+row.Rule+" "+row.From] += row.Used
		}
		return reflect.DeepEqual(reported, tally)
	})
}

func TestTheEmbeddedServiceResumesAQuotaAfterEachRestart(t *testing.T) {
	t.Parallel()
	data, policyFile, clock := t.TempDir(), filepath.Join(t.TempDir(), "policy.yaml"), new(testenv.Clock)
	const policy = "rules: [{name: calls, per: [api_key], algorithm: fixed_window, limit: 100/month, meter: true}]"
	testenv.Must(t, os.WriteFile(policyFile, []byte(policy), 0o600))
	for run := range 3 {
		t.Run(fmt.Sprint("run ", run), func(t *testing.T) {
			url := serve(t, app.Host{Now: clock.Now, Tick: 100 * time.Millisecond}, "--policy", policyFile, "--data", data, "--roles=limiter,usage").NATS
			weir(t, "check", "x", "--api-key=secret", "--cost=30", "--nats", url).expect(t, 0)
			used := fmt.Sprintf(`"used":%d,`, 30*(run+1))
			testenv.Eventually(t, used, func() bool {
				return strings.Contains(weir(t, "usage", "--api-key=secret", "--json", "--nats", url).out, used)
			})
			if run == 2 {
				awaitReport(t, url, map[string]int64{"api_key:2bb80d537b1da3e3 calls 2027-01-04": 90})
			}
		})
	}
}

func TestAReportSaysWhatIsWrongWithItsFlags(t *testing.T) {
	t.Parallel()
	weir(t, "usage", "report").expect(t, exitError, "--month 2027-01")
	weir(t, "usage", "report", "--month", "January").expect(t, exitError, "such as 2027-01")
	weir(t, "usage", "report", "--month", "2027-01", "--csv", "--json").expect(t, exitError, "do not go together")
	url := serve(t, app.Host{}, "--roles=usage").NATS
	weir(t, "usage", "report", "--month", "2027-1", "--nats", url).expect(t, exitError, "meter: true")
}

func TestANameStaysTextInASpreadsheet(t *testing.T) {
	t.Parallel()
	const id = "123e4567-e89b-12d3-a456-426614174000"
	for name, want := range map[string]string{
		"acme": "acme", "žilina, \"a.s.\"\n": "žilina, \"a.s.\"\n", id: id, "marketing1x": "marketing1x",
		"=1+1": "'=1+1", "+1": "'+1", "-1": "'-1", "@SUM(A1)": "'@SUM(A1)", "\t=1": "'\t=1", " =1": "' =1", "＝1": "'＝1",
		"007": "'007", "1e5": "'1e5", "TRUE": "'TRUE", "MARCH1": "'MARCH1", "'quoted": "''quoted",
	} {
		var text strings.Builder
		testenv.Must(t, writeUsageCSV(&text, []admin.UsageRow{{Tenant: name, Used: -1}}))
		cells, err := csv.NewReader(strings.NewReader(text.String())).ReadAll()
		if err != nil || cells[1][0] != want || cells[1][slices.Index(cells[0], "used")] != "-1" {
			t.Errorf("%q became %q, %v", name, cells, err)
		}
	}
}

func TestOneLostMasterOfAClusterIsRestoredAlone(t *testing.T) {
	t.Parallel()
	policyFile, masters := filepath.Join(t.TempDir(), "policy.yaml"), testenv.StartRedisCluster(t)
	const policy, tenants = "rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 100/month, meter: true}]", 12
	testenv.Must(t, os.WriteFile(policyFile, []byte(policy), 0o600))
	url := serve(t, app.Host{Now: new(testenv.Clock).Now}, "--policy", policyFile, "--roles=limiter,usage",
		"--redis", masters[0].URL, "--redis-mode=cluster", "--redis-partitions=4", "--store-timeout=10s").NATS
	tally := map[string]int64{}
	for i := range tenants {
		weir(t, "check", "x", fmt.Sprint("--tenant=t", i), "--cost=30", "--nats", url).expect(t, 0)
		tally[fmt.Sprintf("t%d calls 2027-01-04", i)] = 30
	}
	awaitReport(t, url, tally)
	for _, master := range masters[:2] {
		if len(master.Lifetimes("calls:*")) == 0 {
			t.Fatal("a master has no counter to lose")
		}
		testenv.Must(t, master.Client.FlushAll(t.Context()).Err())
		for i := range tenants {
			testenv.Eventually(t, "the quota", func() bool {
				return strings.Contains(weir(t, "usage", fmt.Sprint("--tenant=t", i), "--json", "--nats", url).out, `"used":30,`)
			})
		}
	}
}

func TestMoneyThatWasSpentIsRestoredAfterRedisIsLost(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	service := serve(t, app.Host{Now: new(testenv.Clock).Now, Tick: 100 * time.Millisecond}, "--redis", redis.URL, "--store-timeout=10s", "--roles=limiter,usage",
		"--policy", policyFile(t, "rules: [{name: spend, per: [tenant], unit: microusd, algorithm: fixed_window, limit: $20/month, meter: true}]"))
	run := func(line string) outcome { return weir(t, append(strings.Fields(line), "--nats", service.NATS)...) }
	awaitMetric := func(line string) {
		testenv.Eventually(t, line, func() bool { return strings.Contains(fetch(t, service.HTTP+"/metrics"), "\n"+line+"\n") })
	}
	run("check chat --tenant acme --units microusd=$7.50").expect(t, 0)
	testenv.Eventually(t, "the report", func() bool { return strings.Contains(run("usage report --month 2027-01").out, "$7.50") })
	awaitMetric("weir_usage_unpublished_seconds 0")
	testenv.Must(t, redis.Client.FlushAll(t.Context()).Err())
	awaitMetric("weir_usage_restored_total 1")
	run("usage --tenant acme").expect(t, 0, "$7.50", "$12.50")
}
