package meter

import (
	"errors"
	"testing"
	"time"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/pipeline"
)

func TestARestoreAddsWhatIsLackingOnceAndStopsIfTheStoreIsLostAgain(t *testing.T) {
	f := newFixture(t, "rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 100/month, meter: true}]", usualTableBounds)
	f.markers = &markers{engine: f.Engine}
	const call = `{"resource":"x","tenant":"t","cost":%d}`
	var history []metering.Record
	spend := func(cost int) {
		f.run(pipeline.Check, call, cost)
		if part := f.table.take()[0]; history == nil {
			history = append(history, *part)
		} else {
			history[0].Add(part)
		}
	}
	begin := func() restoreRun {
		run, err := f.markers.beginRestore(t.Context(), []int{0})
		testenv.Must(t, err)
		return run
	}
	restore := func(run restoreRun) error {
		_, err := f.restoreQuotas(t.Context(), f.quotasToRestore(history, run.partitions), run)
		return err
	}

	spend(30)
	f.store.Store = memstore.New(1000)
	interrupted := begin()
	spend(5)
	f.store.Store = memstore.New(1000)
	spend(2)
	if err := restore(interrupted); !errors.Is(err, errLostAgain) {
		t.Fatalf("got %v", err)
	}
	f.clock.Advance(time.Second)
	first, second := begin(), begin()
	testenv.Must(t, errors.Join(restore(first), restore(second)))
	if used := f.run(pipeline.Peek, call, 1).Usage()[0].Used; used != 37 {
		t.Errorf("the counter holds %d", used)
	}
}
