package gateway_test

import (
	"crypto/tls"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

const (
	grpcPolicy = `
rules:
  - {name: checks, match: {resource: check}, per: [ip], limit: 3/hour, algorithm: sliding_log, action: challenge}
gateway:
  routes: [{path: /grpc.health.v1.Health/Check, resource: check}, {path: /mcp, mcp: true}]`
	shortStall = 300 * time.Millisecond
)

func grpcApp(t *testing.T, network string) (server *grpc.Server, address string) {
	server, listener := grpc.NewServer(), listenOn(t, network)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	reflection.Register(server)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return server, listener.Addr().String()
}

func (d *deployment) grpcThroughProxy(security credentials.TransportCredentials) *grpc.ClientConn {
	conn, err := grpc.NewClient(strings.TrimPrefix(d.proxy, "http://"), grpc.WithTransportCredentials(security))
	testenv.Must(d.t, err)
	d.t.Cleanup(func() { conn.Close() })
	return conn
}

func TestAGRPCClientIsServedAndRefusedThroughTheProxy(t *testing.T) {
	t.Parallel()
	certificate := testenv.NewCertificate(t)
	pair, err := tls.LoadX509KeyPair(certificate.File, certificate.KeyFile)
	testenv.Must(t, err)
	for _, c := range []struct {
		network, scheme string
		served          *tls.Config
		security        credentials.TransportCredentials
	}{
		{"tcp", "h2c://", nil, insecure.NewCredentials()},
		{"unix", "unix://", &tls.Config{Certificates: []tls.Certificate{pair}}, credentials.NewTLS(certificate.TLS)},
	} {
		app, address := grpcApp(t, c.network)
		d := deploy(t, grpcPolicy, nil, func(cfg *gateway.Config) { cfg.Upstream, cfg.TLS = c.scheme+address, c.served })
		client := grpc_health_v1.NewHealthClient(d.grpcThroughProxy(c.security))
		var header, trailer metadata.MD
		reply, err := client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}, grpc.Header(&header))
		if reply.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING || strings.Join(header["x-ratelimit-remaining"], "") != "2" {
			t.Fatalf("%s: got %v, %v, %v", c.scheme, reply, err, header)
		}
		if _, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "none"}); status.Code(err) != codes.NotFound {
			t.Errorf("%s: the app's own error came as %v", c.scheme, err)
		}
		app.Stop()
		if _, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}); status.Code(err) != codes.Unavailable {
			t.Errorf("%s: without the app, got %v", c.scheme, err)
		}
		_, err = client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}, grpc.Trailer(&trailer))
		advice := strings.Join(append(trailer["grpc-retry-pushback-ms"], trailer["weir-action"]...), " ")
		if refusal := status.Convert(err); refusal.Code() != codes.ResourceExhausted || refusal.Message() != "rate limit exceeded; slow down" || advice != "3600000 challenge" {
			t.Errorf("%s: the refusal is %v, with %v", c.scheme, err, trailer)
		}
	}
}

func TestAGRPCStreamFlowsBothWaysAndMayBeQuiet(t *testing.T) {
	t.Parallel()
	_, address := grpcApp(t, "tcp")
	d := deploy(t, grpcPolicy, nil, func(cfg *gateway.Config) { cfg.Upstream, cfg.Bounds.Stall = "h2c://"+address, shortStall })
	stream, err := grpc_reflection_v1.NewServerReflectionClient(d.grpcThroughProxy(insecure.NewCredentials())).ServerReflectionInfo(t.Context())
	testenv.Must(t, err)
	for range 2 {
		time.Sleep(shortStall * 3 / 2)
		testenv.Must(t, stream.Send(&grpc_reflection_v1.ServerReflectionRequest{MessageRequest: &grpc_reflection_v1.ServerReflectionRequest_ListServices{}}))
		if reply, err := stream.Recv(); len(reply.GetListServicesResponse().GetService()) == 0 {
			t.Fatalf("got %v, %v", reply, err)
		}
	}
	testenv.Must(t, stream.CloseSend())
	if _, err := stream.Recv(); err != io.EOF { //nolint:errorlint // gRPC gives this very value.
		t.Errorf("the stream ended with %v", err)
	}
}

// http2Client speaks HTTP/2 without TLS, from the given client's address.
func http2Client(t *testing.T, from *http.Client) *http.Client {
	transport := &http.Transport{Protocols: new(http.Protocols), HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}}
	if other, ok := from.Transport.(*http.Transport); ok {
		transport.DialContext = other.DialContext
	}
	transport.Protocols.SetUnencryptedHTTP2(true)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

func TestHTTP2IsJudgedAsHTTP1Is(t *testing.T) {
	t.Parallel()
	d, client := deploy(t, signInPolicy, signIn), http2Client(t, http.DefaultClient)
	for i := range 5 {
		sendWith(t, client, "POST", d.proxy+"/login", guess, asJSON).expect(401, guess, remaining(4-i))
	}
	sendWith(t, client, "POST", d.proxy+"/login", guess, asJSON).expect(429, `"action":"challenge"`)
	// An app that splits the first line at its spaces would read this as /login.
	response, err := client.Do(&http.Request{Method: http.MethodPost, URL: &url.URL{Scheme: "http", Host: strings.TrimPrefix(d.proxy, "http://"), Opaque: "/login HTTP/1.1"}})
	testenv.Must(t, err)
	defer response.Body.Close()
	if response.StatusCode != http.StatusBadRequest || response.Header.Get("Content-Type") != "application/json" {
		t.Errorf("a path with a space got %s, %v", response.Status, response.Header)
	}
}

func TestAnHTTP2ClientThatStallsIsCutOff(t *testing.T) {
	t.Parallel()
	ended := make(chan struct{})
	d := deploy(t, signInPolicy, func(w http.ResponseWriter, r *http.Request) {
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path != "/endless" {
			return
		}
		for r.Context().Err() == nil {
			_, _ = w.Write(make([]byte, 64<<10))
		}
		close(ended)
	}, func(cfg *gateway.Config) { cfg.Bounds.Stall = shortStall })
	client := http2Client(t, http.DefaultClient)
	for _, path := range []string{"/login", "/upload"} {
		never, unblock := io.Pipe()
		response := open(t, client, "POST", d.proxy+path, never, asJSON)
		if response.StatusCode != http.StatusRequestTimeout {
			t.Errorf("%s: a body that never came got %s", path, response.Status)
		}
		unblock.Close()
		response.Body.Close()
	}
	defer open(t, client, "GET", d.proxy+"/endless", nil).Body.Close()
	select {
	case <-ended:
	case <-time.After(testenv.Patience):
		t.Error("a response that nobody reads is still open")
	}
}

func TestEachHTTP2RequestCountsAsAConnectionOfItsClient(t *testing.T) {
	t.Parallel()
	d := deploy(t, "version: 1", func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	}, func(cfg *gateway.Config) { cfg.Bounds.Connections, cfg.Bounds.PerClient = 100, 5 })
	greedy := http2Client(t, otherHost(t))
	var held []*http.Response
	for range 20 {
		if response := open(t, greedy, "GET", d.proxy+"/slow", nil); response.StatusCode == http.StatusOK { //nolint:bodyclose // open closes it.
			held = append(held, response) //nolint:bodyclose // Likewise.
		}
	}
	if len(held) < 3 || len(held) > 5 {
		t.Errorf("one connection holds %d requests", len(held))
	}
	sendWith(t, http2Client(t, http.DefaultClient), "GET", d.proxy, "").expect(200)
	held[0].Body.Close()
	testenv.Eventually(t, "room for another", func() bool { return sendWith(t, greedy, "GET", d.proxy, "").status == 200 })
	for _, response := range held {
		response.Body.Close()
	}
}
