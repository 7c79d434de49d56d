// Package trace carries a caller's trace over NATS, in the header that W3C Trace Context defines, and lets
// the roles add spans to it. A request without a traceparent costs no span. Tracing is on or off for a
// whole process, as the OTEL_ variables that turn it on are.
//
// Callers' packages import it, so it uses only OpenTelemetry's API. The SDK is in the package otlp.
package trace

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	oteltrace "go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/weir/weir/subjects"
)

// tracer is nil while tracing is off.
var tracer atomic.Pointer[oteltrace.Tracer]

// Use turns tracing on, until the returned function is called. Call it before the roles start.
func Use(provider oteltrace.TracerProvider) (turnOff func()) {
	named := provider.Tracer("weir")
	tracer.Store(&named)
	return func() { tracer.Store(nil) }
}

// IsOn says whether spans are exported.
func IsOn() bool { return tracer.Load() != nil }

// Continue starts a span under a traceparent. If tracing is off, or the traceparent is empty or
// malformed, it returns ctx and a span that does nothing.
func Continue(ctx context.Context, parent, name string, options ...oteltrace.SpanStartOption) (context.Context, oteltrace.Span) {
	current := tracer.Load()
	if current == nil || parent == "" {
		return ctx, noop.Span{}
	}
	remote := propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{HeaderName: parent})
	if !oteltrace.SpanContextFromContext(remote).IsRemote() {
		return ctx, noop.Span{}
	}
	return (*current).Start(remote, name, options...)
}

// IsSampled says whether a traceparent is well formed, and its trace is being recorded.
func IsSampled(parent string) bool {
	remote := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{HeaderName: parent})
	return oteltrace.SpanContextFromContext(remote).IsSampled()
}

// Serve starts the span of a request that NATS has delivered. It is named for the subject.
func Serve(ctx context.Context, msg *nats.Msg) (context.Context, oteltrace.Span) {
	if !IsOn() {
		return ctx, noop.Span{}
	}
	return Continue(ctx, parentIn(msg.Header), msg.Subject, oteltrace.WithSpanKind(oteltrace.SpanKindServer))
}

// End ends a span, which has failed if there is an error.
func End(span oteltrace.Span, err error) {
	if err != nil && span.IsRecording() {
		span.SetStatus(codes.Error, err.Error())
	}
	span.End()
}

// Request is what the limiter keeps of a traced request until it knows the outcome.
type Request struct {
	subject  string
	received time.Time
	whole    string
	ofChecks map[int]string
}

// Receive returns nil if tracing is off, or the message carries no trace.
func Receive(msg *nats.Msg) *Request {
	if msg.Header == nil || !IsOn() {
		return nil
	}
	whole, ofChecks := parentIn(msg.Header), parentsInBatch(msg.Header, subjects.MaxBatch)
	if whole == "" && ofChecks == nil {
		return nil
	}
	return &Request{subject: msg.Subject, received: time.Now(), whole: whole, ofChecks: ofChecks}
}

// Span starts the span of one check or other operation of the request, from when that was received.
func (r *Request) Span(index int) oteltrace.Span {
	parent, hasOwn := r.ofChecks[index]
	if !hasOwn {
		parent = r.whole
	}
	name := r.subject
	if name == subjects.BatchSubject {
		name = subjects.CheckSubject // The caller cannot tell whether its check shared a message.
	}
	_, span := Continue(context.Background(), parent, name, oteltrace.WithSpanKind(oteltrace.SpanKindServer), oteltrace.WithTimestamp(r.received))
	return span
}
