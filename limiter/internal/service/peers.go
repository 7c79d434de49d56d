package service

import (
	"context"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Each replica keeps some state of its own: the counters that it uses while Redis fails, and the
// refusals that it remembers. A request that concerns such state is passed on to the other replicas
// on one of these subjects. For a settlement or a void, the last token names the sender, which ignores it.
// A reset is sent to each replica by name, and answered.
const (
	peerSettle = rpc.InternalPrefix + "peer.settle."
	peerVoid   = rpc.InternalPrefix + "peer.void."
	peerReset  = rpc.InternalPrefix + "peer.reset."
)

// billedHeader marks a settlement that its sender has put on the bill.
const billedHeader = "Weir-Billed"

func (s *service) subscribePeers(add func(*nats.Subscription, error)) {
	listen := func(prefix string, handle func(*nats.Msg)) {
		own := s.peerSubject(prefix)
		add(s.NATS.Subscribe(prefix+"*", func(msg *nats.Msg) {
			if msg.Subject != own {
				handle(msg)
			}
		}))
	}
	listen(peerSettle, func(msg *nats.Msg) { s.settleLocally(pipeline.Settle, msg) })
	listen(peerVoid, func(msg *nats.Msg) { s.settleLocally(pipeline.Void, msg) })
	add(rpc.Handle(s.NATS, s.peerSubject(peerReset), func(ctx context.Context, r admin.Reset) (struct{}, error) {
		_, _, err := s.resetCounters(ctx, r, true)
		return struct{}{}, err
	}))
}

// settleLocally bypasses the pipeline, since the replica that was asked has told its observers.
func (s *service) settleLocally(kind pipeline.Kind, msg *nats.Msg) {
	if task, err := pipeline.PlanTask(s.Engine, kind, msg.Data); err == nil {
		s.Engine.RunLocally(context.Background(), []*engine.Task{task})
		s.Meter.SettledElsewhere(task, msg.Header.Get(billedHeader) != "")
	}
}

func (s *service) peerSubject(prefix string) string { return prefix + subjects.Escape(s.Replica) }

func (s *service) tellPeers(prefix string, text []byte) { s.publish(s.peerSubject(prefix), text) }

// settlementForwarder passes on each settlement or void whose check Redis does not know. Another
// replica may have admitted that check during an outage, and charged it to its own counters.
type settlementForwarder struct{ service *service }

func (f settlementForwarder) Observe(outcome *pipeline.Outcome) {
	switch task := outcome.Task; {
	case task == nil || !task.MayBeChargedElsewhere():
	case task.Kind == store.Void:
		f.service.tellPeers(peerVoid, outcome.Text)
	case task.Degraded:
		billed := &nats.Msg{Subject: f.service.peerSubject(peerSettle), Header: nats.Header{billedHeader: {"true"}}, Data: outcome.Text}
		_ = f.service.NATS.PublishMsg(billed) // The reply that follows reports a connection that fails.
	default:
		f.service.tellPeers(peerSettle, outcome.Text)
	}
}
