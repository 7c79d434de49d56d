package consumers_test

import (
	"bytes"
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// NATS, the limiter and the search are processes too, since the race detector would make them ten times slower.
func TestAHundredThousandHitsAreAuditedExactlyThroughCrashes(t *testing.T) {
	const rounds, hitsARound = 4, 25_000
	program := testenv.BuildWeir(t)
	onBothSinks(t, func(t *testing.T, sink audit.Config) {
		address, folder := testenv.FreeAddress(t), t.TempDir()
		serve := func(flags ...string) *testenv.Process {
			service := testenv.Start(t, program, append([]string{"serve", "--http=127.0.0.1:0", "--log-level=warn"}, flags...)...)
			testenv.Eventually(t, "start-up", func() bool { return strings.Contains(service.Output(), "Weir is running") })
			return service
		}
		startAudit := func() *testenv.Process {
			return serve("--roles=audit", "--nats", address, "--data="+sink.Dir, "--audit-mongo="+sink.MongoURI)
		}
		audited := func(filters ...string) int {
			records, err := exec.Command(program, append([]string{"audit", "--json", "--nats", address}, filters...)...).Output()
			testenv.Must(t, err)
			return sumOfCounts(records)
		}
		write(t, "rules: [{name: closed, per: [user], limit: 0/hour}]", folder, "policy.yaml")
		serve("--roles=limiter", "--listen", address, "--policy", folder+"/policy.yaml")
		d := deployOn(t, address, "")

		// Each process finds thousands of events waiting, and is killed as soon as one of them is seen written.
		for round := range rounds {
			d.refuseMany(hitsARound, numbered("round", round))
			audit := startAudit()
			testenv.Eventually(t, "the round's first record", func() bool {
				reply, err := d.nc.Request(subjects.AdminPrefix+"audit.search", fmt.Appendf(nil, `{"tenant":%q,"person":"0"}`, numbered("round", round)), testenv.Patience)
				return err == nil && sumOfCounts(reply.Data) > 0
			})
			audit.Kill()
		}

		audit := startAudit()
		poll(t, "every record", func() bool { return audited() >= rounds*hitsARound })
		audit.Signal(syscall.SIGTERM)
		expectEqual(t, audit.Wait(), 0)
		startAudit()
		d.refuseMany(500, "after")
		poll(t, "whatever came before these", func() bool { return audited("--tenant=after") == 500 })
		expectEqual(t, audited()-500, 100_000)
	})
}

// refuseMany has checks refused, five for each user. One that is shed is sent again.
func (d *deployment) refuseMany(count int, tenant string) {
	d.t.Helper()
	for refused := 0; refused < count; {
		var checks []string
		for i := refused; i < min(refused+500, count); i++ {
			checks = append(checks, `{"resource":"r","tenant":"`+tenant+`","user":"`+strconv.Itoa(i/5)+`"}`)
		}
		reply, err := d.nc.Request(subjects.BatchSubject, []byte("["+strings.Join(checks, ",")+"]"), testenv.Patience)
		testenv.Must(d.t, err)
		hits := bytes.Count(reply.Data, []byte(`"rule":"closed"`))
		refused += hits
		if hits+bytes.Count(reply.Data, []byte(subjects.Overloaded)) != len(checks) {
			d.t.Fatalf("got %.300s", reply.Data)
		}
	}
}

var leadingNumber = regexp.MustCompile(`^\d+`)

func sumOfCounts(records []byte) (sum int) {
	for _, rest := range bytes.Split(records, []byte(`"count":`))[1:] {
		count, _ := strconv.Atoi(string(leadingNumber.Find(rest)))
		sum += count
	}
	return sum
}
