package service

import (
	"strings"

	"go.opentelemetry.io/otel/attribute"

	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/internal/pipeline"
)

// spanRecorder is the observer that gives each outcome of a traced request a span. It names no user,
// token or address, because traces are read more widely than the audit log is.
type spanRecorder struct{}

func (spanRecorder) Observe(outcome *pipeline.Outcome) {
	if outcome.Trace == nil {
		return
	}
	span := outcome.Trace.Span(outcome.Index)
	if decision := outcome.Decision; decision != nil && span.IsRecording() {
		span.SetAttributes(
			attribute.String("weir.resource", strings.Clone(decision.Resource)),
			attribute.Bool("weir.allowed", decision.Allowed),
			attribute.Bool("weir.degraded", decision.Degraded),
		)
		if decision.Rule != "" {
			span.SetAttributes(attribute.String("weir.rule", decision.Rule), attribute.Int64("weir.remaining", decision.Remaining))
		}
		if !decision.Allowed {
			span.SetAttributes(attribute.String("weir.reason", string(decision.Reason)))
		}
	}
	trace.End(span, outcome.Err)
}
