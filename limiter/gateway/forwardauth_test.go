package gateway_test

import (
	"testing"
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
