package rpc

import (
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/subjects"
)

// Peers is one topic on which the replicas of a role tell each other things. Nothing is answered or sent again.
type Peers struct {
	nc *nats.Conn
	// prefix and a replica's name make the subject on which that replica speaks.
	prefix, own string
}

// NewPeers returns a replica's place in a topic, which is one token of a subject.
func NewPeers(nc *nats.Conn, topic, replica string) Peers {
	prefix := InternalPrefix + "peer." + topic + "."
	return Peers{nc: nc, prefix: prefix, own: prefix + subjects.Escape(replica)}
}

// Listen passes on what every other replica tells.
func (p Peers) Listen(hear nats.MsgHandler) (*nats.Subscription, error) {
	return p.nc.Subscribe(p.prefix+"*", func(msg *nats.Msg) {
		if msg.Subject != p.own {
			hear(msg)
		}
	})
}

// Subject is where this replica speaks, for a message that needs a header or must wait for NATS to come back.
func (p Peers) Subject() string { return p.own }

// Tell drops the text while NATS is away, since the connection would deliver it when it is stale.
func (p Peers) Tell(text []byte) {
	if p.nc.IsConnected() {
		_ = p.nc.Publish(p.own, text)
	}
}
