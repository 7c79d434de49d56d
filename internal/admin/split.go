package admin

import (
	"cmp"
	"context"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// SplitSubject is where a role asks the limiters for a [Split]. Every role may publish under _WEIR.
const SplitSubject = "_WEIR.limiter.split.v1"

// Split says how limiters that should work as one do not. Each field is a sentence that names the cause, or empty.
type Split struct {
	// NATS is set if limiters share counts and not a NATS. Each side then has its own changes and history.
	NATS string `json:"nats,omitempty"`
	// Counts is set if limiters share a NATS, and keep their counts in different places.
	Counts string `json:"counts,omitempty"`
}

// String gives the first cause.
func (s Split) String() string { return cmp.Or(s.NATS, s.Counts) }

// refuseIfSplit fails a request that would cover only one side of a split deployment. If no limiter answers,
// nothing is known to be split.
func (g Guard) refuseIfSplit(ctx context.Context, spec *Spec) error {
	actsOnCounts := spec == ResetCounters.Spec
	if spec != ReportUsage.Spec && (!spec.Changes || spec.Roles[0] != "limiter") {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	split, _ := rpc.Call[Split](ctx, g.NATS, SplitSubject, struct{}{})
	if split.NATS == "" && (split.Counts == "" || !actsOnCounts) {
		return nil
	}
	return rpc.Errorf(subjects.Unavailable, "this was refused, since it would cover only some of the limiters: %s", split)
}
