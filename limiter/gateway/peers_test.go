package gateway

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway/internal/listen"
)

// A test opens no port to other machines, so this one calls the handler with a made-up peer.
func TestOnlyLoopbackAndTrustedProxiesMayUseForwardAuth(t *testing.T) {
	t.Parallel()
	settings, err := role.Env{NATS: testenv.StartNATS(t).Connect()}.WithDefaults()
	testenv.Must(t, err)
	g := newGateway(t.Context(), Config{Env: settings})
	testenv.Must(t, g.adopt([]byte("gateway: {trusted_proxies: [10.0.0.0/8]}")))
	for peer, mayAsk := range map[string]bool{"10.1.2.3:1": true, "[::ffff:10.1.2.3]:1": true, "[::1]:1": true, "192.0.2.7:1": false, "@": false} {
		request, response := httptest.NewRequest(http.MethodGet, "http://localhost/v1/auth", nil), httptest.NewRecorder()
		request.RemoteAddr = peer
		request.Header = http.Header{"X-Forwarded-Method": {"GET"}, "X-Forwarded-Uri": {"/"}, "X-Forwarded-For": {"10.0.0.1"}}
		g.serveForwardAuth(response, request)
		refused := response.Code == http.StatusForbidden && strings.Contains(response.Body.String(), "trusted_proxies")
		if (response.Code == http.StatusOK) != mayAsk || refused == mayAsk {
			t.Errorf("%s: %d %s", peer, response.Code, response.Body)
		}
	}
}

func TestUnfinishedBodiesGiveWayToAClientThatHoldsLittle(t *testing.T) {
	budget, interrupted := newBodyBudget(1<<20), 0
	for i := range 200 {
		greedy := budget.roomFor(fmt.Sprint("192.0.2.", i))
		greedy.interrupt = func() { interrupted++ }
		for size := 32 << 10; size < 1<<20 && greedy.grow(size); {
			size *= 2
		}
	}
	held := 0
	for r := range budget.arriving {
		held += r.size
	}
	if interrupted == 0 || held > 1<<20+256<<10 || !budget.roomFor("198.51.100.1").grow(64<<10) {
		t.Errorf("%d bytes are held, after %d bodies gave way, and a newcomer may have no room", held, interrupted)
	}
}

func TestConnectionsLeaveAQuarterOfTheDescriptors(t *testing.T) {
	flags := Flags{Proxy: ":1", Upstream: "app", API: ":2", GRPC: ":3"}
	if bounds := (Bounds{}).withDefaults(flags.descriptors()); bounds.Connections*4 > listen.DescriptorLimit()/4*3 || bounds.PerClient >= bounds.Connections {
		t.Errorf("got %+v under a limit of %d", bounds, listen.DescriptorLimit())
	}
}
