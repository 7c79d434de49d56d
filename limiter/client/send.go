package client

import (
	"context"
	"sync"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

// sender exchanges a batch for its replies.
type sender struct{ nc *nats.Conn }

// send gives each check its reply. Weir charges nothing for a batch that it finds too large, so such a
// batch is sent again in halves.
func (s *sender) send(ctx context.Context, checks []*pendingCheck) {
	var err error
	switch len(checks) {
	case 0:
	case 1:
		err = s.sendAlone(ctx, checks[0])
	default:
		err = s.sendTogether(ctx, checks)
	}
	if len(checks) > 1 && hasCode(err, subjects.TooLarge) {
		var secondHalf sync.WaitGroup
		secondHalf.Go(func() { s.send(ctx, checks[len(checks)/2:]) })
		s.send(ctx, checks[:len(checks)/2])
		secondHalf.Wait()
		return
	}
	for _, check := range checks {
		check.reply.set(&check.decoded, err)
	}
}

func (s *sender) sendAlone(ctx context.Context, check *pendingCheck) error {
	request := appendAsJSON(make([]byte, 0, usualCheckBytes), check.request)
	reply, err := exchange(ctx, s.nc, subjects.CheckSubject, request, trace.Header(check.ctx))
	if err != nil {
		return err
	}
	return decodeReply(reply, &check.decoded)
}

func (s *sender) sendTogether(ctx context.Context, checks []*pendingCheck) error {
	header := trace.BatchHeader(len(checks), func(i int) context.Context { return checks[i].ctx })
	reply, err := exchange(ctx, s.nc, subjects.BatchSubject, compactList(checks), header)
	if err != nil {
		return err
	}
	return decodeReplies(reply, checks)
}

func compactList(checks []*pendingCheck) []byte {
	size := 1
	for _, check := range checks {
		size += len(check.request) + compact.MaxPartOverhead
	}
	list := compact.StartList(make([]byte, 0, size))
	for _, check := range checks {
		list = compact.AppendPart(list, check.request)
	}
	return list
}
