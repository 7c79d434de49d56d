package client

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/subjects"
)

// compactPause is how long batches stay in JSON after a replica has refused a compact one. While old and
// new replicas run side by side, few batches then have to be sent twice.
const compactPause = time.Minute

// sender exchanges a batch for its replies, in the form that the replicas are known to read.
type sender struct {
	nc *nats.Conn

	mu sync.Mutex
	// compactOffered says that a replica has replied in the compact form, and none has refused it since.
	compactOffered   bool
	compactRefusedAt time.Time
}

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
	if s.mayUseCompact() {
		// A replica that does not know the form calls the batch a bad request, and charges nothing.
		if err := s.exchangeBatch(ctx, compactList(checks), header, checks); !hasCode(err, subjects.BadRequest) {
			return err
		}
		s.noteCompactRefused()
	}
	if header == nil {
		header = nats.Header{}
	}
	header.Set(compact.Header, compact.Version)
	return s.exchangeBatch(ctx, jsonArray(checks), header, checks)
}

func (s *sender) exchangeBatch(ctx context.Context, request []byte, header nats.Header, checks []*pendingCheck) error {
	reply, err := exchange(ctx, s.nc, subjects.BatchSubject, request, header)
	switch {
	case err != nil:
		return err
	case !compact.Is(reply):
		return decodeReplies(reply, checks)
	}
	s.noteCompactOffered()
	return decodeCompactReplies(reply, checks)
}

func (s *sender) mayUseCompact() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.compactOffered && time.Since(s.compactRefusedAt) > compactPause
}

func (s *sender) noteCompactOffered() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.compactOffered = true
}

func (s *sender) noteCompactRefused() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.compactOffered, s.compactRefusedAt = false, time.Now()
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

// jsonArray joins the requests of one or more checks.
func jsonArray(checks []*pendingCheck) []byte {
	data := append(make([]byte, 0, usualCheckBytes*len(checks)), '[')
	for _, check := range checks {
		data = append(appendAsJSON(data, check.request), ',')
	}
	data[len(data)-1] = ']' // This replaces the last comma.
	return data
}
