package meter

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"

	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// What must be done once for a counter, whichever replica does it, is given an id as a check is. Its receipt
// is saved atomically, and is lost together with the counter.

// receiptID returns an id that no check's can be equal to, since those have no colon.
func receiptID(name string) string {
	sum := sha256.Sum256([]byte(name))
	return "usage:" + base64.RawURLEncoding.EncodeToString(sum[:12])
}

// placeReceipt gives the operation the first id made from the name that puts it in the given partition.
func placeReceipt(s store.Store, op *store.Op, name string, partition int) {
	// With 64 partitions, one name in 10^27 needs more tries than this.
	const maxTries = 4096
	for try := range maxTries {
		op.ID = receiptID(name + "/" + strconv.Itoa(try))
		if s.PartitionOf(op) == partition {
			return
		}
	}
}

// apply runs operations on the store, and returns the first error that any met.
func apply(ctx context.Context, e *engine.Engine, ops []store.Op) ([]store.Result, error) {
	if len(ops) == 0 {
		return nil, nil
	}
	results := e.Store.Apply(ctx, e.StoreTime(), ops)
	for _, result := range results {
		if result.Err != nil {
			return results, fmt.Errorf("the store: %w", result.Err)
		}
	}
	return results, nil
}

// markers tells which partitions of the store lack counts.
type markers struct {
	// shared is nil for a store in memory, which lacks counts only when its process has just started.
	shared         store.Shared
	partitions     int
	memoryRestored atomic.Bool
}

// conditions holds the condition of some partitions, by their numbers.
type conditions map[int]store.Condition

func (m *markers) inspect(ctx context.Context, partition int) (store.Condition, error) {
	switch {
	case m.shared != nil:
		return m.shared.Inspect(ctx, partition)
	case m.memoryRestored.Load():
		return store.Condition{Damage: store.Whole}, nil
	}
	return store.Condition{Damage: store.Emptied}, nil
}

// damaged returns the partitions that answer and are not whole. Its error is that of those which do not answer.
func (m *markers) damaged(ctx context.Context) (damaged conditions, failures error) {
	damaged = conditions{}
	for partition := range m.partitions {
		if condition, err := m.inspect(ctx, partition); err != nil {
			failures = errors.Join(failures, err)
		} else if condition.Damage != store.Whole {
			damaged[partition] = condition
		}
	}
	return damaged, failures
}

var errDamagedAgain = errors.New("the store lost counts again during the restore")

// confirm fails if a partition has been damaged again. What has been read of the history may then be too little.
func (m *markers) confirm(ctx context.Context, damaged conditions) error {
	for partition, before := range damaged {
		if condition, err := m.inspect(ctx, partition); err != nil {
			return err
		} else if condition.Incident != before.Incident {
			return errDamagedAgain
		}
	}
	return nil
}

func (m *markers) markWhole(ctx context.Context, damaged conditions) (failures error) {
	if m.shared == nil {
		m.memoryRestored.Store(true)
		return nil
	}
	for partition, condition := range damaged {
		failures = errors.Join(failures, m.shared.MarkWhole(ctx, partition, condition))
	}
	return failures
}
