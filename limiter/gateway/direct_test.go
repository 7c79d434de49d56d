package gateway_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

func TestAGatewayBesideALimiterCountsAtEveryDoorWhileNATSIsAway(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules:
  - {name: calls, per: [], limit: 8/day, algorithm: fixed_window}
  - {name: open, per: [], limit: 1, algorithm: concurrency}`, nil, besideItsLimiter)
	conn, err := grpc.NewClient(d.grpc, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Must(t, err)
	defer conn.Close()
	overHTTP := func(method, url, body string) func() bool {
		return func() bool {
			request, _ := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
			request.Header = http.Header{"X-Forwarded-Method": {"GET"}, "X-Forwarded-Uri": {"/"}}
			response, err := http.DefaultClient.Do(request)
			testenv.Must(t, err)
			defer response.Body.Close()
			var decisions []struct{ Allowed bool }
			if body != "" {
				testenv.Must(t, json.NewDecoder(response.Body).Decode(&decisions))
				return decisions[0].Allowed
			}
			return response.StatusCode == http.StatusOK
		}
	}
	doors := map[string]func() bool{
		"proxy": overHTTP(http.MethodGet, d.proxy, ""), "forward auth": overHTTP(http.MethodGet, d.api+"/v1/auth", ""),
		"API": overHTTP(http.MethodPost, d.api+"/v1/batch", `[{"resource": "r"}]`),
		"Envoy": func() bool {
			response, err := rls.NewRateLimitServiceClient(conn).ShouldRateLimit(t.Context(), &rls.RateLimitRequest{
				Domain: "d", Descriptors: []*common.RateLimitDescriptor{{Entries: []*common.RateLimitDescriptor_Entry{{Key: "k", Value: "v"}}}},
			})
			testenv.Must(t, err)
			return response.GetOverallCode() == rls.RateLimitResponse_OK
		},
	}
	expectAtEveryDoor := func(want bool) {
		t.Helper()
		for name, admits := range doors {
			if admits() != want {
				t.Errorf("%s: admitted is not %v", name, want)
			}
		}
	}
	expectAtEveryDoor(true)
	d.nats.Stop()
	defer d.nats.Start() // Without it, the limiter would take a long time to stop.
	testenv.Eventually(t, "NATS to be missed", func() bool { return !d.nc.IsConnected() })
	expectAtEveryDoor(true)
	expectAtEveryDoor(false)
}

// besideItsLimiter has [deploy] give the gateway its limiter, as one process with both roles does.
func besideItsLimiter(cfg *gateway.Config) { cfg.Limiter = toBeSet{} }

type toBeSet struct{ direct.Limiter }
