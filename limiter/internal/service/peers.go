package service

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Each replica keeps some state of its own: the counters that it uses while Redis fails, and the
// refusals that it remembers. A request that concerns such state is passed on to the other replicas
// here. A settlement or a void is told to all of them. A reset is sent to each by name, and answered.
const (
	peerSettle = "settle"
	peerVoid   = "void"
	peerTurns  = "turns"
	peerReset  = rpc.InternalPrefix + "peer.reset."
)

// billedHeader marks a settlement that its sender has put on the bill.
const billedHeader = "Weir-Billed"

func (s *service) subscribePeers(add func(*nats.Subscription, error)) {
	add(s.peers(peerSettle).Listen(func(msg *nats.Msg) { s.settleLocally(pipeline.Settle, msg) }))
	add(s.peers(peerVoid).Listen(func(msg *nats.Msg) { s.settleLocally(pipeline.Void, msg) }))
	add(s.peers(peerTurns).Listen(s.hearTurns))
	add(rpc.Handle(s.NATS, peerKeys+subjects.Escape(s.Replica), s.catchUpWithKeys))
	add(rpc.Handle(s.NATS, peerReset+subjects.Escape(s.Replica), func(ctx context.Context, r admin.Reset) (struct{}, error) {
		_, _, err := s.resetCounters(ctx, r, true)
		return struct{}{}, err
	}))
}

// keepTellingTurns lets the other replicas know where each queue of turns ends, in case Redis goes or returns.
func (s *service) keepTellingTurns(ctx context.Context) {
	const pause, turnsPerMessage = 10 * time.Millisecond, 1024
	for retry.Sleep(ctx, pause) == nil {
		select {
		case <-ctx.Done():
		case <-s.Engine.Backlogs.News():
		}
		for turns := range slices.Chunk(s.Engine.Backlogs.TakeNews(s.Engine.Now()), turnsPerMessage) {
			text, _ := json.Marshal(turns) // Plain fields always encode.
			s.peers(peerTurns).Tell(text)
		}
	}
}

func (s *service) hearTurns(msg *nats.Msg) {
	var turns []engine.LastTurn
	if json.Unmarshal(msg.Data, &turns) == nil {
		s.Engine.Backlogs.Hear(turns, s.Engine.Now())
	}
}

// settleLocally bypasses the pipeline, since the replica that was asked has told its observers.
func (s *service) settleLocally(kind pipeline.Kind, msg *nats.Msg) {
	if task, err := pipeline.PlanTask(s.Engine, kind, msg.Data); err == nil {
		s.Engine.RunLocally(context.Background(), []*engine.Task{task})
		s.Meter.SettledElsewhere(task, msg.Header.Get(billedHeader) != "")
	}
}

func (s *service) peers(topic string) rpc.Peers { return rpc.NewPeers(s.NATS, topic, s.Replica) }

func (s *service) tellPeers(topic string, text []byte) { s.publish(s.peers(topic).Subject(), text) }

// settlementForwarder passes on each settlement or void whose check Redis does not know. Another
// replica may have admitted that check during an outage, and charged it to its own counters.
type settlementForwarder struct{ service *service }

func (f settlementForwarder) Observe(outcome *pipeline.Outcome) {
	switch task := outcome.Task; {
	case task == nil || !task.MayBeChargedElsewhere():
	case task.Kind == store.Void:
		f.service.tellPeers(peerVoid, outcome.Text)
	case task.Degraded:
		billed := &nats.Msg{Subject: f.service.peers(peerSettle).Subject(), Header: nats.Header{billedHeader: {"true"}}, Data: outcome.Text}
		_ = f.service.NATS.PublishMsg(billed) // The reply that follows reports a connection that fails.
	default:
		f.service.tellPeers(peerSettle, outcome.Text)
	}
}
