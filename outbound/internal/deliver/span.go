package deliver

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/outbound/internal/queue"
)

// sendInSpan makes an attempt within a span, if the webhook is part of a trace. The span names only the
// URL's host, since the rest may hold a secret.
func (d *Deliverer) sendInSpan(ctx context.Context, attempt Attempt, leaving func()) attemptResult {
	if !trace.IsOn() {
		return d.send(ctx, attempt, leaving)
	}
	hook := attempt.Webhook
	ctx, span := trace.Continue(ctx, parentOf(hook), "weir webhook attempt", oteltrace.WithSpanKind(oteltrace.SpanKindClient), oteltrace.WithAttributes(
		attribute.String("server.address", hook.Host()), attribute.String("weir.webhook.queue", hook.Queue),
		attribute.String("weir.webhook.id", hook.ID), attribute.Int("weir.webhook.attempt", hook.Attempts+1),
	))
	defer span.End()
	result := d.send(ctx, attempt, leaving)
	if result.status != 0 {
		span.SetAttributes(attribute.Int("http.response.status_code", result.status))
	}
	if result.failure != "" {
		span.SetStatus(codes.Error, result.failure)
	}
	return result
}

// parentOf returns the trace of the request that queued the webhook, or else one in the webhook's own headers.
func parentOf(hook *queue.Webhook) string {
	if hook.Traceparent != "" {
		return hook.Traceparent
	}
	for name, value := range hook.Headers {
		if strings.EqualFold(name, trace.HeaderName) {
			return value
		}
	}
	return ""
}
