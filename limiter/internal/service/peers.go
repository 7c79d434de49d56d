package service

import (
	"context"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// Replicas pass on what concerns the counters and refusals that each keeps for itself. The last
// token of the subject names the sender, which has done its own part already.
const (
	peerSettle = rpc.InternalPrefix + "peer.settle."
	peerVoid   = rpc.InternalPrefix + "peer.void."
	peerReset  = rpc.InternalPrefix + "peer.reset."
)

func (s *service) subscribePeers(add func(*nats.Subscription, error)) {
	listen := func(prefix string, handle func([]byte)) {
		own := s.peerSubject(prefix)
		add(s.NATS.Subscribe(prefix+"*", func(msg *nats.Msg) {
			if msg.Subject != own {
				handle(msg.Data)
			}
		}))
	}
	settleLocally := func(it item) {
		if it.err == nil {
			s.Engine.RunLocally(context.Background(), []*engine.Task{it.task})
		}
	}
	listen(peerSettle, func(text []byte) { settleLocally(s.planSettle(text)) })
	listen(peerVoid, func(text []byte) { settleLocally(s.planVoid(text)) })
	listen(peerReset, func(text []byte) {
		request, err := rpc.Decode[limiteradmin.Reset](text)
		if err == nil {
			_, _, err = s.resetCounters(context.Background(), request, true)
		}
		if err != nil {
			s.Logger.Warn("cannot follow another replica's reset", zap.Error(err))
		}
	})
}

func (s *service) peerSubject(prefix string) string { return prefix + subjects.Escape(s.replica) }

func (s *service) tellPeers(prefix string, text []byte) {
	if err := s.NATS.Publish(s.peerSubject(prefix), text); err != nil {
		s.sampled.Warn("cannot tell the other replicas", zap.Error(err))
	}
}

func (s *service) afterSettling(msg *nats.Msg, task *engine.Task) {
	if task.Refunds() {
		s.refusals.refunded(task)
	}
	if task.MissedStore() && task.Kind == store.Void {
		s.tellPeers(peerVoid, msg.Data)
	} else if task.MissedStore() {
		s.tellPeers(peerSettle, msg.Data)
	}
}
