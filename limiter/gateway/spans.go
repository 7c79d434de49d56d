package gateway

import (
	"context"
	"net/http"

	oteltrace "go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/weir/weir/internal/trace"
)

// withSpans gives a span to each request that has a traceparent. The limiter's spans, and those of the
// app behind the proxy, become its children. While tracing is off, it returns the handler as it is.
func withSpans(name string, handler http.Handler) http.Handler {
	if !trace.IsOn() {
		return handler
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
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
	if len(parents) == 0 {
		return handler(ctx, request)
	}
	ctx, span := trace.Continue(ctx, parents[0], "weir envoy", oteltrace.WithSpanKind(oteltrace.SpanKindServer))
	reply, err := handler(ctx, request)
	trace.End(span, err)
	return reply, err
}
