package streams

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/policy"
)

const (
	// MinBudget is the smallest budget in which every stream holds a message of the largest size.
	MinBudget = 128 << 20
	// usualQueuesBytes is the weight of all the queues together, beside the sizes of the other streams.
	usualQueuesBytes = 3 * pendingBytes
	// smallStreamBytes is the size below which a stream is shrunk only by the smallest budgets.
	smallStreamBytes = 16 << 20
)

// Budget is what all of Weir's streams may reserve together, for one copy of each.
//
// Roles run in different processes, and may not look at each other's streams. So the share of a stream
// with a fixed name follows from Bytes alone. The queues of the policy divide the rest.
type Budget struct {
	// Bytes is at least [MinBudget], or 0 for no budget.
	Bytes int64
	// Policy returns the policy in force.
	Policy func() *policy.Policy
}

// sizeFor returns the size with which to create a stream that asks for usual.
func sizeFor(ctx context.Context, js jetstream.JetStream, name string, usual int64) (int64, error) {
	b := budgetOf(js)
	switch {
	case b.Bytes == 0 || usual <= 0:
		return usual, nil
	case !isOfQueue(name):
		return b.share(usual), nil
	}
	existing, err := queueReservations(ctx, js)
	if err != nil {
		return 0, err
	}
	if size, exists := existing[name]; exists {
		return size, nil // Another replica has just created it.
	}
	size := b.queueShare(usual, existing)
	if size < minQueueBytes {
		return 0, errors.New("--storage has no room left for another queue; raise it, or delete the stream of a queue that is gone")
	}
	return size, nil
}

// minQueueBytes is the least that holds a webhook of the largest size.
const minQueueBytes = 1 << 20

// SizeOf says what a stream would reserve if it were created now, given the sizes of those that exist.
func (b Budget) SizeOf(stream Known, existing map[string]int64) int64 {
	switch {
	case b.Bytes == 0 || stream.MaxBytes == 0:
		return stream.MaxBytes
	case isOfQueue(stream.Name):
		return b.queueShare(stream.MaxBytes, existing)
	}
	return b.share(stream.MaxBytes)
}

func isOfQueue(name string) bool {
	return strings.HasPrefix(name, pendingPrefix) || strings.HasPrefix(name, keptPrefix)
}

// usualSizes lists the size of every stream with a fixed name, whether or not the policy needs it yet.
func usualSizes() (sizes []int64) {
	for _, stream := range slices.Concat(fixed, metered, []Known{Cooldowns}) {
		sizes = append(sizes, cmp.Or(stream.MaxBytes, fallbackMaxBytes))
	}
	return sizes
}

// share gives every stream the same small floor, and divides what is left in proportion. It never
// makes a stream larger than usual.
func (b Budget) share(usual int64) int64 {
	floor := min(smallStreamBytes, b.Bytes/64)
	left, weights := b.Bytes, int64(usualQueuesBytes)
	for _, size := range usualSizes() {
		left, weights = left-floor, weights+size-floor
	}
	return min(usual, floor+int64(float64(usual-floor)*float64(left)/float64(weights)))
}

// queueShare divides what the queues have left between the streams that the policy still lacks. It
// keeps back as much as one more queue would get, for queues that are added later.
func (b Budget) queueShare(usual int64, existing map[string]int64) int64 {
	left := b.Bytes
	for _, size := range usualSizes() {
		left -= b.share(size)
	}
	for name, size := range existing {
		if isOfQueue(name) {
			left -= size
		}
	}
	var lacking int64
	for _, stream := range ofQueues(b.Policy()) {
		if _, exists := existing[stream.Name]; !exists {
			lacking += stream.MaxBytes
		}
	}
	weights := max(lacking, usual) + pendingBytes
	return min(usual, int64(float64(max(left, 0))*float64(usual)/float64(weights)))
}

// queueReservations returns the size of each stream of a queue, including queues that have left the policy.
func queueReservations(ctx context.Context, js jetstream.JetStream) (map[string]int64, error) {
	sizes := map[string]int64{}
	names := js.StreamNames(ctx)
	for name := range names.Name() {
		if isOfQueue(name) {
			sizes[name] = 0
		}
	}
	if err := names.Err(); err != nil {
		return nil, fmt.Errorf("list the streams: %w", err)
	}
	for name := range sizes {
		stream, err := js.Stream(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("read the size of %s: %w", name, err)
		}
		sizes[name] = max(0, stream.CachedInfo().Config.MaxBytes)
	}
	return sizes, nil
}
