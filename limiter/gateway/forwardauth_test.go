package gateway_test

import (
	"bufio"
	"net/http"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/limiter/gateway"

	"github.com/weir/weir/internal/testenv"
)

func TestForwardAuthJudgesTheRequestThatIsDescribed(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress+"gateway: {routes: [{path: DELETE app.example/all, resource: all, cost: 98}]}", nil)
	ask := func(route, method, target, forwardedFor string) answer {
		return get(t, d.api+route, "X-Forwarded-Method: "+method, "X-Forwarded-Uri: "+target, "X-Forwarded-Host: App.example:443", "X-Forwarded-For: "+forwardedFor)
	}
	ask("/v1/auth", "GET", "/all", "192.0.2.7").expect(200, remaining(99), "X-Ratelimit-Resource: http")
	ask("/v1/auth/nginx", "delete", "/all?x=1", "198.51.100.1, 192.0.2.7").expect(200, remaining(1), "X-Ratelimit-Resource: all")
	ask("/v1/auth", "DELETE", "/all#x", "192.0.2.7").expect(429, "Retry-After", "slow down")
	ask("/v1/auth/nginx", "DELETE", "/all", "192.0.2.7").expect(403, "Retry-After", "Weir-Status: 429", `Weir-Body: {"detail":"rate limit exceeded; slow down"}`)
	// Loopback may ask, but a client on loopback cannot name another address.
	ask("/v1/auth", "GET", "/", "192.0.2.7, 127.0.0.1").expect(200, remaining(99))

	ask("/v1/auth", "GET", "all", "192.0.2.8").expect(400, "must start with a slash")
	get(t, d.api+"/v1/auth").expect(400, "X-Forwarded-Uri")
	get(t, d.api+"/v1/auth/nginx").expect(403, "Weir-Status: 400")
}

func TestForwardAuthReadsTheHeadersOfIngressNginx(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress+"gateway: {routes: [{path: DELETE app.example/all, resource: all, cost: 40}]}", nil)
	ask := func(fromClient ...string) answer {
		return get(t, d.api+"/v1/auth/nginx", append(fromClient, "X-Original-Method: DELETE", "X-Original-URL: https://app.example/all?to=http://a/b", "X-Forwarded-For: 192.0.2.7")...)
	}
	ask().expect(200, remaining(60), "X-Ratelimit-Resource: all")
	ask("X-Forwarded-Uri: /health", "X-Forwarded-Host: other.example").expect(200, remaining(20))
	ask("X-Forwarded-Uri: /health", "X-Forwarded-Method: GET").expect(403, "Weir-Status: 400", "different requests")
}

func TestAWebPageCannotAskForwardAuthThroughLoopback(t *testing.T) {
	t.Parallel()
	d := deploy(t, perAddress, nil)
	port := d.api[strings.LastIndex(d.api, ":"):]
	for _, c := range []struct {
		host, forwardedHost string
		want                int
	}{
		{"evil.example" + port, "evil.example" + port, 403}, {"evil.example", "app.example", 403},
		{"localhost" + port, "app.example", 200}, {"app.example", "app.example", 200}, {"weir", "app.example", 200},
	} {
		conn := d.dial(d.api, "GET /v1/auth HTTP/1.1\r\nHost: "+c.host+"\r\nX-Forwarded-Host: "+c.forwardedHost+
			"\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: /\r\nX-Forwarded-For: 192.0.2.7\r\n\r\n")
		response, err := http.ReadResponse(bufio.NewReader(conn), nil)
		testenv.Must(t, err)
		if response.Body.Close(); response.StatusCode != c.want {
			t.Errorf("%+v: got %d", c, response.StatusCode)
		}
	}
}

func TestAClaimThatIsNeverFoundShowsInAMetricAndTheLog(t *testing.T) {
	t.Parallel()
	core, logs := observer.New(zap.WarnLevel)
	d := deploy(t, perAddress+"gateway: {jwt: {claims: {tenant: org}}}", nil, func(cfg *gateway.Config) { cfg.Logger = zap.New(core) })
	get(t, d.proxy, bearer(t, jwt.MapClaims{"sub": "ada", "org_id": "acme"})).expect(200)
	families, err := d.metrics.Gather()
	testenv.Must(t, err)
	missing := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if family.GetName() == "weir_gateway_claims_missing_total" {
				missing[metric.GetLabel()[0].GetValue()] = metric.GetCounter().GetValue()
			}
		}
	}
	if missing["tenant"] != 1 || missing["user"] != 0 || logs.FilterField(zap.String("claim", "org")).Len() != 1 {
		t.Errorf("got %v, and the log %v", missing, logs.All())
	}
}
