package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/jsonschema-go/jsonschema"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const adminToken = "for-operators"

func serveAdminAPI(t *testing.T, flags ...string) (app.Addresses, *nats.Conn) {
	addresses := serve(t, app.Host{}, append(flags, "--gateway=127.0.0.1:0", "--admin-token", adminToken)...)
	nc, err := nats.Connect(addresses.NATS)
	testenv.Must(t, err)
	t.Cleanup(nc.Close)
	return addresses, nc
}

// requestAPI sends a request to the gateway, and decodes the reply.
func requestAPI[Reply any](t *testing.T, addresses app.Addresses, method, route, token, body string) (status int, reply Reply) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, "http://"+addresses.Gateway[admin.API]+"/v1/"+route, strings.NewReader(body))
	testenv.Must(t, err)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := http.DefaultClient.Do(request)
	testenv.Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	testenv.Must(t, err)
	testenv.Must(t, json.Unmarshal(text, &reply))
	return response.StatusCode, reply
}

func TestTheAdminAPIsCurlCommandsDoWhatItsPageShows(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "curl")
	page, err := os.ReadFile("../../docs/admin-api.md")
	testenv.Must(t, err)
	policy := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(string(page))[1]
	addresses, nc := serveAdminAPI(t, "--policy", policyFile(t, policy+"outbound: {allow_networks: [127.0.0.1]}"))
	var attempts atomic.Int64
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if attempts.Add(1) == 1 {
			w.WriteHeader(http.StatusGone)
		}
	}))
	t.Cleanup(receiver.Close)
	command := func(line string) outcome { return weir(t, append(strings.Fields(line), "--nats", addresses.NATS)...) }
	command("check r --tenant acme --cost 3").expect(t, 0)
	command("webhook send --tenant acme --id invoice-1 --body x "+receiver.URL).expect(t, 0)
	testenv.Eventually(t, "the dead letter and the metered use", func() bool {
		return strings.Contains(command("webhook dead").out, "invoice-1") && strings.Contains(command("usage report --from 2020-01-01 --to 2200-01-01").out, "acme")
	})

	now := time.Now().UTC()
	first := time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, time.UTC)
	localize := strings.NewReplacer("127.0.0.1:8470", addresses.Gateway[admin.API], "2027-01-01", first.Format(time.DateOnly),
		"2027-01-31", first.AddDate(0, 1, -1).Format(time.DateOnly), "2027-02-01", first.AddDate(0, 1, 0).Format(time.DateOnly))
	text := localize.Replace(string(page))
	function := regexp.MustCompile(`(?m)^\$ (admin\(\).*)`).FindStringSubmatch(text)[1]
	steps := regexp.MustCompile(`(?m)^\$ (admin .*)\n(.*)`).FindAllStringSubmatch(text, -1)
	if len(steps) != 5 {
		t.Fatalf("the page has %d commands", len(steps))
	}
	for _, step := range steps {
		shell := exec.Command("sh", "-c", function+"; "+step[1])
		shell.Env = []string{"PATH=" + os.Getenv("PATH"), "WEIR_ADMIN_TOKEN=" + adminToken}
		output, err := shell.Output()
		testenv.Must(t, err)
		var got, want map[string]any
		testenv.Must(t, json.Unmarshal(output, &got))
		testenv.Must(t, json.Unmarshal([]byte(step[2]), &want))
		delete(got, "since")
		delete(want, "since")
		if difference := cmp.Diff(want, got); difference != "" {
			t.Errorf("%s:\n%s", step[1], difference)
		}
	}

	decision, err := rpc.Call[subjects.Decision](t.Context(), nc, subjects.CheckSubject, subjects.Check{Resource: "r", Tenant: "acme"})
	if err != nil || decision.Limit != 15_000 {
		t.Errorf("the tenant's check gets %+v, %v", decision, err)
	}
	command("check r --user mallory").expect(t, exitRefused, "blocked")
	testenv.Eventually(t, "the redelivery", func() bool { return attempts.Load() == 2 })
	want := []string{"block.set by admin-api", "grant by billing", "tier.set by billing", "webhook.redeliver by support"}
	testenv.Eventually(t, fmt.Sprint("the audit records ", want), func() bool {
		found, _ := admin.SearchAudit.All(t.Context(), admin.Over(nc), auditlog.Query{Action: "admin"})
		var acts []string
		for _, record := range found.Records {
			acts = append(acts, record.Resource+" by "+record.By)
		}
		return slices.Equal(slices.Sorted(slices.Values(acts)), want)
	})
}

func TestAWrongTokenABadBodyOrAnAbsentRoleChangesNothing(t *testing.T) {
	t.Parallel()
	addresses, nc := serveAdminAPI(t, "--roles=limiter,gateway", "--gateway-token=for-callers")
	const upgrade = `{"tenant": "acme", "tier": "premium"}`
	for _, c := range []struct {
		method, route, token, body string
		status                     int
		message                    string
	}{
		{"POST", "admin/tier/set", "", upgrade, 401, "--admin-token"},
		{"POST", "admin/tier/set", "for-callers", upgrade, 401, "--admin-token"},
		{"POST", "admin/nothing", "wrong", upgrade, 401, "--admin-token"},
		{"POST", "check", adminToken, `{"resource": "r"}`, 401, "--gateway-token"},
		{"GET", "admin/tier/set", adminToken, upgrade, 405, "POST"},
		{"POST", "admin/nothing", adminToken, upgrade, 404, "no route"},
		{"POST", "admin/tier/set", adminToken, `{"tenant": "acme", "tier": "premium"`, 400, "not valid JSON"},
		{"POST", "admin/tier/set", adminToken, `{"tenant": "acme", "tenant": "other", "tier": "premium"}`, 400, "duplicate"},
		{"POST", "admin/tier/set", adminToken, `{"tenant": "acme", "tier": "premium", "until": 1}`, 400, "until: unknown field"},
		{"POST", "admin/tier/set", adminToken, `{"tenant": "acme", "tier": "gold"}`, 400, "tier:"},
		{"POST", "admin/tier/set", adminToken, `[]`, 400, "JSON object"},
		{"POST", "admin/tier/set", adminToken, `null`, 400, "tenant"},
		{"POST", "admin/tier/set", adminToken, upgrade + strings.Repeat(" ", 40_000), 413, "bytes"},
		{"POST", "admin/tier/unset", adminToken, `{"tenant": "acme"}`, 404, "no such tier"},
		{"POST", "admin/webhook/purge", adminToken, `{"all": true, "dead": true}`, 503, "is the outbound role running?"},
	} {
		status, reply := requestAPI[subjects.ErrorReply](t, addresses, c.method, c.route, c.token, c.body)
		if status != c.status || reply.Error == nil || !strings.Contains(reply.Error.Message, c.message) {
			t.Errorf("%s %.70s: got %d %v, want %d %s", c.route, c.body, status, reply.Error, c.status, c.message)
		}
	}
	if listed, err := admin.ListTiers.All(t.Context(), admin.Over(nc), overrides.ListRequest{}); err != nil || len(listed.Changes) > 0 {
		t.Errorf("the tiers are %v, %v", listed.Changes, err)
	}
	for flags, want := range map[string]string{
		"--admin-token=a": "needs --gateway", "--admin-token=a --gateway-token=a --gateway=127.0.0.1:0": "must differ",
	} {
		weir(t, append([]string{"serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir()}, strings.Fields(flags)...)...).expect(t, exitError, want)
	}
}

const policyWithEveryRequest = `
extends: platform
outbound: {allow_networks: [127.0.0.1], queues: {shut: {rate: 0/hour}}}
rules:
  - {name: calls, match: {resource: r}, per: [tenant], algorithm: fixed_window, limit: 9/month, meter: true}
  - {name: bots, match: {resource: bot}, per: [user], limit: 1/minute, cooldown: {after: 20, for: [5m]}}
`

func TestTheAdminAPIAnswersAsItsOpenAPISays(t *testing.T) {
	t.Parallel()
	addresses, _ := serveAdminAPI(t, "--policy", policyFile(t, policyWithEveryRequest))
	weir(t, "webhook", "send", "http://127.0.0.1:1", "--tenant=t", "--id=w", "--queue=shut", "--body=x", "--nats", addresses.NATS).expect(t, 0)
	_, text := requestAPI[json.RawMessage](t, addresses, "GET", "openapi.json", "", "")
	type described struct {
		Content map[string]struct{ Schema *jsonschema.Schema }
	}
	var document struct {
		Paths map[string]struct {
			Post struct {
				RequestBody described
				Responses   map[string]described
			}
		}
		Components struct{ Schemas map[string]*jsonschema.Schema }
	}
	testenv.Must(t, json.Unmarshal([]byte(strings.ReplaceAll(string(text), "#/components/schemas/", "#/$defs/")), &document))
	validate := func(what string, by described, value any) {
		resolved, err := (&jsonschema.Schema{AllOf: []*jsonschema.Schema{by.Content["application/json"].Schema}, Defs: document.Components.Schemas}).Resolve(nil)
		testenv.Must(t, err)
		if err := resolved.Validate(value); err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
	for _, spec := range admin.Table() {
		if _, listed := document.Paths["/v1/admin/"+strings.ReplaceAll(spec.Name, ".", "/")]; listed == spec.InParts {
			t.Errorf("%s: whether it is described is %v", spec.Name, listed)
		}
	}
	for line := range strings.Lines(`tier/set {"tenant": "t", "tier": "premium", "for": "1h", "cycle_day": 3}
		tier/list {}
		grant {"tenant": "t", "rule": "calls", "amount": 1}
		explain {"check": {"resource": "r", "tenant": "t"}}
		reset {"check": {"tenant": "t"}}
		policy {}
		status {}
		gateway/status {}
		cooldown/list {}
		webhook/queues {}
		webhook/dead {"limit": 1}
		webhook/status {"tenant": "t", "id": "w"}
		webhook/cancel {"tenant": "t", "id": "w"}
		webhook/secret {"tenant": "t"}
		alerts/silence {"alert": "token_hits", "for": "1h"}
		alerts/status {}
		alerts/list {}
		audit/search {"since": "2020-01-01T00:00:00Z"}`) {
		route, body, _ := strings.Cut(strings.TrimSpace(line), " ")
		var request, reply any
		testenv.Must(t, json.Unmarshal([]byte(body), &request))
		testenv.Eventually(t, "an answer to "+route, func() bool { // The alerts leader and the roster start by themselves.
			var status int
			status, reply = requestAPI[any](t, addresses, "POST", "admin/"+route, adminToken, body)
			return status == http.StatusOK
		})
		operation := document.Paths["/v1/admin/"+route].Post
		validate("the request to "+route, operation.RequestBody, request)
		validate("the reply of "+route, operation.Responses["200"], reply)
	}
}

// discover collects so many answers to a request of service discovery.
func discover[Reply any](t *testing.T, nc *nats.Conn, verb micro.Verb, name, id string, count int) []Reply {
	t.Helper()
	subject, err := micro.ControlSubject(verb, name, id)
	testenv.Must(t, err)
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	testenv.Must(t, err)
	testenv.Must(t, nc.PublishRequest(subject, inbox.Subject, nil))
	replies := make([]Reply, count)
	for i := range replies {
		msg, err := inbox.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		testenv.Must(t, json.Unmarshal(msg.Data, &replies[i]))
	}
	return replies
}

func TestDiscoveryListsEveryRoleWithItsLinesOfTheTable(t *testing.T) {
	t.Parallel()
	addresses, nc := serveAdminAPI(t, "--policy", policyFile(t, policyWithEveryRequest))
	roles, ids := []string{"alerts", "audit", "broadcast", "gateway", "limiter", "outbound", "usage"}, map[string]string{}
	for _, ping := range discover[micro.Ping](t, nc, micro.PingVerb, "", "", len(roles)) {
		if ping.Name != "weir" || ping.Type != micro.PingResponseType || !slices.Contains(roles, ping.Metadata["role"]) || ids[ping.Metadata["role"]] != "" {
			t.Errorf("a ping gets %+v", ping)
		}
		ids[ping.Metadata["role"]] = ping.ID
	}
	for _, spec := range admin.Table() {
		for _, name := range spec.Roles {
			testenv.Eventually(t, name+" to list "+spec.Name, func() bool {
				info := discover[micro.Info](t, nc, micro.InfoVerb, "weir", ids[name], 1)[0]
				return slices.ContainsFunc(info.Endpoints, func(e micro.EndpointInfo) bool {
					return e.Subject == spec.Subject && (e.QueueGroup == "") == spec.EveryReplica
				})
			})
		}
	}
	for range 3 {
		weir(t, "check", "r", "--tenant=t", "--nats", addresses.NATS).expect(t, 0)
	}
	requests := map[string]int{}
	for _, stats := range discover[micro.Stats](t, nc, micro.StatsVerb, "weir", "", len(roles)) {
		for _, endpoint := range stats.Endpoints {
			requests[endpoint.Name] += endpoint.NumRequests
		}
	}
	if sends, listed := requests["webhook-send"]; requests["check"] != 3 || !listed || sends != 0 {
		t.Errorf("the totals are %v", requests)
	}
}

func TestAnActWaitsForEveryReplicaThatIsStillConnected(t *testing.T) {
	t.Parallel()
	addresses, nc := serveAdminAPI(t, "--roles=limiter,outbound,gateway")
	peer := role.StartHeart(nc, "limiter", "peer")
	defer peer.Stop()
	testenv.Eventually(t, "the peer in the roster", func() bool {
		roster, _ := admin.ListReplicas.Call(t.Context(), admin.Over(nc), struct{}{})
		return slices.ContainsFunc(roster.Replicas, func(r admin.Replica) bool { return r.Replica == "peer" })
	})
	command := func(line string) outcome { return weir(t, append(strings.Fields(line), "--nats", addresses.NATS)...) }
	command("block user:ada").expect(t, 0) // The peer listens to nothing, like one that was killed.

	var asked atomic.Uint64
	following, err := nc.Subscribe(overrides.ConfirmPrefix+"peer", func(msg *nats.Msg) {
		progress, err := rpc.Decode[overrides.Progress](msg.Data)
		asked.Store(progress.Revision)
		rpc.Reply(msg, struct{}{}, err)
	})
	testenv.Must(t, err)
	_, err = nc.SubscribeSync(rpc.InternalPrefix + "peer.reset.peer")
	testenv.Must(t, err)
	testenv.Must(t, nc.Flush())
	command("block user:bob").expect(t, 0)
	blocked := asked.Load()
	command("block remove user:bob").expect(t, 0)
	if blocked == 0 || asked.Load() <= blocked {
		t.Errorf("the peer was asked for the revisions %d and %d", blocked, asked.Load())
	}
	command("reset --user ada").expect(t, exitError, "has not confirmed")

	testenv.Must(t, following.Unsubscribe())
	_, err = nc.SubscribeSync(overrides.ConfirmPrefix + "peer") // Now it is frozen.
	testenv.Must(t, err)
	testenv.Must(t, nc.Flush())
	command("tier set acme premium").expect(t, exitError, "this was done", "has not confirmed")
}
