package main

import (
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

const meteredCalls = "tiers: {pro: {multiplier: 5}}\nrules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 10/month, meter: true}]"

func expectCause(t *testing.T, got outcome, cause string) {
	t.Helper()
	if got.code == 0 || !strings.Contains(got.out+got.err, cause) {
		t.Errorf("got %+v, want a failure that names %s", got, cause)
	}
}

func TestWeirsThatShareOnlyRedisRefuseWhatWouldCoverOneSide(t *testing.T) {
	t.Parallel()
	flags := []string{"--roles=limiter,usage", "--policy", secretFile(t, meteredCalls), "--redis", testenv.StartRedis(t).URL, "--store-timeout=30s"}
	first := "--nats=" + serve(t, app.Host{}, flags...).NATS
	serve(t, app.Host{}, append(flags, first)...)
	t.Run("beside another", func(t *testing.T) {
		second := "--nats=" + serve(t, app.Host{}, flags...).NATS
		for _, side := range []string{first, second} {
			for _, command := range []string{"tier set acme pro", "block --user=ada --for=1h", "reset --tenant=acme", "usage report --month=2027-01", "status"} {
				testenv.Eventually(t, command+" to fail", func() bool { return weir(t, append(strings.Fields(command), side)...).code != 0 })
				expectCause(t, weir(t, append(strings.Fields(command), side)...), "the same --nats")
			}
			weir(t, "check", "api", "--tenant=acme", side).expect(t, 0)
		}
		expectCause(t, weir(t, append([]string{"doctor"}, flags...)...), "the same --nats")
	})
	testenv.Eventually(t, "a change once the other has stopped", func() bool { return weir(t, "tier", "set", "acme", "pro", first).code == 0 })
}

func TestLimitersWithDifferentPrefixesRefuseAReset(t *testing.T) {
	t.Parallel()
	flags := []string{"--roles=limiter", "--policy", secretFile(t, meteredCalls), "--redis", testenv.StartRedis(t).URL, "--store-timeout=30s"}
	nats := "--nats=" + serve(t, app.Host{}, flags...).NATS
	serve(t, app.Host{}, append(flags, nats, "--redis-prefix=counter:rate_limit")...)
	weir(t, "reset", "--tenant=acme", nats).expect(t, 0)

	serve(t, app.Host{}, append(flags, nats, "--redis-prefix=other")...)
	testenv.Eventually(t, "status to fail", func() bool { return weir(t, "status", nats).code != 0 })
	for _, command := range [][]string{{"reset", "--tenant=acme"}, {"status"}, append([]string{"doctor"}, flags...)} {
		expectCause(t, weir(t, append(command, nats)...), "--redis-prefix other:")
	}
	weir(t, "tier", "set", "acme", "pro", nats).expect(t, 0)
}
