package memstore_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/limiter/internal/storetest"
)

func open(t *testing.T, dir string) (*memstore.Store, *memstore.Disk) {
	t.Helper()
	s := memstore.New(1e6)
	disk, err := memstore.OpenDisk(s, dir, testenv.Epoch)
	if !errors.Is(err, memstore.ErrDamaged) {
		testenv.Must(t, err)
	}
	return s, disk
}

// afterKill returns what a process would start with if the file had these bytes.
func afterKill(t *testing.T, file []byte) *memstore.Store {
	dir := t.TempDir()
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "1.v1"), file, 0o600))
	s, disk := open(t, dir)
	t.Cleanup(func() { disk.Close() })
	return s
}

func read(t *testing.T, dir string) []byte {
	file, err := os.ReadFile(filepath.Join(dir, "1.v1"))
	testenv.Must(t, err)
	return file
}

func used(t *testing.T, s *memstore.Store, key string) int64 {
	op := spend(key, "", 1, month, false)
	op.Kind = store.Peek
	return run(t, s, op).Usage[0].Used
}

// restartingStore saves now and then, and stops and starts again less often.
type restartingStore struct {
	*memstore.Store
	t       *testing.T
	dir     string
	disk    *memstore.Disk
	batches int
}

func (k *restartingStore) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if k.batches++; k.batches%5 == 0 {
		testenv.Must(k.t, k.disk.Save(nil))
	}
	if k.batches%20 == 0 {
		testenv.Must(k.t, k.disk.Close())
		k.Store, k.disk = open(k.t, k.dir)
	}
	return k.Store.Apply(ctx, at, ops)
}

func TestAStoreThatRestartsAgreesWithOneThatDoesNot(t *testing.T) {
	k := &restartingStore{t: t, dir: t.TempDir()}
	k.Store, k.disk = open(t, k.dir)
	storetest.Agree(t, memstore.New(1e6), k, 3)
	testenv.Must(t, k.disk.Close())
}

func TestAFileCutShortAnywhereHasWholeChecks(t *testing.T) {
	dir := t.TempDir()
	s, disk := open(t, dir)
	defer disk.Close()
	for i := range 3 {
		run(t, s, spend("a", strconv.Itoa(i), 1, month, true))
		testenv.Must(t, disk.Save(nil))
	}
	file, seen := read(t, dir), map[int64]bool{}
	for cut := len(file); cut >= 0; cut -= 13 {
		s := afterKill(t, file[:cut])
		count := used(t, s, "a")
		seen[count] = true
		for i := range 3 {
			if got := run(t, s, spend("a", strconv.Itoa(i), 1, month, true)).Duplicate; got != (int64(i) < count) {
				t.Fatalf("with %d bytes the count is %d, and check %d is a duplicate: %v", cut, count, i, got)
			}
		}
	}
	if len(seen) != 4 {
		t.Errorf("the counts were %v", seen)
	}
}

func TestTheFileGrowsWithTheStoreAndNotWithItsUse(t *testing.T) {
	dir := t.TempDir()
	s, disk := open(t, dir)
	defer disk.Close()
	const keys, rounds = 5000, 25
	shrank, size := false, 0
	for range rounds {
		for i := range keys {
			run(t, s, spend(strconv.Itoa(i), "", 1, month, false))
		}
		testenv.Must(t, disk.Save(nil))
		next := len(read(t, dir))
		shrank, size = shrank || next < size, next
	}
	if s := afterKill(t, read(t, dir)); !shrank || s.Stats().Size != keys || used(t, s, "7") != rounds {
		t.Errorf("shrank: %v; holds %d counters, one of them at %d", shrank, s.Stats().Size, used(t, s, "7"))
	}
}

func TestAFailedSaveIsMadeUpFor(t *testing.T) {
	dir := t.TempDir()
	s, disk := open(t, dir)
	defer disk.Close()
	obstacle := filepath.Join(dir, "1.v1.new")
	testenv.Must(t, os.Mkdir(obstacle, 0o700))
	run(t, s, spend("a", "", 7, month, false))
	if disk.Save(nil) == nil {
		t.Fatal("the failure was not reported")
	}
	testenv.Must(t, os.Remove(obstacle))
	testenv.Must(t, disk.Save(nil))
	if got := used(t, afterKill(t, read(t, dir)), "a"); got != 7 {
		t.Errorf("the count is %d", got)
	}
}

func TestBillsAreSavedAsAQueue(t *testing.T) {
	dir := t.TempDir()
	for _, run := range [][]string{{"a", "a b", "b c d"}, {"c d e"}, {"c d e", "f", ""}, {"g"}} {
		_, disk := open(t, dir)
		var bills [][]byte
		for _, queue := range run {
			bills = bytes.Fields([]byte(queue))
			testenv.Must(t, disk.Save(bills))
		}
		testenv.Must(t, disk.Close())
		_, disk = open(t, dir)
		if got := disk.Bills(); !slices.EqualFunc(got, bills, bytes.Equal) {
			t.Errorf("after %q the bills are %q", run, got)
		}
		testenv.Must(t, disk.Close())
	}
}

func TestProcessesInOneFolderKeepTheirOwnCounts(t *testing.T) {
	dir := t.TempDir()
	for round := range int64(2) {
		first, firstDisk := open(t, dir)
		second, secondDisk := open(t, dir)
		run(t, first, spend("a", "", 1, month, false))
		run(t, second, spend("a", "", 10, month, false))
		if a, b := used(t, first, "a"), used(t, second, "a"); a != round+1 || b != 10*a {
			t.Errorf("round %d: the counts are %d and %d", round, a, b)
		}
		testenv.Must(t, errors.Join(firstDisk.Close(), secondDisk.Close()))
	}
}

// testdata/1.v1 was written after these operations, and must never be written again.
func TestOpensTheFirstFormat(t *testing.T) {
	log, blocked, lease := spend("log", "", 3, month, false), spend("blocked", "", 600, month, false), spend("lease", "id", 1, month, false)
	log.Gates[0].Algorithm, blocked.Gates[0].BlockMS = store.SlidingLog, 2*month.Milliseconds()
	lease.Kind, lease.Gates[0].Algorithm = store.Acquire, store.Leases
	ops := []store.Op{spend("a", "open", 5, month, true), log, blocked, blocked, lease}
	want := memstore.New(100)
	want.Apply(t.Context(), testenv.Epoch, ops)
	got := afterKill(t, read(t, "testdata"))
	settle := spend("a", "open", 2, month, true)
	settle.Kind, log.Gates[0].Amount = store.Settle, 999
	for _, op := range append(ops, settle) {
		a, b := run(t, got, op), run(t, want, op)
		for _, result := range []*store.Result{&a, &b} { // Generations are random.
			result.Charges, result.Usage[0].Generation, result.Usage[0].Charge.Generation = nil, 0, 0
		}
		if !reflect.DeepEqual(a, b) {
			t.Errorf("%s: got %+v, want %+v", op.Gates[0].Key, a, b)
		}
	}
}
