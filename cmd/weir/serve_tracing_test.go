package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	ratelimit "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/nats-io/nats.go"
	oteltrace "go.opentelemetry.io/otel/trace"
	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	spans "go.opentelemetry.io/proto/otlp/trace/v1"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/internal/trace/otlp"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// spanReceiver serves OTLP over gRPC and HTTP, with the service and the messages that OpenTelemetry publishes.
type spanReceiver struct {
	collector.UnimplementedTraceServiceServer
	mu    sync.Mutex
	spans []*spans.Span
}

func (r *spanReceiver) Export(_ context.Context, request *collector.ExportTraceServiceRequest) (*collector.ExportTraceServiceResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			r.spans = append(r.spans, scope.GetSpans()...)
		}
	}
	return new(collector.ExportTraceServiceResponse), nil
}

func (r *spanReceiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var export collector.ExportTraceServiceRequest
	body, err := io.ReadAll(request.Body)
	if err != nil || request.URL.Path != "/v1/traces" || proto.Unmarshal(body, &export) != nil {
		w.WriteHeader(http.StatusBadRequest)
		return
	}
	_, _ = r.Export(request.Context(), &export)
}

// child waits for a span under a traceparent that has the name and each attribute, which is written
// as KEY=VALUE. It returns that span's traceparent.
func (r *spanReceiver) child(t *testing.T, parent, name string, attributes ...string) (found string) {
	t.Helper()
	describe := func(traceID, spanID []byte) string { return fmt.Sprintf("00-%x-%x-01", traceID, spanID) }
	testenv.Eventually(t, fmt.Sprint(name, attributes, " under ", parent), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		for _, span := range r.spans {
			if span.GetName() == name && describe(span.GetTraceId(), span.GetParentSpanId()) == parent && hasAttributes(span, attributes) {
				found = describe(span.GetTraceId(), span.GetSpanId())
			}
		}
		return found != ""
	})
	return found
}

func hasAttributes(span *spans.Span, wanted []string) bool {
	present := map[string]bool{}
	for _, attribute := range span.GetAttributes() {
		value := attribute.GetValue().ProtoReflect()
		present[fmt.Sprint(attribute.GetKey(), "=", value.Get(value.WhichOneof(value.Descriptor().Oneofs().Get(0))))] = true
	}
	return !slices.ContainsFunc(wanted, func(attribute string) bool { return !present[attribute] })
}

// receiveSpans turns tracing on as serve does. The variables keep other tests from running meanwhile.
func receiveSpans(t *testing.T, protocol string) (receiver *spanReceiver, flush func()) {
	receiver = new(spanReceiver)
	if protocol == "grpc" {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		testenv.Must(t, err)
		server := grpc.NewServer()
		collector.RegisterTraceServiceServer(server, receiver)
		go server.Serve(listener) //nolint:errcheck // It ends when the server is stopped.
		t.Cleanup(server.Stop)
		t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://"+listener.Addr().String())
	} else {
		server := httptest.NewServer(receiver)
		t.Cleanup(server.Close)
		t.Setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.URL)
	}
	t.Setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
	t.Setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
	flush = sync.OnceFunc(otlp.Start(t.Context(), zap.NewNop()))
	t.Cleanup(flush)
	return receiver, flush
}

// newTrace returns a context with a span of a caller's, and its traceparent.
func newTrace(t *testing.T) (context.Context, string) {
	span := oteltrace.SpanContextConfig{TraceFlags: oteltrace.FlagsSampled}
	rand.Read(span.TraceID[:])
	rand.Read(span.SpanID[:])
	ctx := oteltrace.ContextWithSpanContext(t.Context(), oteltrace.NewSpanContext(span))
	return ctx, "00-" + hex.EncodeToString(span.TraceID[:]) + "-" + hex.EncodeToString(span.SpanID[:]) + "-01"
}

const tracedPolicy = `
rules: [{name: once, match: {resource: once}, per: [user], limit: 1/day}]
gateway: {trusted_proxies: [127.0.0.1]}
outbound: {allow_networks: [127.0.0.1/32], retry: [10ms], queues: {webhooks: {rate: 1000/second}}}
`

func TestEachCheckOfABatchContinuesItsOwnTrace(t *testing.T) {
	receiver, flush := receiveSpans(t, "grpc")
	nc := testenv.Connect(t, serve(t, app.Host{}, "--roles=limiter", "--policy", secretFile(t, tracedPolicy)).NATS)
	batches, err := nc.SubscribeSync(subjects.BatchSubject)
	testenv.Must(t, err)
	weir, err := client.New(nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)

	traced := 0
	testenv.Eventually(t, "checks to share a message", func() bool {
		parents := map[string]string{}
		var checks sync.WaitGroup
		for i := range 60 {
			ctx, resource := t.Context(), fmt.Sprint("resource-", i)
			if i%3 != 0 {
				ctx, parents[resource] = newTrace(t)
			}
			checks.Go(func() { _, _ = weir.Check(ctx, subjects.Check{Resource: resource}) })
		}
		checks.Wait()
		for resource, parent := range parents {
			receiver.child(t, parent, subjects.CheckSubject, "weir.resource="+resource, "weir.allowed=true")
			traced++
		}
		seen, _, _ := batches.Pending()
		return seen > 0
	})

	_, parent := newTrace(t)
	for _, value := range []string{"", "00-not-a-trace-01", strings.TrimSuffix(parent, "1") + "0", parent} {
		header := nats.Header{"Traceparent": {value}, "Weir-Traceparents": {"x,=,-1=y,99999999999999999999=z"}}
		_, err := trace.Send(t.Context(), nc, subjects.CheckSubject, []byte(`{"resource": "once", "user": "ada"}`), header)
		testenv.Must(t, err)
	}
	receiver.child(t, parent, subjects.CheckSubject, "weir.allowed=false", "weir.rule=once", "weir.reason=limited")
	flush()
	if len(receiver.spans) != traced+1 {
		t.Errorf("%d spans for %d traced checks", len(receiver.spans), traced+1)
	}
}

func TestATraceGoesThroughTheGatewayAndEachAttemptOfAWebhook(t *testing.T) {
	receiver, _ := receiveSpans(t, "http/protobuf")
	var attempts atomic.Int32
	passedOn := make(chan string, 10)
	outside := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		passedOn <- r.Header.Get("traceparent")
		if r.URL.Path == "/hook" && attempts.Add(1) == 1 {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}))
	t.Cleanup(outside.Close)
	running := serve(t, app.Host{}, "--roles=limiter,gateway,outbound,broadcast", "--policy", secretFile(t, tracedPolicy),
		"--gateway=127.0.0.1:0", "--gateway-grpc=127.0.0.1:0", "--proxy=127.0.0.1:0", "--upstream", outside.URL)
	post := func(entry admin.Entry, path, body string) (parent string) {
		_, parent = newTrace(t)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+running.Gateway[entry]+path, strings.NewReader(body))
		testenv.Must(t, err)
		request.Header.Set("traceparent", parent)
		response, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		response.Body.Close()
		return parent
	}
	expectPassedOn := func(want string) {
		t.Helper()
		if got := <-passedOn; got != want {
			t.Errorf("%q was passed on, want %q", got, want)
		}
	}

	proxied := receiver.child(t, post(admin.Proxy, "/", ""), "weir proxy")
	receiver.child(t, proxied, subjects.CheckSubject, "weir.resource=http")
	expectPassedOn(proxied)

	span := post(admin.API, "/v1/broadcast", `{"check": {"resource": "news", "user": "ada", "tenant": "acme", "id": "1"}, "recipients": ["bob"], "payload": 1}`)
	for _, name := range []string{"weir gateway", subjects.BroadcastSubject, subjects.Prefix + "internal.charge"} {
		span = receiver.child(t, span, name)
	}

	ctx, parent := newTrace(t)
	_, err := webhook.Publisher{NATS: testenv.Connect(t, running.NATS)}.Send(ctx, subjects.Webhook{Tenant: "acme", URL: outside.URL + "/hook", Payload: []byte("1")})
	testenv.Must(t, err)
	queued := receiver.child(t, parent, subjects.WebhookSendSubject)
	expectPassedOn(receiver.child(t, queued, "weir webhook attempt", "weir.webhook.attempt=1", "http.response.status_code=500"))
	expectPassedOn(receiver.child(t, queued, "weir webhook attempt", "weir.webhook.attempt=2", "http.response.status_code=200"))

	_, parent = newTrace(t)
	_, err = webhook.Publisher{NATS: testenv.Connect(t, running.NATS)}.Send(t.Context(),
		subjects.Webhook{Tenant: "acme", URL: outside.URL, Payload: []byte("1"), Headers: map[string]string{"traceparent": parent}})
	testenv.Must(t, err)
	receiver.child(t, parent, "weir webhook attempt")
	expectPassedOn(parent)

	conn, err := grpc.NewClient(running.Gateway[admin.GRPC], grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Must(t, err)
	defer conn.Close()
	_, err = rls.NewRateLimitServiceClient(conn).ShouldRateLimit(metadata.AppendToOutgoingContext(t.Context(), "traceparent", parent), &rls.RateLimitRequest{
		Domain: "edge", Descriptors: []*ratelimit.RateLimitDescriptor{{Entries: []*ratelimit.RateLimitDescriptor_Entry{{Key: "path", Value: "/"}}}},
	})
	testenv.Must(t, err)
	receiver.child(t, receiver.child(t, parent, "weir envoy"), subjects.CheckSubject)
}

func TestAClientOfTheProxyCannotForceSampling(t *testing.T) {
	const requests = 400
	for policy, trusted := range map[string]bool{"rules: []": false, tracedPolicy: true} {
		receiver, flush := receiveSpans(t, "http/protobuf")
		upstream := httptest.NewServer(http.NotFoundHandler())
		t.Cleanup(upstream.Close)
		running := serve(t, app.Host{}, "--roles=limiter,gateway", "--policy", secretFile(t, policy), "--proxy=127.0.0.1:0", "--upstream", upstream.URL)
		started := time.Now()
		for range requests {
			request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+running.Gateway[admin.Proxy], nil)
			testenv.Must(t, err)
			_, parent := newTrace(t)
			request.Header.Set("traceparent", parent)
			response, err := http.DefaultClient.Do(request)
			testenv.Must(t, err)
			response.Body.Close()
		}
		most := 0
		if trusted { // A load balancer passes its clients' headers on, so its traces are bounded.
			most = 101 + int(100*time.Since(started).Seconds())
		}
		flush()
		receiver.mu.Lock()
		sampled := len(slices.DeleteFunc(receiver.spans, func(span *spans.Span) bool { return span.GetName() != "weir proxy" }))
		receiver.mu.Unlock()
		if sampled > most || (sampled > 0) != trusted {
			t.Errorf("trusted %v: %d of %d requests were sampled, want at most %d", trusted, sampled, requests, most)
		}
	}
}

func TestTracingIsOnOnlyWhenTheVariablesAskForIt(t *testing.T) {
	endpoint := "OTEL_EXPORTER_OTLP_ENDPOINT=http://" + testenv.FreeAddress(t)
	for variables, want := range map[string]bool{
		"OTEL_SERVICE_NAME=weir":                            false,
		endpoint:                                            true,
		endpoint + " OTEL_TRACES_EXPORTER=OTLP":             true,
		endpoint + " OTEL_TRACES_EXPORTER=none":             false,
		endpoint + " OTEL_TRACES_EXPORTER=zipkin":           false,
		endpoint + " OTEL_SDK_DISABLED=True":                false,
		endpoint + " OTEL_EXPORTER_OTLP_PROTOCOL=http/json": false,
	} {
		t.Run("", func(t *testing.T) {
			for variable := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			defer otlp.Start(t.Context(), zap.NewNop())()
			if trace.IsOn() != want {
				t.Errorf("with %s, tracing is on: %v", variables, !want)
			}
		})
	}
}
