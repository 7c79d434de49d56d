package cooldown

import (
	"cmp"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/internal/fair"
)

// Record is the latest thing that happened to a counter: a cooldown began, or an operator lifted it.
// Records are stored, so their JSON may be added to but never changed.
type Record struct {
	// Cooldown has only Counter and Since if the record is of a lift.
	admin.Cooldown
	Lifted bool `json:"lifted,omitempty"`
	// Expires is when the counter's steps are forgotten.
	Expires time.Time `json:"expires"`
	// Version orders a counter's records. It is the time in milliseconds, but always more than Follows,
	// which is the version of the record that this one replaced.
	Version int64 `json:"version"`
	Follows int64 `json:"follows,omitempty"`
	// Replica is the one that made the record.
	Replica string `json:"replica,omitempty"`
}

// placeAfter gives a new record its version. The previous record is nil if the counter has none.
func (r *Record) placeAfter(previous *Record) {
	if previous != nil {
		r.Follows = previous.Version
	}
	r.Version = max(r.Since.UnixMilli(), r.Follows+1)
}

// rivals says that two replicas began the same cooldown, each before it had heard of the other's.
func (r *Record) rivals(other *Record) bool {
	return !r.Lifted && !other.Lifted && r.Follows == other.Follows && r.Shadow == other.Shadow &&
		r.Since.Before(other.Until) && other.Since.Before(r.Until)
}

// replaces says which of a counter's records stands, in the same way on every replica. Of two rivals it is
// the earlier, so that no caller has to wait for longer than it was told. Otherwise it is the later.
func (r *Record) replaces(other *Record) bool {
	order := cmp.Or(cmp.Compare(r.Version, other.Version), cmp.Compare(r.Replica, other.Replica))
	if r.rivals(other) {
		return order < 0
	}
	if r.Lifted != other.Lifted && r.Follows == other.Follows && other.Since.Sub(r.Since).Abs() < time.Second {
		return r.Lifted // The lift and the cooldown crossed on their way, and the operator has the last word.
	}
	return order > 0
}

func (r *Record) owner() fair.Owner { return fair.Named(cmp.Or(r.Tenant, r.Principal)) }
