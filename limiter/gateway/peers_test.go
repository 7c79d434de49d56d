package gateway

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

// A test opens no port to other machines, so this one calls the handler with a made-up peer.
func TestOnlyLoopbackAndTrustedProxiesMayUseForwardAuth(t *testing.T) {
	t.Parallel()
	settings, err := role.Env{NATS: testenv.StartNATS(t).Connect()}.WithDefaults()
	testenv.Must(t, err)
	g, err := newGateway(t.Context(), Config{Env: settings})
	testenv.Must(t, err)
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
