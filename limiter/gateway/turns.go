package gateway

import (
	"cmp"
	"slices"

	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/subjects"
)

// turn is an admitted check whose call has to wait.
type turn struct {
	check    subjects.Check
	decision subjects.Decision
}

// hold keeps an admitted request for as long as its decision says. A client that leaves gives its turn back.
func (a *admission) hold(check *subjects.Check, admitted *subjects.Decision) bool {
	if admitted.DelayMS == 0 {
		return true
	}
	if !a.bodyInMemory {
		httpcall.WatchForDeparture(a.r)
	}
	decision, err := a.rules.client.Hold(a.r.Context(), *check, *admitted)
	return (err == nil && decision.Allowed) || a.accept(&decision, err)
}

// holdForLast is [admission.hold] for several calls that are passed on together.
func (a *admission) holdForLast(turns []turn) bool {
	if len(turns) == 0 {
		return true
	}
	slices.SortFunc(turns, func(x, y turn) int { return cmp.Compare(y.decision.DelayMS, x.decision.DelayMS) })
	if a.hold(&turns[0].check, &turns[0].decision) {
		return true
	}
	for _, other := range turns[1:] {
		a.rules.client.GiveUp(a.r.Context(), other.check, other.decision)
	}
	return false
}
