package main

import (
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// everyStream is a policy under which the roles create every kind of stream.
const everyStream = `
rules:
  - {name: calls, per: [tenant], algorithm: fixed_window, limit: 10/month, meter: true}
  - {name: search, per: [user], limit: 30/minute, cooldown: {after: 20, for: [5m], forget: 24h}}
outbound:
  queues:
    first: {rate: 1/second, keep_delivered: 1h}
    second: {rate: 1/second}
`

// awaitReservations waits for every stream of the policy, and returns the size of each stream that exists.
func awaitReservations(t *testing.T, natsURL, policyText string) (sizes map[string]int64, total int64) {
	t.Helper()
	parsed, err := policy.Parse([]byte(policyText))
	testenv.Must(t, err)
	js, err := jetstream.New(testenv.Connect(t, natsURL))
	testenv.Must(t, err)
	weir(t, "check", "api", "--tenant=acme", "--nats", natsURL).expect(t, 0)
	for _, known := range streams.Catalog(parsed) {
		testenv.Eventually(t, known.Name, func() bool {
			_, err := js.Stream(t.Context(), known.Name)
			return err == nil || known.Name == "WEIR_SET_ASIDE" // This one is made only for an event that cannot be read.
		})
	}
	sizes = map[string]int64{}
	for info := range js.ListStreams(t.Context()).Info() {
		sizes[info.Config.Name] = max(0, info.Config.MaxBytes)
		total += sizes[info.Config.Name]
	}
	return sizes, total
}

func TestTheCatalogListsWhatTheRolesCreateAndStorageLeavesItAlone(t *testing.T) {
	t.Parallel()
	file := secretFile(t, everyStream)
	natsURL := serve(t, app.Host{}, "--policy", file).NATS
	awaitReservations(t, natsURL, everyStream)
	serve(t, app.Host{}, "--policy", file, "--nats", natsURL, "--storage=200 MB")
	created, _ := awaitReservations(t, natsURL, everyStream)

	parsed, err := policy.Parse([]byte(everyStream))
	testenv.Must(t, err)
	listed := map[string]int64{}
	for _, known := range streams.Catalog(parsed) {
		listed[known.Name] = known.MaxBytes
	}
	delete(listed, "WEIR_SET_ASIDE")
	if diff := cmp.Diff(listed, created); diff != "" {
		t.Errorf("streams.Catalog (-) differs from what was created (+):\n%s", diff)
	}
}

func TestStorageBoundsAllStreamsAcrossProcessesAndLaterQueues(t *testing.T) {
	t.Parallel()
	for flag, bytes := range map[string]int64{"128Mi": 128 << 20, "2GiB": 2 << 30} {
		t.Run(flag, func(t *testing.T) {
			t.Parallel()
			nats := testenv.StartNATS(t, func(o *server.Options) { o.JetStreamMaxStore = bytes })
			file := secretFile(t, everyStream)
			for _, roles := range []string{"limiter,audit,usage", "outbound,broadcast,alerts"} {
				serve(t, app.Host{}, "--policy", file, "--nats", nats.URL, "--storage", flag, "--roles", roles)
			}
			awaitReservations(t, nats.URL, everyStream)

			grown := everyStream + "    third: {rate: 1/second}\n    fourth: {rate: 1/second}\n"
			testenv.Must(t, os.WriteFile(file, []byte(grown), 0o600))
			if sizes, total := awaitReservations(t, nats.URL, grown); total > bytes || total < bytes*3/4 {
				t.Errorf("%d bytes are reserved: %v", total, sizes)
			}
		})
	}
}

func TestRedisPrefixKeepsDeploymentsApart(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	file := secretFile(t, "rules: [{name: once, per: [user], limit: 1/day}]")
	check := func(flags ...string) outcome {
		running := serve(t, app.Host{}, append(flags, "--roles=limiter", "--policy", file, "--redis", redis.URL, "--store-timeout=30s")...)
		return weir(t, "check", "api", "--user=ada", "--nats", running.NATS)
	}
	check("--redis-prefix=staging").expect(t, 0)
	for _, key := range redis.Client.Keys(t.Context(), "*").Val() {
		if !strings.HasPrefix(key, "staging:") {
			t.Errorf("%s is outside the prefix", key)
		}
	}
	check().expect(t, 0)
	check("--redis-prefix=staging:").expect(t, exitRefused)
}
