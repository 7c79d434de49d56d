package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

func staged(stage subjects.Stage, id string, input, output int) string {
	return fmt.Sprintf(`{"resource": "ai", "user": "ada", "attrs": {"model": "m"}, "stage": %q, "id": %q,
		"units": {"input_tokens": %d, "output_tokens": %d}}`, stage, id, input, output)
}

func TestRoomTellsOpenReservationsFromWhatIsSpent(t *testing.T) {
	f := newFixture(t, `
prices: {m: {input: 1, output: 4}}
rules:
  - {name: spend, per: [user], unit: microusd, algorithm: sliding_log, limit: 4100/day, block: 1h}
  - {name: burst, per: [user], unit: tokens, algorithm: sliding_log, limit: 1000/30m}`)
	expect := func(text string, allowed bool, want subjects.Room) {
		t.Helper()
		task := f.check(text)
		if d := task.Decision(0); d.Allowed != allowed || task.IsTrial() == allowed || !cmp.Equal(d.Room, &want) {
			t.Fatalf("got %+v with room %+v, want %+v", d, d.Room, want)
		}
	}
	first := staged(subjects.Opening, "a", 100, 600)
	expect(first, true, subjects.Room{Now: 900, Later: 900, Lasting: 1000})
	expect(staged(subjects.Opening, "b", 100, 600), false, subjects.Room{Now: 200, Later: 900, Lasting: 1000})
	settlement, err := check.ParseSettlement([]byte(`{"check": ` + first + `, "units": {"output_tokens": 50}}`))
	testenv.Must(t, err)
	if corrections := f.run(f.PlanSettle(store.Settle, settlement)).Corrections(); len(corrections) != 2 {
		t.Errorf("got %d corrections, want one for each rule", len(corrections))
	}
	expect(staged(subjects.Opening, "b", 100, 600), true, subjects.Room{Now: 750, Later: 750, Lasting: 925})
	f.clock.Advance(11 * time.Minute) // Whoever made b has died.
	expect(staged(subjects.Opening, "c", 100, 600), false, subjects.Room{Now: 50, Later: 50, Lasting: 300})
	expect(staged(subjects.Opening, "c", 200, 0), false, subjects.Room{Now: -1, Later: -1, Lasting: 275})
}

func TestAStepIsNoRequestAndWaitsForNoTurn(t *testing.T) {
	f := newFixture(t, `
rules:
  - {name: calls, per: [user], algorithm: sliding_log, limit: 1/hour}
  - {name: provider, per: [], unit: tokens, algorithm: leaky_bucket, limit: 100/second, queue: 100}
  - {name: daily, per: [user], unit: tokens, algorithm: sliding_log, limit: 450/day}`)
	f.check(staged(subjects.Opening, "a", 0, 100))
	for i := range 3 {
		if d := f.check(staged(subjects.Step, fmt.Sprint(i), 0, 100)).Decision(0); !d.Allowed || d.DelayMS != 0 {
			t.Fatalf("step %d got %+v", i, d)
		}
	}
	if task := f.check(staged(subjects.Step, "last", 0, 100)); !task.IsTrial() || task.Decision(0).Room.Now != 50 {
		t.Errorf("the step past the budget got %+v", task.Decision(0))
	}
	if task := f.check(staged(subjects.Opening, "b", 0, 10)); task.IsTrial() || task.Decision(0).Room != nil || task.Usage()[1].Used != 400 {
		t.Errorf("a second call got %+v with %+v, want a hit, and the steps in the provider's queue", task.Decision(0), task.Usage())
	}
}
