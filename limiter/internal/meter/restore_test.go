package meter

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
)

// lossyStore is a shared store in which a test says what is lost.
type lossyStore struct {
	store.Shared
	condition store.Condition
}

func (s *lossyStore) Inspect(context.Context, int) (store.Condition, error) { return s.condition, nil }

func TestAShortfallIsBelievedOnceItHoldsStill(t *testing.T) {
	for name, test := range map[string]struct{ seen, want []int64 }{
		"a counter at rest":          {[]int64{900, 900}, []int64{0, 900}},
		"a refund not yet published": {[]int64{39_900, 0}, []int64{0, 0}},
		"a counter that never stops": {[]int64{890, 40_800, 880, 895, 885}, []int64{0, 0, 0, 0, 880}},
	} {
		run, got := &restoreRun{}, []int64{}
		for i, amount := range test.seen {
			run.pass, run.unsure, run.stillUnsure = i+1, run.stillUnsure, map[string]shortfall{}
			got = append(got, run.weigh("counter", amount))
		}
		if !slices.Equal(got, test.want) || len(run.stillUnsure) > 0 {
			t.Errorf("%s: added %v, and is unsure of %v", name, got, run.stillUnsure)
		}
	}
}

func TestARestoreAddsWhatIsLackingOnceAndStopsIfTheStoreIsLostAgain(t *testing.T) {
	f := newFixture(t, "rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 100/month, meter: true}]", usualTableBounds)
	shared := new(lossyStore)
	f.markers = &markers{shared: shared, partitions: 1}
	lose := func(incident string) {
		f.store.Store, shared.condition = memstore.New(1000), store.Condition{Damage: store.Emptied, Incident: incident}
	}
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
	begin := func() *restoreRun {
		run, err := f.beginRestore(t.Context(), conditions{0: shared.condition})
		testenv.Must(t, err)
		return run
	}
	restore := func(run *restoreRun) error {
		_, err := f.restoreQuotas(t.Context(), f.quotasToRestore(history, run), run)
		return err
	}

	spend(30)
	lose("first")
	interrupted := begin()
	spend(5)
	lose("second")
	spend(2)
	if err := restore(interrupted); !errors.Is(err, errDamagedAgain) {
		t.Fatalf("got %v", err)
	}
	f.clock.Advance(time.Second)
	first, second := begin(), begin()
	testenv.Must(t, errors.Join(restore(first), restore(second)))
	if used := f.run(pipeline.Peek, call, 1).Usage()[0].Used; used != 37 {
		t.Errorf("the counter holds %d", used)
	}
}
