package meter

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// What must be done once, whichever replica does it, is marked in the store by a receipt without charges.
// A receipt is saved atomically, is lost together with the counters, and needs no command that checks do not.

const (
	// restoredMarker is in each partition of the store whose counters are whole.
	restoredMarker = "restored"
	markerLifetime = 20 * 365 * 24 * time.Hour
)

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

// markers tells which partitions of the store have been lost since they were last restored.
type markers struct {
	engine *engine.Engine
	// memoryRestored is the marker of a store in memory, which could evict a receipt.
	memoryRestored atomic.Bool
}

func (m *markers) inMemory() bool { return m.engine.Store == m.engine.Local }

func (m *markers) ops(kind store.Kind, name string, lifetime time.Duration, partitions []int) []store.Op {
	ops := make([]store.Op, len(partitions))
	for i, partition := range partitions {
		ops[i] = store.Op{Kind: kind, KeepMS: lifetime.Milliseconds()}
		placeReceipt(m.engine.Store, &ops[i], name, partition)
	}
	return ops
}

// lost lists the partitions that answer and have no marker. Its error is that of one which does not answer.
func (m *markers) lost(ctx context.Context) ([]int, error) {
	if m.inMemory() {
		if m.memoryRestored.Load() {
			return nil, nil
		}
		return []int{0}, nil
	}
	all := make([]int, m.engine.Store.Partitions())
	for i := range all {
		all[i] = i
	}
	results, err := apply(ctx, m.engine, m.ops(store.Peek, restoredMarker, 0, all))
	return slices.DeleteFunc(all, func(i int) bool { return results[i].Err != nil || results[i].Duplicate }), err
}

// restoreRun is one attempt to restore some partitions.
type restoreRun struct {
	// name is that of a marker which no other run has. If it goes, the store has been lost again.
	name       string
	partitions []int
	began      metering.Stamp
}

func (m *markers) beginRestore(ctx context.Context, partitions []int) (restoreRun, error) {
	run := restoreRun{"restoring/" + rand.Text(), partitions, metering.StampAt(m.engine.Now().UnixMilli())}
	if m.inMemory() {
		return run, nil
	}
	results, err := apply(ctx, m.engine, m.ops(store.SaveReceipt, run.name, 24*time.Hour, partitions))
	run.began = metering.StampAt(results[0].Now)
	return run, err
}

var errLostAgain = errors.New("the store was lost again during the restore")

// confirm fails if a partition has been lost since the run began. What the run has read of the history
// would then be too little, and a counter takes only one restore.
func (m *markers) confirm(ctx context.Context, run restoreRun) error {
	if m.inMemory() {
		return nil
	}
	results, err := apply(ctx, m.engine, m.ops(store.Peek, run.name, 0, run.partitions))
	if err == nil && slices.ContainsFunc(results, func(result store.Result) bool { return !result.Duplicate }) {
		return errLostAgain
	}
	return err
}

// finishRestore marks the run's partitions as whole.
func (m *markers) finishRestore(ctx context.Context, run restoreRun) error {
	if m.inMemory() {
		m.memoryRestored.Store(true)
		return nil
	}
	if err := m.confirm(ctx, run); err != nil {
		return err
	}
	_, err := apply(ctx, m.engine, m.ops(store.SaveReceipt, restoredMarker, markerLifetime, run.partitions))
	return err
}
