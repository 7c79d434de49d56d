package client

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/subjects"
)

const (
	// batchesInFlight is how many batches may await replies before the next one is held back to grow.
	batchesInFlight = 3
	// A batch is held back for no more than the time-out divided by this.
	holdDivisor = 20
)

// batcher lets concurrent checks share a message. A check leaves at once if there is room in flight,
// and otherwise with all the others that arrive before a reply makes room.
//
// A batch that is full, or that slow replies have held back for a twentieth of the time-out, leaves
// regardless. So at most 1000 checks wait here, and never long enough to fail open because of it.
type batcher struct {
	nc      *nats.Conn
	timeout time.Duration

	mu       sync.Mutex
	open     *batch // the batch that new checks join
	inFlight int
}

// batch is checks that share a message, a deadline and a wake-up.
type batch struct {
	// ctx ends when every call is answered, or when the first to join has waited for the time-out.
	ctx    context.Context
	finish context.CancelFunc

	calls    []*call
	launched bool
	hold     *time.Timer
}

// call is one check on its way.
type call struct {
	ctx     context.Context
	request []byte
	outcome[*verdict]
}

// ask returns the reply to one encoded check.
func (b *batcher) ask(ctx context.Context, request []byte) (*verdict, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	own := &call{ctx: ctx, request: request}
	select {
	case <-b.join(own).ctx.Done():
		return own.get()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (b *batcher) join(c *call) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open == nil {
		b.open = new(batch)
		b.open.ctx, b.open.finish = context.WithTimeout(context.Background(), b.timeout)
	}
	joined := b.open
	joined.calls = append(joined.calls, c)
	switch {
	case len(joined.calls) == subjects.MaxBatch:
		b.open = nil
		b.launch(joined)
	case b.inFlight < batchesInFlight:
		b.launch(joined)
	case joined.hold == nil && !joined.launched:
		joined.hold = time.AfterFunc(b.timeout/holdDivisor, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.launch(joined)
		})
	}
	return joined
}

// launch starts a batch on its way, once. The caller holds mu.
func (b *batcher) launch(next *batch) {
	if next.launched {
		return
	}
	if next.hold != nil {
		next.hold.Stop()
	}
	next.launched = true
	b.inFlight++
	go b.fly(next)
}

func (b *batcher) fly(own *batch) {
	runtime.Gosched() // Callers that are ready to run get to join. With none, this returns at once.
	b.mu.Lock()
	if b.open == own {
		b.open = nil
	}
	b.mu.Unlock()

	b.send(own.ctx, slices.DeleteFunc(own.calls, func(c *call) bool { return c.ctx.Err() != nil }))

	b.mu.Lock()
	if b.inFlight--; b.open != nil && b.inFlight < batchesInFlight {
		b.launch(b.open)
	}
	b.mu.Unlock()
	own.finish()
}

// send answers the calls. A batch that is too large has charged nothing, so it is sent again in halves.
func (b *batcher) send(ctx context.Context, calls []*call) {
	if len(calls) <= 1 {
		for _, lone := range calls {
			lone.set(decode[*verdict](exchange(ctx, b.nc, subjects.CheckSubject, lone.request)))
		}
		return
	}
	reply, err := exchange(ctx, b.nc, subjects.BatchSubject, array(calls))
	if hasCode(err, subjects.TooLarge) {
		var other sync.WaitGroup
		other.Go(func() { b.send(ctx, calls[len(calls)/2:]) })
		b.send(ctx, calls[:len(calls)/2])
		other.Wait()
		return
	}
	verdicts, err := decodeInto(make([]verdict, 0, len(calls)), reply, err)
	if err == nil && len(verdicts) != len(calls) {
		err = errForeignReply
	}
	for i, c := range calls {
		if err != nil {
			c.set(nil, err)
		} else {
			c.set(&verdicts[i], nil)
		}
	}
}

func array(calls []*call) []byte {
	size := 1
	for _, c := range calls {
		size += len(c.request) + 1
	}
	data := append(make([]byte, 0, size), '[')
	for _, c := range calls {
		data = append(append(data, c.request...), ',')
	}
	data[size-1] = ']'
	return data
}
