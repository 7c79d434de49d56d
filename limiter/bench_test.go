package limiter_test

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/subjects"
)

// BenchmarkBatch reports the processor time that a limiter spends on a call, from a batch's text to its reply, with
// a real Redis. Unlike the time on the clock, that means something on a busy machine. An operation is 100 calls.
func BenchmarkBatch(b *testing.B) {
	const calls = 100
	for _, load := range []struct {
		name, preset string
		check        func(n int) subjects.Check
		inGroups     bool
	}{
		{"three gates", "bench", threeGates, false}, {"mixed", "platform", mixed, false}, {"groups", "bench", threeGates, true},
	} {
		b.Run(load.name, func(b *testing.B) {
			checks, settlements := make([][]byte, b.N), make([][]byte, b.N)
			for i := range checks {
				checks[i], settlements[i] = compact.StartList(nil), compact.StartList(nil)
				for n := i * calls; n < (i+1)*calls; n++ {
					check := load.check(n)
					part := compact.AppendCheck(nil, &check)
					if load.inGroups {
						part = compact.AppendGroup(nil, compact.Terms{}, descriptorsOf(check))
					}
					if checks[i] = compact.AppendPart(checks[i], part); check.ID != "" {
						settlements[i] = compact.AppendPart(settlements[i], compact.AppendSettlement(nil, part, nil, map[string]int64{"tokens": 7}))
					}
				}
			}
			ask := startDirect(b, "extends: "+load.preset)
			b.ReportAllocs()
			b.ResetTimer()
			before := processorTime(b)
			for i := range checks {
				var first subjects.Decision
				if compact.ReadDecision(ask(subjects.BatchSubject, checks[i])[0], &first); !first.Allowed || first.Degraded {
					b.Fatalf("got %+v", first)
				}
				ask(subjects.SettleSubject, settlements[i])
			}
			b.ReportMetric((processorTime(b)-before).Seconds()*1e6/float64(b.N*calls), "cpu-µs/call")
		})
	}
}

func threeGates(n int) subjects.Check {
	user := n * 7919 % 20_000
	return subjects.Check{
		Resource: "bench.call", User: fmt.Sprint("u", user), Tenant: fmt.Sprint("t", user%2000), IP: fmt.Sprintf("10.0.%d.%d", user/256, user%256),
	}
}

// mixed has scopes, asks for detail or headers, and reserves tokens one time in five.
func mixed(n int) subjects.Check {
	check := threeGates(n)
	check.Resource, check.Service, check.Operation = "mcp.tool.get_person", "registry-mcp", "read"
	check.Scopes, check.Detail, check.Headers = []string{"registry.read", "activity.read"}, n%2 == 0, n%2 == 1
	if n%5 == 0 {
		check.ID, check.Units = fmt.Sprint("id", n), map[string]int64{"tokens": 20}
	}
	return check
}

// descriptorsOf splits a check as Envoy would ask it.
func descriptorsOf(c subjects.Check) []subjects.Check {
	return []subjects.Check{{Resource: "ip", IP: c.IP, Cost: 1}, {Resource: "user", User: c.User, Cost: 1}, {Resource: "tenant", Tenant: c.Tenant, Cost: 1}}
}

func startDirect(b *testing.B, policy string) (ask func(subject string, list []byte) (replies [][]byte)) {
	nc, redis := testenv.StartNATS(b).Connect(), testenv.StartRedis(b)
	var way direct.Limiter
	testenv.Run(b, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{
			Env: role.Env{NATS: nc, Policy: []byte(policy), Ready: ready}, Redis: limiter.Redis{URL: redis.URL, Timeout: testenv.Patience},
			Serving: func(serving direct.Limiter) { way = serving },
		})
	})
	return func(subject string, list []byte) [][]byte {
		reply, err := direct.Ask(b.Context(), way, subject, list, nil, testenv.Patience)
		testenv.Must(b, err)
		replies, _ := compact.Parts(reply, 1)
		return replies
	}
}

func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	testenv.Must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
