package gateway_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func oneStream(ttl string) string {
	return `
extends: simple
gateway: {routes: [{path: /events/, stream: true}]}
rules: [{name: open, match: {resource: sse}, per: [ip], limit: 1, algorithm: concurrency, ttl: ` + ttl + `}]`
}

var largeEvent = strings.Repeat("large ", 20_000)

// serveEvents sends one event, and then each that arrives on more, until the client leaves.
func serveEvents(more <-chan string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.URL.Path == "/events/none" {
			http.NotFound(w, r)
			return
		}
		for event := "first"; event != "end"; {
			fmt.Fprintln(w, event)
			_ = http.NewResponseController(w).Flush()
			select {
			case event = <-more:
			case <-r.Context().Done():
				return
			}
		}
	}
}

func (d *deployment) awaitNoStreams() {
	d.t.Helper()
	testenv.Eventually(d.t, "every stream to end", func() bool { return d.status().Upstream.Streams == 0 })
}

func TestAStreamHoldsALeaseUntilEitherSideEndsIt(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"GET", "POST"} {
		more := make(chan string)
		d := deploy(t, oneStream("1h"), serveEvents(more))
		response := open(t, http.DefaultClient, method, d.proxy+"/events/a", nil, key)
		events := bufio.NewReader(response.Body)
		expectLine(t, events, "first")
		testenv.AwaitMetric(t, d.metrics, 1, "weir_gateway_streams")
		testenv.AwaitMetric(t, d.metrics, 1, "weir_gateway_connections", "proxy")
		get(t, d.proxy+"/events/b", key).expect(429, `"open"`)
		for _, event := range []string{largeEvent, "small"} {
			more <- event
			expectLine(t, events, strings.TrimSpace(event))
		}
		more <- "end"
		if rest, err := io.ReadAll(events); len(rest) > 0 || err != nil || response.Header.Get("X-RateLimit-Remaining") != "59" {
			t.Errorf("%s ended with %q, %v and %v", method, rest, err, response.Header)
		}
		response.Body.Close()
		d.awaitNoStreams()

		// The stream that was refused has not been charged.
		send(t, method, d.proxy+"/events/none", "", key).expect(404, remaining(58))
		d.awaitNoStreams()
		open(t, http.DefaultClient, method, d.proxy+"/events/c", nil, key).Body.Close()
		d.awaitNoStreams()
		get(t, d.proxy+"/events/none", key).expect(404)
	}
}

func TestAStreamEndsWhenItsLeaseIsLost(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"GET", "POST"} {
		d := deploy(t, oneStream("300ms"), serveEvents(nil))
		response := open(t, http.DefaultClient, method, d.proxy+"/events/a", nil)
		_, err := rpc.Call[overrides.Change](t.Context(), d.nc, admin.SetBlock.Subject, map[string]string{"ip": "127.0.0.1"})
		testenv.Must(t, err)
		if got, err := io.ReadAll(response.Body); err == nil {
			t.Errorf("%s: the stream seems complete, with %q", method, got)
		}
		response.Body.Close()
	}
}

func TestAStreamThatLosesItsLeaseBeforeItBeginsIsA503(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{})
	d := deploy(t, oneStream("300ms"), func(_ http.ResponseWriter, r *http.Request) {
		close(arrived)
		<-r.Context().Done()
	})
	conn := d.dial(d.proxy, "GET /events/a HTTP/1.1\r\nHost: a\r\n\r\n")
	<-arrived
	_, err := rpc.Call[overrides.Change](t.Context(), d.nc, admin.SetBlock.Subject, map[string]string{"ip": "127.0.0.1"})
	testenv.Must(t, err)
	expectLine(t, bufio.NewReader(conn), "HTTP/1.1 503 Service Unavailable")
}

func TestAStopDoesNotWaitForAnAppThatHasStoppedReading(t *testing.T) {
	t.Parallel()
	for name, request := range map[string]string{
		"upload":    "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 10000000000\r\n\r\n",
		"WebSocket": "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			arrived := make(chan struct{})
			d := deploy(t, "extends: simple", func(w http.ResponseWriter, r *http.Request) {
				conn, _, _ := http.NewResponseController(w).Hijack()
				defer conn.Close()
				if r.Method == http.MethodGet {
					fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
				}
				close(arrived)
				<-t.Context().Done()
			})
			conn := d.dial(d.proxy, request)
			<-arrived
			// Once a write has to wait, every buffer on the way to the app is full.
			for block := make([]byte, 64<<10); conn.SetWriteDeadline(time.Now().Add(100*time.Millisecond)) == nil; {
				if _, err := conn.Write(block); err != nil {
					break
				}
			}
			stopped := make(chan struct{})
			go func() {
				d.stopGateway()
				close(stopped)
			}()
			select {
			case <-stopped:
			case <-time.After(testenv.Patience):
				t.Error("the gateway is still running")
			}
		})
	}
}

func TestAStopEndsStreamsAndReleasesTheirLeases(t *testing.T) {
	t.Parallel()
	for _, method := range []string{"GET", "POST"} {
		d := deploy(t, oneStream("1h"), serveEvents(nil))
		response := open(t, http.DefaultClient, method, d.proxy+"/events/a", nil)
		d.stopGateway()
		decision, err := rpc.Call[subjects.Decision](t.Context(), d.nc, subjects.LeaseAcquireSubject, subjects.Check{Resource: "sse", IP: "127.0.0.1", ID: "next"})
		if err != nil || !decision.Allowed {
			t.Errorf("%s: %+v, %v", method, decision, err)
		}
		response.Body.Close()
	}
}

func TestNothingThatFollowsAStreamsRequestReachesTheApp(t *testing.T) {
	t.Parallel()
	afterRequest := make(chan string, 1)
	d := deploy(t, oneStream("1h"), func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		rest, _ := io.ReadAll(buffered)
		afterRequest <- string(rest)
	})
	// The app declines the upgrade, so this is no WebSocket.
	const next = "GET /uncounted HTTP/1.1\r\nHost: a\r\n\r\n"
	conn := d.dial(d.proxy, "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"+next)
	expectLine(t, bufio.NewReader(conn), "HTTP/1.1 200 OK")
	fmt.Fprint(conn, next)
	d.stopGateway()
	if got := <-afterRequest; got != "" {
		t.Errorf("the app got %q", got)
	}
}

func TestAWebSocketPassesBothWays(t *testing.T) {
	t.Parallel()
	d := deploy(t, oneStream("1h"), func(w http.ResponseWriter, r *http.Request) {
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\nwelcome\n", r.URL.Query().Get("to"))
		_, _ = io.Copy(conn, buffered)
	})
	upgrade := []string{key, "Connection: Upgrade", "Upgrade: websocket"}
	response := open(t, http.DefaultClient, "GET", d.proxy+"/events/a?to=websocket", nil, upgrade...)
	socket, ok := response.Body.(io.ReadWriteCloser)
	if !ok || response.Header.Get("X-RateLimit-Remaining") != "59" {
		t.Fatalf("got %s with %v", response.Status, response.Header)
	}
	lines := bufio.NewReader(socket)
	expectLine(t, lines, "welcome")
	go fmt.Fprintln(socket, largeEvent)
	expectLine(t, lines, strings.TrimSpace(largeEvent))
	get(t, d.proxy+"/events/b?to=websocket", upgrade...).expect(429)
	response.Body.Close()
	d.awaitNoStreams()
	get(t, d.proxy+"/events/b?to=h2c", upgrade...).expect(502)
}
