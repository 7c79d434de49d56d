package report

import (
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
)

func TestOnlyTheOldestBacklogsAreReportedAndOnlyIfThePolicyHasTheAlert(t *testing.T) {
	var backlogs []Backlog
	for i := range int64(maxBacklogEvents + 50) {
		backlogs = append(backlogs, Backlog{Counts: admin.Counts{Pending: 1}, Oldest: time.UnixMilli(5000 - i)})
	}
	now, oldest := time.UnixMilli(10_000), backlogs[len(backlogs)-1].Oldest
	if got := tooOld(&policy.LastingAlert{For: time.Second}, backlogs, now); len(got) != maxBacklogEvents || !got[0].Oldest.Equal(oldest) {
		t.Errorf("%d are reported, the first since %v", len(got), got[0].Oldest)
	}
	if got := tooOld(nil, backlogs, now); len(got) > 0 {
		t.Errorf("%d are reported without an alert", len(got))
	}
}
