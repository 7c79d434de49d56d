package client

import (
	"context"
	"sync"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

// sender exchanges a batch for its replies.
type sender struct {
	link
	// alone is the subject of a lone request, which goes as JSON, and together is that of a batch.
	alone, together string
}

// send gives each request its replies. Weir does nothing with a batch that it rejects as a whole, such as one
// that is too large, so such a batch is sent again in halves.
func (s *sender) send(ctx context.Context, requests []*pending) {
	var replies [][]byte
	var err error
	switch {
	case len(requests) == 0:
	case len(requests) == 1 && !compact.IsGroup(requests[0].text): // A group has no JSON.
		replies = make([][]byte, 1)
		replies[0], err = s.overNATS(ctx, s.alone, compact.AsJSON(requests[0].text), trace.Header(requests[0].ctx))
	default:
		replies, err = s.sendTogether(ctx, requests)
	}
	if len(requests) > 1 && (hasCode(err, subjects.TooLarge) || hasCode(err, subjects.BadRequest)) {
		var secondHalf sync.WaitGroup
		secondHalf.Go(func() { s.send(ctx, requests[len(requests)/2:]) })
		s.send(ctx, requests[:len(requests)/2])
		secondHalf.Wait()
		return
	}
	for _, request := range requests {
		var own [][]byte
		if err == nil {
			own, replies = replies[:request.size], replies[request.size:]
		}
		request.replies.set(own, err)
	}
}

func (s *sender) sendTogether(ctx context.Context, requests []*pending) ([][]byte, error) {
	bytes, expected := 1, 0
	for _, request := range requests {
		bytes, expected = bytes+len(request.text)+compact.MaxPartOverhead, expected+request.size
	}
	list := compact.StartList(make([]byte, 0, bytes))
	for _, request := range requests {
		list = compact.AppendPart(list, request.text)
	}
	header := trace.BatchHeader(len(requests), func(i int) context.Context { return requests[i].ctx })
	exchange := s.overNATS
	if s.isDirect(s.together) {
		exchange = s.directly
	}
	reply, err := exchange(ctx, s.together, list, header)
	if err != nil {
		return nil, err
	}
	replies, ok := compact.Parts(reply, expected+1)
	if !ok || len(replies) != expected {
		return nil, errNotFromWeir
	}
	return replies, nil
}
