package role

import (
	"errors"
	"fmt"
	"slices"
	"testing"
)

func TestOnePartsRecoveryDoesNotHideAnothersFailure(t *testing.T) {
	var reports []string
	problems := NewProblems(func(err error) { reports = append(reports, fmt.Sprint(err)) })
	problems.Set("queue", nil)
	problems.Set("queue", errors.New("disk full"))
	problems.Set("events", errors.New("no leader"))
	problems.Set("queue", nil)
	problems.Set("events", nil)
	want := []string{"queue: disk full", "events: no leader\nqueue: disk full", "events: no leader", "<nil>"}
	if !slices.Equal(reports, want) {
		t.Errorf("got %q, want %q", reports, want)
	}
}
