package doctor

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// startNATS starts a server from the text of a configuration file. It pings often, so that checks end soon.
func startNATS(t *testing.T, configuration string) *testenv.NATS {
	file := filepath.Join(t.TempDir(), "nats.conf")
	testenv.Must(t, os.WriteFile(file, []byte(configuration), 0o600))
	return testenv.StartNATS(t, func(o *server.Options) {
		o.StoreDir = ""
		testenv.Must(t, o.ProcessConfigFile(file))
		o.Port, o.StoreDir, o.PingInterval, o.MaxPingsOut = server.RANDOM_PORT, t.TempDir(), 100*time.Millisecond, 1000
	})
}

func process(t *testing.T, url string, access broker.Access, roles ...string) NATS {
	parsed, err := policy.Parse([]byte(`{extends: platform, rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 9/month, meter: true}]}`))
	testenv.Must(t, err)
	return NATS{URL: url, Access: access, Roles: roles, Replicas: 1, Budget: streams.Budget{Policy: func() *policy.Policy { return parsed }}}
}

func TestEachUserOfTheStackMayDoItsOwnRoleOnly(t *testing.T) {
	t.Parallel()
	stack, err := os.ReadFile("../../../docker/nats.conf")
	testenv.Must(t, err)
	url := startNATS(t, regexp.MustCompile(`\$NATS_\w+`).ReplaceAllString(string(stack), "password")).URL
	roles := []string{"limiter", "broadcast", "outbound", "gateway", "audit", "usage", "alerts"}
	for i, role := range roles {
		access := broker.Access{User: role, Password: "password", Inbox: "_WEIR." + role}
		findings := process(t, url, access, role).Check(t.Context())
		expect(t, findings, OK, "NATS permissions")
		expectNone(t, findings, Warning, Failure)
		expect(t, process(t, url, access, roles[(i+1)%len(roles)]).Check(t.Context()), Failure, "may not")
	}
	expect(t, process(t, url, broker.Access{User: "limiter", Password: "password"}, "limiter").Check(t.Context()), Failure, "--nats-inbox")
	expect(t, process(t, url, broker.Access{User: "limiter", Password: "wrong"}, "limiter").Check(t.Context()), Failure, "Authorization")
}

func TestPermissionsThatCannotBeReadAreTriedWhereThatIsHarmless(t *testing.T) {
	t.Parallel()
	url := startNATS(t, `authorization { users: [
		{user: whole, password: p, permissions: {publish: ["ratelimit.>", "$JS.>", "$KV.>"]}}
		{user: deaf, password: p, permissions: {publish: ["ratelimit.>"], subscribe: {deny: ["ratelimit.v1.peek", "ratelimit.v1.admin.grant", "$SRV.PING"]}}}
		{user: grouped, password: p, permissions: {subscribe: ["_INBOX.>", "ratelimit.> weir", "$SRV.>"]}}
	]}`).URL
	check := func(user string) []Finding {
		return process(t, url, broker.Access{User: user, Password: "p"}, "limiter").Check(t.Context())
	}
	findings := check("whole")
	expect(t, findings, NotChecked, userInfoSubject)
	expectNone(t, findings, Warning, Failure)
	findings = check("deaf")
	expect(t, findings, Failure, "subscribe to ratelimit.v1.admin.grant, ratelimit.v1.peek, nor publish on $JS.API.STREAM.INFO.")
	expect(t, findings, Warning, "$SRV.PING")
	expectNone(t, check("grouped"), Warning, Failure)
}

func TestAGatewayMustPeekAndAProxyShouldReachItsReplicas(t *testing.T) {
	t.Parallel()
	url := startNATS(t, `authorization { users: [{user: gateway, password: p, permissions: {
		publish: {deny: ["ratelimit.v1.peek", "ratelimit.v1.internal.round.*"]}, subscribe: {deny: ["ratelimit.v1.internal.round.*"]}
	}}]}`).URL
	gateway := process(t, url, broker.Access{User: "gateway", Password: "p"}, "gateway")
	expectNone(t, gateway.Check(t.Context()), Warning)
	gateway.Proxy = true
	findings := gateway.Check(t.Context())
	expect(t, findings, Failure, "publish on ratelimit.v1.peek")
	expect(t, findings, Warning, "subscribe to ratelimit.v1.internal.round.call, nor publish on ratelimit.v1.internal.round.call")
}

func TestStorageIsComparedWithTheAccountsLimit(t *testing.T) {
	t.Parallel()
	nats := startNATS(t, `max_payload: 512KB, no_auth_user: weir, accounts {
		SMALL: {users: [{user: weir, password: p}], jetstream: {max_file: 1GB}}
		NONE: {users: [{user: none, password: p}]}
	}`)
	weir := process(t, nats.URL, broker.Access{}, "limiter", "outbound")
	findings := weir.Check(t.Context())
	expect(t, findings, Failure, "--storage")
	expect(t, findings, Warning, "max_payload")
	weir.Budget.Bytes = 1 << 30
	expect(t, weir.Check(t.Context()), OK, "the account has 1.0 GiB free")

	js, err := jetstream.New(nats.Connect())
	testenv.Must(t, err)
	if account, err := js.AccountInfo(t.Context()); err != nil || account.Streams != 0 {
		t.Fatalf("after the doctor: %+v, %v", account, err)
	}
	_, err = js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "WEIR_EVENTS", MaxBytes: 300 << 20})
	testenv.Must(t, err)
	weir.Budget.Bytes, weir.Replicas = 128<<20, 3
	findings = weir.Check(t.Context())
	expect(t, findings, Failure, "--replicas 1")
	expect(t, findings, OK, "NATS clock")
	weir.Replicas = 1
	expect(t, weir.Check(t.Context()), Warning, "more than --storage")
	expect(t, process(t, nats.URL, broker.Access{User: "none", Password: "p"}, "limiter").Check(t.Context()), Failure, "JetStream is off")
}

func TestEachLimitOfAnAccountIsComparedWithWhatTheRolesNeed(t *testing.T) {
	t.Parallel()
	url := startNATS(t, `accounts {
		STREAMS: {users: [{user: streams, password: p}], jetstream: {max_streams: 10}}
		SIZES: {users: [{user: sizes, password: p}], jetstream: {disk_max_stream_bytes: 512MB}}
		CONSUMERS: {users: [{user: consumers, password: p}], jetstream: {max_consumers: 2}}
		CONNECTIONS: {users: [{user: connections, password: p}], jetstream: enabled, limits: {max_connections: 4}}
		ENOUGH: {users: [{user: enough, password: p}], jetstream: {max_streams: 30, max_consumers: 3}, limits: {max_connections: 7}}
	}`).URL
	check := func(user string) []Finding {
		weir := process(t, url, broker.Access{User: user, Password: "p"}, "limiter", "broadcast", "outbound", "audit", "usage", "alerts")
		weir.Connections = 7
		return weir.Check(t.Context())
	}
	expect(t, check("streams"), Failure, "max_streams is 10")
	expect(t, check("sizes"), Failure, "at most 512 MiB, and WEIR_EVENTS needs 1.0 GiB")
	expect(t, check("consumers"), Failure, "max_consumers is 2, and the roles need 3")
	expect(t, check("connections"), Failure, "room for 4 more, and this process needs 7")
	expectNone(t, check("enough"), Warning, Failure)
}

func TestALeafNodeIsCheckedThroughItsHubsDomain(t *testing.T) {
	t.Parallel()
	leaf, hub := testenv.StartLeafNode(t, "hub")
	storage := func(url, domain string) []Finding {
		weir := process(t, url, broker.Access{Domain: domain}, "limiter")
		probe, err := newProbe(url, weir.Access)
		testenv.Must(t, err)
		defer probe.nc.Close()
		return weir.checkJetStream(t.Context(), probe, []streams.Known{streams.Events})
	}
	expect(t, storage(leaf.URL, ""), Failure, "--nats-domain")
	expect(t, storage(leaf.URL, "hbu"), Failure, `the domain "hbu"`)
	expectNone(t, storage(leaf.URL, "hub"), Warning, Failure)
	expectNone(t, storage(hub.URL, "hub"), Warning, Failure)
}

func TestPingsAreTimed(t *testing.T) {
	t.Parallel()
	advised := testenv.StartNATS(t, func(o *server.Options) { o.PingInterval = broker.PingInterval })
	patient, stop := context.WithTimeout(t.Context(), testenv.Patience)
	defer stop()
	expect(t, []Finding{checkPings(patient, advised.URL, broker.Access{})}, OK, "pings")

	slow := testenv.StartNATS(t, func(o *server.Options) { o.PingInterval = server.DEFAULT_PING_INTERVAL })
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second) // This is past the first ping, which always comes early.
	defer cancel()
	expect(t, []Finding{checkPings(ctx, slow.URL, broker.Access{})}, Warning, `ping_interval: "3s"`)
}
