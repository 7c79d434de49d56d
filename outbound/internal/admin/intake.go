package admin

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

// This file answers webhook.send: it validates a webhook, stores it, and only then replies.

// maxWrites is how many webhooks may wait for JetStream at once. Their bodies come to at most 64 MiB.
const maxWrites = 256

// Intake accepts webhooks. Every field is required.
type Intake struct {
	NATS    *nats.Conn
	Queues  *queue.Queues
	Policy  *policy.Source
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Start begins to accept webhooks. They are stored in the order in which this worker receives them, even if the
// sender does not wait for replies. The returned function answers what has been received, and stops.
func (s *Intake) Start() (stop func(), err error) {
	received := promauto.With(s.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_webhook_received_total", Help: "Requests to send a webhook, by their answer.",
	}, []string{"result"})
	reply := func(msg *nats.Msg, span oteltrace.Span, queued subjects.Queued, err error) {
		result := "queued"
		if err != nil {
			result = string(rpc.ErrorCode(err))
		} else if queued.Duplicate {
			result = "duplicate"
		}
		received.WithLabelValues(result).Inc()
		trace.End(span, err)
		rpc.Reply(msg, queued, err)
	}
	return rpc.Serve(s.NATS, s.Queues.Client.Heartbeat.Announce, subjects.WebhookSendSubject, maxWrites, func(ctx context.Context, msg *nats.Msg) func() {
		ctx, span := trace.Serve(ctx, msg)
		p := s.Policy.Current()
		hook, err := parse(msg.Data, p)
		if err != nil {
			return func() { reply(msg, span, subjects.Queued{}, err) }
		}
		hook.Accepted = s.Now().UTC().Truncate(time.Millisecond)
		hook.Traceparent = trace.ParentOf(ctx)
		senderChoseID := hook.ID != ""
		if !senderChoseID {
			hook.ID = "msg_" + nuid.Next()
		}
		awaitStored := s.Queues.Add(ctx, p.Outbound.Queues[hook.Queue], hook, senderChoseID)
		return func() {
			duplicate, err := awaitStored(ctx)
			reply(msg, span, subjects.Queued{ID: hook.ID, Duplicate: duplicate}, err)
		}
	})
}
