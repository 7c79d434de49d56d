package alerts

import (
	"context"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/testenv"
)

// racedBucket answers each write as a replicated bucket does while another process's write is in flight.
type racedBucket struct{ jetstream.KeyValue }

var errWriteInFlight = &jetstream.APIError{Code: 400, ErrorCode: 10164, Description: "wrong last sequence"}

func (racedBucket) Update(context.Context, string, []byte, uint64) (uint64, error) {
	return 0, errWriteInFlight
}

func TestAConflictOnAReplicatedBucketIsALostRaceAndNoFailure(t *testing.T) {
	js, _ := jetstream.New(testenv.StartNATS(t).Connect())
	first, second := &leaderLease{js: js, replicas: 1, id: "first"}, &leaderLease{js: js, replicas: 1, id: "second"}
	testenv.Must(t, first.renewOrAcquire(t.Context()))
	testenv.Must(t, second.renewOrAcquire(t.Context()))
	second.unchangedSince = time.Now().Add(-takeOverAfter)
	testenv.Must(t, second.renewOrAcquire(t.Context()))

	first.bucket = racedBucket{first.bucket}
	if err := first.renewOrAcquire(t.Context()); err != nil || first.held || !second.held {
		t.Errorf("the first holds the lease: %v, and the second: %v; the error is %v", first.held, second.held, err)
	}
}
