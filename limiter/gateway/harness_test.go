package gateway_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/gateway"
)

const secret = "a secret that the test and the gateway share"

// deployment is a limiter and a gateway on a NATS of their own, in front of an app.
type deployment struct {
	t       *testing.T
	nats    *testenv.NATS
	nc      *nats.Conn
	clock   testenv.Clock
	app     *httptest.Server
	metrics *prometheus.Registry
	updates chan []byte
	// served counts the requests that reached the app.
	served atomic.Int64
	// proxy and api are base URLs, and grpc is an address.
	proxy, api, grpc string

	stopLimiter, stopGateway func()
}

func deploy(t *testing.T, policy string, app http.HandlerFunc, configure ...func(*gateway.Config)) *deployment {
	t.Helper()
	d := &deployment{t: t, nats: testenv.StartNATS(t), metrics: prometheus.NewRegistry(), updates: make(chan []byte)}
	d.nc = d.nats.Connect()
	d.app = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		d.served.Add(1)
		if app != nil {
			app(w, r)
		}
	}))
	t.Cleanup(d.app.Close)
	limiterConn := d.nats.Connect()
	var local direct.Limiter
	d.stopLimiter = testenv.Run(t, func(ctx context.Context, ready func()) error {
		return limiter.Run(ctx, limiter.Config{
			Env:     role.Env{NATS: limiterConn, Policy: []byte(policy), Now: d.clock.Now, Ready: ready},
			Serving: func(way direct.Limiter) { local = way },
		})
	})
	const anyPort = "127.0.0.1:0"
	cfg := gateway.Config{
		Env:    role.Env{NATS: d.nc, Now: d.clock.Now, Metrics: d.metrics, Policy: []byte(policy), PolicyUpdates: d.updates},
		Flags:  gateway.Flags{Proxy: anyPort, Upstream: d.app.URL, API: anyPort, GRPC: anyPort, JWTSecret: secret},
		Bounds: gateway.Bounds{Check: testenv.Patience, Drain: 1},
		Listening: func(at map[admin.Entry]string) {
			d.proxy, d.api, d.grpc = "http://"+at[admin.Proxy], "http://"+at[admin.API], at[admin.GRPC]
		},
	}
	for _, change := range configure {
		change(&cfg)
	}
	if cfg.Limiter != nil {
		cfg.Limiter = local
	}
	d.stopGateway = testenv.Run(t, func(ctx context.Context, ready func()) error {
		cfg.Ready = ready
		return gateway.Run(ctx, cfg)
	})
	return d
}

// reload gives the gateway another policy. The second send is taken only once the first is in force.
func (d *deployment) reload(policy string) {
	d.updates <- []byte(policy)
	d.updates <- []byte(policy)
}

func (d *deployment) status() admin.GatewayStatus {
	status, err := rpc.Call[admin.GatewayStatus](d.t.Context(), d.nc, admin.ShowGateways.Subject, nil)
	testenv.Must(d.t, err)
	return status
}

// dial opens a connection to a base URL, for a test that writes HTTP by hand.
func (d *deployment) dial(baseURL, request string) net.Conn {
	conn, err := net.Dial("tcp", strings.TrimPrefix(baseURL, "http://"))
	testenv.Must(d.t, err)
	d.t.Cleanup(func() { conn.Close() })
	_, err = io.WriteString(conn, request)
	testenv.Must(d.t, err)
	return conn
}

func bearer(t *testing.T, claims jwt.MapClaims) string {
	token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, claims).SignedString([]byte(secret))
	testenv.Must(t, err)
	return "Authorization: Bearer " + token
}

// answer is a whole response.
type answer struct {
	t      *testing.T
	status int
	header http.Header
	body   string
}

// open sends a request with headers that are written as "Name: value". The response is closed with the test.
func open(t *testing.T, client *http.Client, method, url string, body io.Reader, headers ...string) *http.Response {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, url, body)
	testenv.Must(t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
		if name == "Host" {
			request.Host = value
		}
	}
	response, err := client.Do(request)
	testenv.Must(t, err)
	t.Cleanup(func() { response.Body.Close() })
	return response
}

func sendWith(t *testing.T, client *http.Client, method, url, body string, headers ...string) answer {
	t.Helper()
	response := open(t, client, method, url, strings.NewReader(body), headers...)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	testenv.Must(t, err)
	return answer{t, response.StatusCode, response.Header, string(text)}
}

func send(t *testing.T, method, url, body string, headers ...string) answer {
	t.Helper()
	return sendWith(t, http.DefaultClient, method, url, body, headers...)
}

func get(t *testing.T, url string, headers ...string) answer {
	t.Helper()
	return send(t, http.MethodGet, url, "", headers...)
}

// String writes each header on a line, with its name in Go's canonical form, and then the body.
func (a answer) String() string {
	var text strings.Builder
	_ = a.header.Write(&text)
	return fmt.Sprintf("%d\n%s\n%s", a.status, strings.ReplaceAll(text.String(), "\r", ""), a.body)
}

// expect fails unless the response has the status and every piece. A piece after "!" must be absent.
func (a answer) expect(status int, pieces ...string) answer {
	a.t.Helper()
	if a.status != status {
		a.t.Errorf("want status %d, got %.2000s", status, a)
	}
	for _, piece := range pieces {
		if text, absent := strings.CutPrefix(piece, "!"); strings.Contains(a.String(), text) == absent {
			a.t.Errorf("want %q, got %.2000s", piece, a)
		}
	}
	return a
}

func remaining(n int) string { return fmt.Sprintf("X-Ratelimit-Remaining: %d\n", n) }

// otherHost is a client that connects from an address of this machine that is not 127.0.0.1.
func otherHost(t *testing.T) *http.Client {
	dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}
	if listener, err := net.Listen("tcp", "127.0.0.2:0"); err != nil {
		t.Skip("127.0.0.2 is not an address of this machine")
	} else {
		listener.Close()
	}
	return &http.Client{Transport: &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}}
}
