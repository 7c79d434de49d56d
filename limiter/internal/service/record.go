package service

import (
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
)

// recordedPartBytes keeps each part of a recording small, since replies to callers share its connection.
const recordedPartBytes = 64 << 10

// serveRecorder sends a recorder what was recorded for it. Its reply subject tells it from other recorders.
func (s *service) serveRecorder(msg *nats.Msg) {
	if msg.Reply == "" {
		return
	}
	request, err := rpc.Decode[admin.Record](msg.Data)
	if err != nil {
		rpc.Reply(msg, nil, err)
		return
	}
	partBytes := min(recordedPartBytes, int(s.NATS.MaxPayload()/2))
	s.recordings.Fetch(msg.Reply, request.Stop, partBytes, func(part admin.Recorded) {
		part.Replica = s.Replica
		rpc.Reply(msg, part, nil)
	})
}
