package consumers_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/consumers"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestAHundredThousandHitsAreAuditedExactlyThroughCrashes(t *testing.T) {
	const rounds, hitsARound, usersARound = 4, 25_000, 5000
	program := testenv.BuildWeir(t)
	onBothSinks(t, func(t *testing.T, sink consumers.AuditConfig) {
		d := deploy(t, "rules: [{name: closed, per: [user], limit: 0/hour}]")
		d.useRealTime()
		stopLimiter := d.startLimiter(inMemory)
		start := func() *testenv.Process {
			audit := testenv.Start(t, program, "serve", "--roles=audit", "--http=127.0.0.1:0", "--nats", d.server.URL,
				"--data="+sink.Dir, "--audit-mongo="+sink.MongoURI)
			testenv.Eventually(t, "the audit process", func() bool { return strings.Contains(audit.Output(), "Weir is running") })
			return audit
		}

		// Each process finds a round's events waiting, and is killed once it has begun to write them.
		for round := range rounds {
			checks := make([]subjects.Check, hitsARound)
			for i := range checks {
				checks[i] = subjects.Check{Resource: "r", Tenant: numbered("round", round), User: numbered("u", i%usersARound)}
			}
			expectEqual(t, d.decide(checks), hitsARound)
			audit := start()
			testenv.Eventually(t, "the round's first record", func() bool {
				return len(ask[auditlog.Page](d, auditlog.SearchSubject, auditlog.Query{Tenant: numbered("round", round)}).Records) > 0
			})
			audit.Kill()
		}
		stopLimiter()
		start()
		d.publishHits("last")

		var hits int64
		testenv.Eventually(t, "every record", func() bool {
			if len(d.search(auditlog.Query{Person: "ada"})) == 0 {
				return false
			}
			hits = -1 // for the last
			for _, record := range d.search(auditlog.Query{Action: auditlog.RateLimited}) {
				hits += record.Count
			}
			return hits >= rounds*hitsARound
		})
		expectEqual(t, hits, 100_000)
	})
}
