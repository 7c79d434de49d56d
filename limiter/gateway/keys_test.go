package gateway_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/golang-jwt/jwt/v5"
	"github.com/nats-io/nats.go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const soldPolicy = `
extends: simple
rules:
  - {name: gateway.unverified, match: {attrs.credential: [api_key, none]}, per: [ip], limit: 2/minute}
  - {name: plan, per: [tenant], algorithm: fixed_window, limit: 5/hour}
  - {name: exports, match: {resource: export}, per: [tenant], algorithm: fixed_window, limit: 1/hour}
gateway:
  routes:
    - {path: /usage, usage: true}
    - {path: /export/, resource: export}
    - {path: /other/, resource: other}
    - {path: /named, fields: {tenant: header.X-Tenant, user: header.X-User}}
    - {path: /mcp, mcp: true}
`

// issue returns a new key's id, and the header that has the key.
func issue(t *testing.T, nc *nats.Conn, request admin.CreateKeyRequest) (id, header string) {
	created, err := admin.CreateKey.Call(t.Context(), admin.Over(nc), request)
	testenv.Must(t, err)
	return created.ID, "X-API-Key: " + created.Key
}

func revoke(t *testing.T, nc *nats.Conn, id string) {
	_, err := admin.RevokeKey.Call(t.Context(), admin.Over(nc), admin.RevokeKeyRequest{ID: id})
	testenv.Must(t, err)
}

// echoOwner is an app that says what it was told of a key, under any spelling.
func echoOwner(w http.ResponseWriter, r *http.Request) {
	var told []string
	for name, values := range r.Header {
		if meant := strings.ToLower(strings.ReplaceAll(name, "_", "-")); slices.Contains([]string{"weir-key", "weir-tenant", "weir-user"}, meant) {
			told = append(told, meant+"="+strings.Join(values, ","))
		}
	}
	slices.Sort(told)
	fmt.Fprint(w, "told", told)
}

func (a answer) used() map[string]int64 {
	a.t.Helper()
	var reply subjects.UsageReply
	testenv.Must(a.t, json.Unmarshal([]byte(a.expect(200, "Cache-Control: no-store").body), &reply))
	used := map[string]int64{}
	for _, rule := range reply.Usage {
		used[rule.Rule] = rule.Used
	}
	return used
}

func TestTheAppIsToldWhoseAKeyIsAndNeverByTheClient(t *testing.T) {
	t.Parallel()
	d := deploy(t, soldPolicy, echoOwner)
	id, acme := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "acme"})
	forged := []string{"Weir-Tenant: globex", "Weir_User: root", "weir-key: 1"}
	get(t, d.proxy, forged...).expect(200, "told[]")
	get(t, d.proxy, append(forged, "X-API-Key: made up")...).expect(200, "told[]")
	get(t, d.proxy, "X-API-Key: another").expect(429)

	// The guard on unverified callers is spent, and does not count these.
	told := "told[weir-key=" + id + " weir-tenant=acme]"
	get(t, d.proxy, append(forged, acme, "Connection: Weir-Tenant")...).expect(200, told)
	get(t, d.proxy+"/health", acme).expect(200, told)
	const ping, call = `{"jsonrpc":"2.0","id":1,"method":"ping"}`, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"x"}}`
	send(t, "POST", d.proxy+"/mcp", ping, acme).expect(200, told)

	revoke(t, d.nc, id)
	served := d.served.Load()
	for _, path := range []string{"/", "/health", "/named", "/usage"} {
		get(t, d.proxy+path, acme).expect(401, "Www-Authenticate: ")
	}
	send(t, "POST", d.proxy+"/mcp", ping, acme).expect(401)
	send(t, "POST", d.proxy+"/mcp", call, acme).expect(401)
	if d.served.Load() != served {
		t.Error("a request with a revoked key reached the app")
	}
}

func TestNeitherFieldsNorASpellingOfThePathEscapeAKeysTenant(t *testing.T) {
	t.Parallel()
	d := deploy(t, soldPolicy, echoOwner)
	_, acme := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "acme"})
	_, globex := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "globex"})
	get(t, d.proxy+"/named", acme, "X-Tenant: globex", "X-User: ada").expect(200, "weir-tenant=acme]")
	get(t, d.proxy+"/named", acme, "X-User: ada").expect(200, "weir-tenant=acme]")
	get(t, d.proxy+"/named", acme).expect(400)
	get(t, d.proxy+"/export/", acme).expect(200)
	get(t, d.proxy+"/export/../other/", acme).expect(429)
	get(t, d.proxy+"/other/../export/", acme).expect(429)
	if used := get(t, d.proxy+"/usage", globex).used(); used["plan"] != 0 {
		t.Errorf("the other tenant has used %v", used)
	}
}

func TestACallerReadsItsOwnUsageForFreeEvenWhenItsQuotaIsSpent(t *testing.T) {
	t.Parallel()
	d := deploy(t, soldPolicy, nil)
	_, acme := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "acme"})
	for range 5 {
		get(t, d.proxy+"/usage", acme).expect(200)
		get(t, d.proxy, acme).expect(200)
	}
	get(t, d.proxy, acme).expect(429)
	if got, want := get(t, d.proxy+"/usage", acme).used(), map[string]int64{"per-minute": 5, "plan": 5, "exports": 0}; !reflect.DeepEqual(got, want) {
		t.Errorf("the key has used %v", got)
	}
	if got := get(t, d.proxy+"/usage", bearer(t, jwt.MapClaims{"sub": "ada"})).used(); !reflect.DeepEqual(got, map[string]int64{"per-minute": 0}) {
		t.Errorf("the user has used %v", got)
	}
	get(t, d.proxy+"/usage").expect(401)
	get(t, d.proxy+"/usage", "X-API-Key: made up").expect(401)
	send(t, "POST", d.proxy+"/usage", "", acme).expect(405)
	d.stopLimiter()
	get(t, d.proxy+"/usage", acme).expect(503)
	if served := d.served.Load(); served != 5 {
		t.Errorf("the app served %d requests", served)
	}
}

func TestUnknownKeysAreRejectedAndPassNoDoorWithoutALimiter(t *testing.T) {
	t.Parallel()
	d := deploy(t, soldPolicy+"  unknown_keys: reject", nil)
	_, acme := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "acme"})
	described := []string{"X-Forwarded-Method: GET", "X-Forwarded-Uri: /"}
	atEveryDoor := func(header string, status int, reason subjects.Reason) {
		t.Helper()
		get(t, d.proxy, header).expect(status)
		get(t, d.api+"/v1/auth", append(described, header)...).expect(status)
		key := strings.TrimPrefix(header, "X-API-Key: ")
		var decision subjects.Decision
		reply := send(t, "POST", d.api+"/v1/check", fmt.Sprintf(`{"resource":"r","api_key":%q}`, key))
		if err := json.Unmarshal([]byte(reply.body), &decision); err != nil || decision.Reason != reason {
			t.Errorf("the API says %s", reply)
		}
		if passed := d.envoyPasses(key); passed != (reason == "") {
			t.Errorf("Envoy's request passed: %v, where the reason is %q", passed, reason)
		}
	}
	atEveryDoor(acme, 200, "")
	atEveryDoor("X-API-Key: made-up", 401, subjects.InvalidKey)
	d.stopLimiter()
	atEveryDoor("X-API-Key: made-up", 503, subjects.StoreUnavailable)
	send(t, "POST", d.proxy+"/mcp", `{"jsonrpc":"2.0","id":1,"method":"ping"}`, acme).expect(503)
	get(t, d.proxy).expect(200)
}

func TestAVerifiedTokenCarriesNoKeyPastItsJudgement(t *testing.T) {
	t.Parallel()
	d := deploy(t, soldPolicy+"  unknown_keys: reject", echoOwner)
	ada := bearer(t, jwt.MapClaims{"sub": "ada"})
	id, acme := issue(t, d.nc, admin.CreateKeyRequest{Tenant: "acme"})
	get(t, d.proxy+"/export/", ada, acme).expect(200, "told[weir-key="+id+" weir-tenant=acme]")
	get(t, d.proxy+"/export/", ada, acme).expect(429)
	get(t, d.proxy+"/named", ada, acme, "X-Tenant: globex").expect(200)
	if used := get(t, d.proxy+"/usage", acme).used(); used["plan"] != 2 {
		t.Errorf("the key's tenant has used %v", used)
	}
	revoke(t, d.nc, id)
	for _, key := range []string{acme, "X-API-Key: made-up"} {
		get(t, d.proxy, ada, key).expect(401)
		get(t, d.proxy+"/health", ada, key).expect(401)
		get(t, d.api+"/v1/auth", "X-Forwarded-Method: GET", "X-Forwarded-Uri: /", ada, key).expect(401)
	}
	d.stopLimiter()
	get(t, d.proxy, ada, acme).expect(503)
	get(t, d.proxy, ada).expect(200)
}

func TestAMadeUpKeyGivesATokensHolderNoNewCount(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: one, per: [principal], limit: 1/hour}]", nil)
	ada := bearer(t, jwt.MapClaims{"sub": "ada"})
	get(t, d.proxy, ada, "X-API-Key: one").expect(200)
	get(t, d.proxy, ada, "X-API-Key: another").expect(429)
}

func TestATokenInTheHeaderOfKeysIsNoUnknownKey(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {api_key_header: Authorization, unknown_keys: reject}", nil)
	ada := bearer(t, jwt.MapClaims{"sub": "ada"})
	get(t, d.proxy, ada).expect(200)
	get(t, d.proxy, "Cookie: __session="+strings.TrimPrefix(ada, "Authorization: Bearer "), "Authorization: Bearer made-up").expect(401)
}

func (d *deployment) envoyPasses(key string) bool {
	conn, err := grpc.NewClient("passthrough:///"+d.grpc, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Must(d.t, err)
	defer conn.Close()
	response, err := rls.NewRateLimitServiceClient(conn).ShouldRateLimit(d.t.Context(), &rls.RateLimitRequest{
		Domain: "edge", HitsAddend: 2,
		Descriptors: []*common.RateLimitDescriptor{{Entries: []*common.RateLimitDescriptor_Entry{{Key: "api_key", Value: key}}}},
	})
	testenv.Must(d.t, err)
	return response.GetOverallCode() == rls.RateLimitResponse_OK
}

func TestEachProxyOfTheGuideTellsTheAppWhoseAKeyIs(t *testing.T) {
	t.Parallel()
	for name, start := range frontProxies {
		t.Run(name, func(t *testing.T) {
			testenv.Program(t, name)
			g := openGuide(t, echoOwner)
			g.save("policy.yaml", "extends: simple")
			command, _ := g.block("--gateway 127.0.0.1:8470")
			nc, url := g.serve(command), "http://"+g.front
			start(g).AwaitListening(t, g.front)
			testenv.Eventually(t, name+"'s routes", func() bool { return get(t, url+"/health").status == http.StatusOK })
			id, ada := issue(t, nc, admin.CreateKeyRequest{Tenant: "acme", User: "ada"})
			tenantsID, acme := issue(t, nc, admin.CreateKeyRequest{Tenant: "acme"})
			forged := []string{"Weir-Tenant: globex", "Weir-User: root", "Weir-Key: 1"}
			get(t, url, append(forged, ada)...).expect(200, "told[weir-key="+id+" weir-tenant=acme weir-user=ada]")
			get(t, url, append(forged, acme)...).expect(200, "told[weir-key="+tenantsID+" weir-tenant=acme]")
			get(t, url, forged...).expect(200, "told[]")
			if got := get(t, url, "Weir_Tenant: globex"); strings.Contains(got.body, "globex") {
				t.Errorf("another spelling reached the app: %s", got)
			}
			revoke(t, nc, id)
			get(t, url, ada).expect(401, "invalid API key")
		})
	}
}
