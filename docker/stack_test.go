package docker_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// stack runs the NATS, Redis and Weir services of compose.yaml without containers. Only their addresses
// and folders are changed.
type stack struct {
	t        *testing.T
	services map[string]container
	program  string
	nats     *testenv.NATS
	localize *strings.Replacer
	weirs    map[string]*testenv.Process
	http     map[string]string
}

func startStack(t *testing.T) *stack {
	s := &stack{t: t, services: compose(t), program: testenv.BuildWeir(t), weirs: map[string]*testenv.Process{}, http: map[string]string{}}
	for name, value := range s.services["nats"].Environment {
		t.Setenv(name, *value)
	}
	s.nats = testenv.StartNATS(t, func(o *server.Options) {
		o.StoreDir = ""
		testenv.Must(t, o.ProcessConfigFile("nats.conf"))
		o.Port, o.StoreDir = server.RANDOM_PORT, t.TempDir()
		o.FeatureFlags = map[string]bool{server.FeatureFlagJsAckFormatV2: true} // This is to become the default.
	})
	redis := testenv.StartRedis(t, s.services["redis"].Command...)
	policy := filepath.Join(t.TempDir(), "policy.yaml")
	const more = "outbound: {allow_networks: [127.0.0.1/32]}\nalerts: {subnet_surge: {above: 1, addresses: 1, block: 1h}}\n" +
		`rules:
  - {name: metered, match: {resource: metered}, per: [tenant], algorithm: fixed_window, limit: 1000/month, meter: true}
  - {name: sold, match: {resource: sold}, per: [tenant, principal], algorithm: fixed_window, limit: 1000/month, meter: true}
  - {name: turns, match: {resource: turns}, per: [], limit: 1/minute, wait: 90s}
`
	testenv.Must(t, os.WriteFile(policy, append(read(t, "policy/policy.yaml"), more...), 0o600))
	s.localize = strings.NewReplacer("nats:4222", s.nats.Address, "redis:6379", redis.Address, "/policy/policy.yaml", policy,
		"0.0.0.0:8470", testenv.FreeAddress(t), "0.0.0.0:8471", testenv.FreeAddress(t), "0.0.0.0:8473", testenv.FreeAddress(t))

	// With an on-call target, the alerts role also delivers and acknowledges pages.
	onCall := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(onCall.Close)
	s.services["alerts"].Environment["WEIR_ALERT_WEBHOOK"] = &onCall.URL

	for name, service := range s.services {
		if service.Environment["WEIR_ROLES"] != nil {
			s.http[name] = testenv.FreeAddress(t)
			s.weirs[name] = testenv.Start(t, "env", s.command(name, "serve", "--http", s.http[name])...)
		}
	}
	for name, weir := range s.weirs {
		testenv.Eventually(t, name, func() bool { return strings.Contains(weir.Output(), "Weir is running") })
	}
	return s
}

// command returns the arguments with which the program env runs Weir in the environment of a service.
func (s *stack) command(service string, args ...string) []string {
	var settings []string
	for name, value := range s.services[service].Environment {
		if value != nil {
			settings = append(settings, name+"="+s.localize.Replace(*value))
		}
	}
	return slices.Concat([]string{"-i"}, settings, []string{s.program}, args)
}

// operate runs an operator's command until it succeeds and prints what is wanted.
func (s *stack) operate(want, command string) {
	s.t.Helper()
	var output []byte
	defer func() {
		if s.t.Failed() {
			s.t.Logf("weir %s printed:\n%s", command, output)
		}
	}()
	testenv.Eventually(s.t, "weir "+command, func() bool {
		var err error
		output, err = exec.Command("env", s.command("weir", strings.Fields(command)...)...).CombinedOutput()
		return err == nil && strings.Contains(string(output), want)
	})
}

func (s *stack) connect(user string, options ...nats.Option) *nats.Conn {
	password := *s.services["nats"].Environment["NATS_"+strings.ToUpper(user)+"_PASSWORD"]
	options = append(options, nats.UserInfo(user, password), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}))
	nc, err := nats.Connect(s.nats.URL, options...)
	testenv.Must(s.t, err)
	s.t.Cleanup(nc.Close)
	return nc
}

func (s *stack) get(service, path string) string {
	request, err := http.NewRequest(http.MethodGet, "http://"+s.http[service]+path, nil)
	testenv.Must(s.t, err)
	if token := s.services[service].Environment["WEIR_DASHBOARD_TOKEN"]; token != nil {
		request.Header.Set("Authorization", "Bearer "+*token)
	}
	response, err := http.DefaultClient.Do(request)
	testenv.Must(s.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	testenv.Must(s.t, err)
	return string(body)
}

func TestTheStackWorksWithinItsPermissions(t *testing.T) {
	s := startStack(t)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	s.expectEverySettingPassed()
	s.actAsCaller(ctx)
	s.actAsDispatcher(ctx)
	s.actAsHTTPCaller(ctx)
	s.actAsOperator()
	s.sellAKey(ctx)
	s.takeTurns(ctx)
	s.askEveryAdminRoute(ctx)
	s.discoverEveryProcess(ctx)
	s.followAuditLog()
	s.expectMetrics()
	testenv.Eventually(t, "the alert on the dashboard", func() bool { return strings.Contains(s.get("limiter-1", "/api/state"), "subnet_surge") })
	s.expectRefusals()
	for name, weir := range s.weirs {
		weir.Signal(syscall.SIGTERM)
		if code := weir.Wait(); code != 0 {
			t.Errorf("%s ended with %d", name, code)
		}
		// In the image, a dashboard with no token is off. Here it is on loopback and so it runs, and its
		// requests are denied under the role's NATS user.
		off := s.services[name].Environment["WEIR_DASHBOARD_TOKEN"] == nil
		for line := range strings.Lines(weir.Output()) {
			denied := strings.Contains(line, "permissions violation") && (!off || !strings.Contains(line, `"logger":"dashboard"`))
			if denied || strings.Contains(line, "this user may not") { // The second is the doctor's word.
				t.Errorf("%s: %s", name, line)
			}
		}
	}
}

// fixedByTheStack matches the settings that .env cannot change, because they would need other
// containers, volumes or ports.
var fixedByTheStack = regexp.MustCompile(`^WEIR_(PRESET|HTTP|DATA|LISTEN|SYNC_ALWAYS|REPLICAS|TLS_\w+|NATS_\w+|REDIS_\w+)$`)

// expectEverySettingPassed checks that every other setting of weir serve reaches some container.
func (s *stack) expectEverySettingPassed() {
	passed := map[string]bool{}
	for _, service := range s.services {
		for name := range service.Environment {
			passed[name] = true
		}
	}
	settings := regexp.MustCompile(`\$(WEIR_\w+)`).FindAllStringSubmatch(string(run(s.t, s.program, "serve", "--help")), -1)
	if len(settings) == 0 {
		s.t.Error("weir serve --help names no setting")
	}
	for _, found := range settings {
		if name := found[1]; !passed[name] && !fixedByTheStack.MatchString(name) {
			s.t.Errorf("compose.yaml does not pass %s", name)
		}
	}
}

func (s *stack) actAsCaller(ctx context.Context) {
	t, nc := s.t, s.connect("caller")
	weir, err := client.New(nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	for _, check := range []subjects.Check{{Resource: "data-export", User: "ada", Tenant: "slovan"}, {Resource: "auth.register", IP: "192.0.2.7"}} {
		for i := range 6 {
			decision, err := weir.Check(ctx, check)
			if err != nil || decision.Degraded || (i == 0 && !decision.Allowed) || (i == 5 && decision.Allowed) {
				t.Fatalf("check %d of %s: %+v, %v", i, check.Resource, decision, err)
			}
		}
	}
	lease, err := weir.Acquire(ctx, subjects.Check{Resource: "sse", User: "ada"})
	testenv.Must(t, err)
	lease.Release()
	decision, err := rpc.Call[subjects.Decision](ctx, nc, subjects.BroadcastSubject, json.RawMessage(
		`{"check": {"resource": "broadcast.send", "user": "ada", "tenant": "slovan", "id": "b1"}, "recipients": ["bob"], "payload": 1}`))
	if err != nil || decision.Recipients != 1 || nc.LastError() != nil {
		t.Fatalf("broadcast: %+v, %v, %v", decision, err, nc.LastError())
	}
}

// actAsDispatcher turns the broadcast's notification into a webhook that ends as a dead letter.
func (s *stack) actAsDispatcher(ctx context.Context) {
	t, nc := s.t, s.connect("dispatcher")
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGone) }))
	t.Cleanup(receiver.Close)
	outcomes, err := nc.SubscribeSync(subjects.EventPrefix + "webhook")
	testenv.Must(t, err)
	js, err := jetstream.New(nc)
	testenv.Must(t, err)
	consumer, err := js.CreateOrUpdateConsumer(ctx, "WEIR_NOTIFICATIONS", jetstream.ConsumerConfig{Durable: "dispatcher"})
	testenv.Must(t, err)
	notification, err := consumer.Next(jetstream.FetchContext(ctx))
	testenv.Must(t, err)
	_, err = webhook.Publisher{NATS: nc}.Send(ctx, subjects.Webhook{Tenant: "slovan", URL: receiver.URL, Payload: notification.Data()})
	testenv.Must(t, errors.Join(err, notification.DoubleAck(ctx)))
	_, err = outcomes.NextMsgWithContext(ctx)
	testenv.Must(t, err)
}

// actAsHTTPCaller uses the gateway's API, and then asks for its status as the operator and the dashboard do.
func (s *stack) actAsHTTPCaller(ctx context.Context) {
	t, settings := s.t, s.services["gateway"].Environment
	for _, route := range []string{
		"check", "peek", "batch", "settle", "lease/acquire", "lease/renew", "lease/release", "broadcast", "webhook/send", "webhook/status", "webhook/cancel",
	} {
		url := "http://" + s.localize.Replace(*settings["WEIR_GATEWAY"]) + "/v1/" + route
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("{}"))
		testenv.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+*settings["WEIR_GATEWAY_TOKEN"])
		response, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		response.Body.Close()
		if response.StatusCode != http.StatusBadRequest { // A subject that the gateway may not use gives a 503.
			t.Errorf("%s: %s", route, response.Status)
		}
	}
	for _, user := range []string{"operator", "limiter"} {
		nc := s.connect(user, nats.CustomInboxPrefix("_WEIR."+user))
		if _, err := rpc.Call[admin.GatewayStatus](ctx, nc, admin.ShowGateways.Subject, nil); err != nil {
			t.Errorf("%s: %v", user, err)
		}
	}
}

func (s *stack) actAsOperator() {
	for _, step := range [][2]string{
		{"redis", "status"},
		{"outbound", "replicas"},
		{"premium", "tier set slovan premium"},
		{"premium", "tier unset slovan"},
		{"192.0.2.0/24", "block list"}, // The alerts role has blocked the subnet.
		{"export-user", "reset --user ada"},
		{"allowed", "check metered --tenant slovan --user ada"},
		{"metered", "usage --tenant slovan"},
		{"Granted", "grant slovan metered 5"},
		{"slovan", "usage report --from 2020-01-01 --to 2200-01-01"},
		{"slovan", "webhook dead"},
		{"", "webhook replay --tenant slovan"},
		{"whsec_", "webhook secret slovan --rotate"},
		{"", "webhook purge --tenant slovan --backlog --dead"},
		{"rate_limited", "audit --tenant slovan"},
		{"subnet_surge", "alerts"},
		{"subnet_surge", "alerts silence subnet_surge --for 1h"},
		{"", "alerts test"},
	} {
		s.operate(step[0], step[1])
	}
}

// sellAKey follows a key from its creation to its revocation.
func (s *stack) sellAKey(ctx context.Context) {
	t := s.t
	created, err := admin.CreateKey.Call(ctx, admin.Over(s.connect("operator", nats.CustomInboxPrefix("_WEIR.operator"))),
		admin.CreateKeyRequest{Tenant: "acme", Name: "production"})
	testenv.Must(t, err)
	nc := s.connect("caller")
	weir, err := client.New(nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	const enoughForBothLimiters = 20
	expect := func(reason subjects.Reason) {
		for range enoughForBothLimiters {
			decision, err := weir.Check(ctx, subjects.Check{Resource: "sold", APIKey: created.Key, Detail: true})
			if err != nil || decision.Degraded || decision.Reason != reason || (decision.Allowed && (decision.Key == nil || decision.Key.Tenant != "acme")) {
				t.Fatalf("want the reason %q, got %+v, %v", reason, decision, err)
			}
		}
	}
	expect("")
	// Without a tenant, the broadcast role has to ask a limiter whose key it is.
	sent, err := rpc.Call[subjects.Decision](ctx, nc, subjects.BroadcastSubject, subjects.Broadcast{
		Check: subjects.Check{Resource: "broadcast.send", APIKey: created.Key, ID: "b2"}, Recipients: []string{"bob"}, Payload: []byte("1"),
	})
	if err != nil || sent.Recipients != 1 {
		t.Errorf("a broadcast by key: %+v, %v", sent, err)
	}
	// The dashboard asks under the limiter's user.
	dashboard := admin.Over(s.connect("limiter", nats.CustomInboxPrefix("_WEIR.limiter")))
	testenv.Eventually(t, "the key's calls", func() bool {
		calls, err := admin.ListCalls.Call(ctx, dashboard, admin.CallsRequest{Tenant: "acme"})
		testenv.Must(t, err)
		return slices.ContainsFunc(calls.Calls, func(call admin.JudgedCall) bool { return call.Check.Resource == "sold" })
	})
	s.operate("production", "key list --tenant acme")
	s.operate("production", "usage report --tenant acme --from 2020-01-01 --to 2200-01-01")
	s.operate("Revoked", "key revoke "+created.ID)
	expect(subjects.InvalidKey)
	s.operate("key.revoke", "audit --tenant acme")
}

// takeTurns waits behind a first call. The rule has room for one to wait, so the second turn must have been given back.
func (s *stack) takeTurns(ctx context.Context) {
	weir, err := client.New(s.connect("caller"), client.Config{Timeout: testenv.Patience})
	testenv.Must(s.t, err)
	check := subjects.Check{Resource: "turns", Tenant: "slovan"}
	for i := range 3 {
		decision, err := weir.Check(ctx, check)
		if err != nil || !decision.Allowed || decision.Degraded || (decision.DelayMS > 0) != (i > 0) {
			s.t.Fatalf("call %d: %+v, %v", i, decision, err)
		}
		if i == 1 {
			turn := check
			turn.ID = decision.Turn
			_, err := rpc.Call[json.RawMessage](ctx, s.connect("caller"), subjects.SettleSubject, map[string]any{"check": turn, "cost": 0})
			testenv.Must(s.t, err)
		}
	}
}

// askEveryAdminRoute sends a body that every handler refuses, so only a missing permission or handler gives a 503.
func (s *stack) askEveryAdminRoute(ctx context.Context) {
	t, settings := s.t, s.services["admin"].Environment
	for _, spec := range admin.Table() {
		if spec.InParts {
			continue
		}
		url := "http://" + s.localize.Replace(*settings["WEIR_GATEWAY"]) + "/v1/admin/" + strings.ReplaceAll(spec.Name, ".", "/")
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader(`{"usr": 1}`))
		testenv.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+*settings["WEIR_ADMIN_TOKEN"])
		response, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		response.Body.Close()
		if response.StatusCode != http.StatusBadRequest {
			t.Errorf("%s: %s", spec.Name, response.Status)
		}
	}
}

func (s *stack) discoverEveryProcess(ctx context.Context) {
	nc := s.connect("operator", nats.CustomInboxPrefix("_WEIR.operator"))
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	testenv.Must(s.t, errors.Join(err, nc.PublishRequest("$SRV.PING.weir", inbox.Subject, nil)))
	for range s.weirs {
		_, err := inbox.NextMsgWithContext(ctx)
		testenv.Must(s.t, err)
	}
}

func (s *stack) followAuditLog() {
	following := testenv.Start(s.t, "env", s.command("weir", "audit", "--follow")...)
	testenv.Eventually(s.t, "a followed record", func() bool { return strings.Contains(following.Output(), "alerts.test") })
}

// expectMetrics checks that the processes export every metric that Grafana's queries and Prometheus's rules name.
func (s *stack) expectMetrics() {
	queries := strings.Join(grafanaQueries(s.t), "\n") + string(read(s.t, "prometheus/rules.yml"))
	missing := regexp.MustCompile(`weir_\w+`).FindAllString(queries, -1)
	// The stack serves no TLS, so it has no certificate to report on.
	missing = slices.DeleteFunc(missing, func(metric string) bool { return metric == "weir_tls_certificate_expiry_timestamp_seconds" })
	defer func() {
		if len(missing) > 0 {
			s.t.Log("missing:", missing)
		}
	}()
	testenv.Eventually(s.t, "every metric", func() bool {
		time.Sleep(100 * time.Millisecond)
		for name := range s.weirs {
			page := s.get(name, "/metrics")
			missing = slices.DeleteFunc(missing, func(metric string) bool {
				return strings.Contains(page, "\n"+metric+" ") || strings.Contains(page, "\n"+metric+"{")
			})
		}
		return len(missing) == 0
	})
}

func (s *stack) expectRefusals() {
	refused := func(user, what string, try func(*nats.Conn) error) {
		nc := s.connect(user)
		testenv.Must(s.t, errors.Join(try(nc), nc.Flush()))
		if !errors.Is(nc.LastError(), nats.ErrPermissionViolation) {
			s.t.Errorf("%s may %s", user, what)
		}
	}
	for _, user := range []string{"caller", "dispatcher", "gateway"} {
		for _, subject := range []string{
			admin.SetTier.Subject, admin.ShowSecret.Subject, rpc.VoidSubject, subjects.EventPrefix + "hit",
			"$KV." + overrides.BucketName + ".key", "$JS.API.STREAM.INFO.WEIR_WEBHOOK_SECRETS",
		} {
			refused(user, "publish on "+subject, func(nc *nats.Conn) error { return nc.Publish(subject, nil) })
		}
		for _, subject := range []string{subjects.CheckSubject, "_WEIR.operator.>", "_WEIR.outbound.>"} {
			refused(user, fmt.Sprint("listen to ", subject), func(nc *nats.Conn) error {
				_, err := nc.SubscribeSync(subject)
				return err
			})
		}
	}
}
