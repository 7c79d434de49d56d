package trace

import (
	"context"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
)

var traced = nats.Header{HeaderName: {"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}}

// untracedWork is all that tracing adds to a check, in the client and in the limiter, while it is off.
func untracedWork(ctx context.Context, msg *nats.Msg) (isTraced bool) {
	return BatchHeader(1, func(int) context.Context { return ctx }) != nil || Receive(msg) != nil
}

func TestNothingIsAllocatedWhileTracingIsOff(t *testing.T) {
	msg := &nats.Msg{Header: traced}
	allocations := testing.AllocsPerRun(100, func() {
		if untracedWork(t.Context(), msg) {
			t.Fatal("the check is traced")
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkOff(b *testing.B) {
	ctx, msg := b.Context(), new(nats.Msg)
	for b.Loop() {
		untracedWork(ctx, msg)
	}
}

func TestARequestThatFitsOnlyWithoutItsTraceIsSent(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	_, err := nc.Subscribe("echo", func(msg *nats.Msg) { _ = msg.Respond([]byte(parentIn(msg.Header))) })
	testenv.Must(t, err)
	for size, want := range map[int64]string{1: traced.Get(HeaderName), nc.MaxPayload(): ""} {
		reply, err := Send(t.Context(), nc, "echo", make([]byte, size), traced)
		if err != nil || string(reply.Data) != want {
			t.Errorf("with %d bytes: %v, %v", size, reply, err)
		}
	}
}

func FuzzABatchsHeaderStaysWithinItsBound(f *testing.F) {
	f.Add("0=a,1=b,2=c,3=d")
	f.Add(",=,-1=,x")
	f.Fuzz(func(t *testing.T, list string) {
		if parents := parentsInBatch(nats.Header{"Weir-Traceparents": {list}}, 2); len(parents) > 2 {
			t.Errorf("%q gave %v", list, parents)
		}
	})
}
