package meter

import (
	"slices"
	"testing"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/pipeline"
)

type savedBills [][]byte

func (s *savedBills) Bills() [][]byte     { return *s }
func (s *savedBills) Save(bills [][]byte) { *s = bills }

func TestUseThatWasSavedAndNotPublishedIsPublishedByTheNextProcess(t *testing.T) {
	const policy = "rules: [{name: calls, per: [tenant], limit: 20/hour, meter: true}]"
	disk, killed := new(savedBills), newFixture(t, policy, usualTableBounds)
	killed.Disk = disk
	for range 2 { // The first batch is still waiting when the second is due.
		killed.run(pipeline.Check, `{"resource":"r","tenant":"t"}`)
		killed.outbox.sealIfDue()
	}
	saved := disk.Bills()

	nc := testenv.StartNATS(t).Connect()
	js, err := jetstream.New(nc)
	testenv.Must(t, err)
	next := newMeter(Config{Engine: killed.Engine, NATS: nc, JS: js, Replicas: 1, Disk: disk}, usualTableBounds)
	testenv.Must(t, next.outbox.drain(t.Context()))
	journal, err := js.Stream(t.Context(), metering.Journal(1).Name)
	testenv.Must(t, err)
	for i, want := range saved {
		got, err := journal.GetMsg(t.Context(), uint64(i+1))
		testenv.Must(t, err)
		if !slices.Equal(got.Data, want) {
			t.Errorf("batch %d was published changed", i)
		}
	}
	if len(saved) != 2 || len(disk.Bills()) != 0 {
		t.Errorf("%d batches were saved, and %d are left after a clean stop", len(saved), len(disk.Bills()))
	}
}
