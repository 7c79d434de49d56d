package gateway_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func (d *deployment) awaitWaiting(count int64) {
	d.t.Helper()
	testenv.Eventually(d.t, fmt.Sprint(count, " to be waiting"), func() bool {
		decision, err := rpc.Call[subjects.Decision](d.t.Context(), d.nc, subjects.PeekSubject, subjects.Check{Resource: "r", Detail: true})
		return err == nil && decision.Gates[0].Waiting == count
	})
}

func TestAtEveryDoorAClientThatLeavesReturnsItsTurn(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: slow, per: [], limit: 1/hour, wait: 24h}]\ngateway: {routes: [{path: /mcp, mcp: true}]}", nil)
	get(t, d.proxy).expect(http.StatusOK)
	const call = `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"pay"}}`
	for _, door := range [][2]string{
		{d.proxy, "GET / HTTP/1.1\r\nHost: app\r\n\r\n"},
		{d.proxy, "POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 10\r\n\r\namount=100"},
		{d.proxy, fmt.Sprintf("POST /mcp HTTP/1.1\r\nHost: app\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(call), call)},
		{d.api, "GET /v1/auth HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: /\r\n\r\n"},
	} {
		conn := d.dial(door[0], door[1])
		d.awaitWaiting(1)
		conn.Close()
		d.awaitWaiting(0)
	}
	ctx, leave := context.WithCancel(t.Context())
	envoy := rls.NewRateLimitServiceClient(d.dialGRPC())
	go func() { _, _ = envoy.ShouldRateLimit(ctx, envoyRequest("edge", "user=ada")) }()
	d.awaitWaiting(1)
	leave()
	d.awaitWaiting(0)
}

func TestAHeldRequestReachesTheAppWholeAndNotEarly(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: pay, per: [], limit: 20/second, wait: 1m}]", func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "got %d bytes", len(body))
	})
	for i, size := range []int{10, 10, 100_000} {
		sent := time.Now()
		send(t, http.MethodPost, d.proxy, strings.Repeat("x", size)).expect(http.StatusOK, fmt.Sprintf("got %d bytes", size))
		if took := time.Since(sent); took < time.Duration(i)*51*time.Millisecond { // The limiter's clock stands still.
			t.Errorf("request %d took %s", i, took)
		}
	}
}

func TestTheGuideToThrottlingThroughTheProxy(t *testing.T) {
	t.Parallel()
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, `{"id": "pay_1"}`) }))
	defer provider.Close()
	g := &guide{t: t, blocks: readBlocks(t, "guides/throttle-your-own-calls.md"), dir: t.TempDir()}
	g.localize = strings.NewReplacer("https://pay.example", provider.URL, "127.0.0.1:8080", testenv.FreeAddress(t), "--policy ", "--policy "+g.dir+"/")
	file, _ := g.block("gateway:")
	g.save("payments.yaml", file)
	command, _ := g.block("weir serve")
	g.serve(command)
	testenv.Program(t, "curl")
	g.expectOutput("curl", "sh", "-c")
}
