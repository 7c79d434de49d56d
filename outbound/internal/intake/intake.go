// Package intake answers webhook.send: it validates a webhook, stores it, and only then replies.
package intake

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nuid"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/inflow"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

// maxWrites wait for JetStream at once: at most 64 MiB of bodies.
const maxWrites = 256

// Config is what [Start] needs. Every field is required.
type Config struct {
	NATS    *nats.Conn
	Queues  *queue.Queues
	Policy  *policy.Source
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Start begins to accept webhooks. They are stored in the order in which this worker receives them,
// even if the sender does not wait for replies. Stop answers what has been received.
func Start(cfg Config) (stop func(), err error) {
	received := promauto.With(cfg.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_webhook_received_total", Help: "Requests to send a webhook, by their answer.",
	}, []string{"result"})
	reply := func(msg *nats.Msg, queued subjects.Queued, err error) {
		result := "queued"
		if err != nil {
			result = string(inflow.Code(err))
		} else if queued.Duplicate {
			result = "duplicate"
		}
		received.WithLabelValues(result).Inc()
		rpc.Reply(msg, queued, err)
	}
	return inflow.Serve(cfg.NATS, subjects.WebhookSendSubject, maxWrites, func(ctx context.Context, msg *nats.Msg) func() {
		p := cfg.Policy.Current()
		m, err := parse(msg.Data, p)
		if err != nil {
			return func() { reply(msg, subjects.Queued{}, err) }
		}
		chosen := m.ID != ""
		if m.Accepted = cfg.Now().UTC().Truncate(time.Millisecond); !chosen {
			m.ID = "msg_" + nuid.Next()
		}
		added := cfg.Queues.Add(ctx, p.Outbound.Queues[m.Queue], m, chosen)
		return func() {
			duplicate, err := added(ctx)
			reply(msg, subjects.Queued{ID: m.ID, Duplicate: duplicate}, err)
		}
	})
}
