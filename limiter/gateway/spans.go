package gateway

import (
	"context"
	"net/http"
	"strings"

	oteltrace "go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/gateway/internal/listen"
)

// relayedTraces bounds, to 100 a second, the traces that are continued on another proxy's word. Proxies pass
// their clients' traceparent on, and a client that chooses the id can get past any sampler.
var relayedTraces = rate.NewLimiter(100, 100)

// followsRelayed says whether to continue a trace that a proxy has passed on.
func followsRelayed(parent string) bool { return trace.IsSampled(parent) && relayedTraces.Allow() }

// followsAtProxy never takes the word of a client of the proxy.
func (g *gateway) followsAtProxy(r *http.Request) bool {
	return g.current.Load().trusts(listen.Peer(r.RemoteAddr)) && followsRelayed(r.Header.Get(trace.HeaderName))
}

// followsAtAPI takes the word of the API's callers, which are the operator's own programs.
func followsAtAPI(r *http.Request) bool {
	return !strings.HasPrefix(r.URL.Path, "/v1/auth") || followsRelayed(r.Header.Get(trace.HeaderName))
}

// withSpans gives a span to each request whose traceparent it follows. The limiter's spans, and those of the
// app behind the proxy, become its children. While tracing is off, it returns the handler as it is.
func withSpans(name string, follows func(*http.Request) bool, handler http.Handler) http.Handler {
	if !trace.IsOn() {
		return handler
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !follows(r) {
			handler.ServeHTTP(w, r)
			return
		}
		ctx, span := trace.Continue(r.Context(), r.Header.Get(trace.HeaderName), name, oteltrace.WithSpanKind(oteltrace.SpanKindServer))
		defer span.End()
		if span.IsRecording() {
			r = r.WithContext(ctx)
			r.Header.Set(trace.HeaderName, trace.ParentOf(ctx))
		}
		handler.ServeHTTP(w, r)
	})
}

// withSpanOf returns ctx with the request's span, for work that outlives the request.
func withSpanOf(ctx context.Context, r *http.Request) context.Context {
	if span := oteltrace.SpanContextFromContext(r.Context()); span.IsValid() {
		return oteltrace.ContextWithSpanContext(ctx, span)
	}
	return ctx
}

// grpcSpans is [withSpans] for gRPC.
func grpcSpans(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	parents := metadata.ValueFromIncomingContext(ctx, trace.HeaderName)
	if len(parents) == 0 || !followsRelayed(parents[0]) {
		return handler(ctx, request)
	}
	ctx, span := trace.Continue(ctx, parents[0], "weir envoy", oteltrace.WithSpanKind(oteltrace.SpanKindServer))
	reply, err := handler(ctx, request)
	trace.End(span, err)
	return reply, err
}
