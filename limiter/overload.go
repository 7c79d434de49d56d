package limiter

import (
	"time"

	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/subjects"
)

// overloadObserver tells on-call that checks are being shed. It names the tenant of a check that was
// shed, since those who hold the most are shed first.
type overloadObserver struct {
	beats    *role.Heart
	throttle rate.Sometimes
}

func newOverloadObserver(beats *role.Heart) *overloadObserver {
	return &overloadObserver{beats: beats, throttle: rate.Sometimes{Interval: time.Second}}
}

func (o *overloadObserver) Observe(outcome *pipeline.Outcome) {
	if outcome.Decision == nil || outcome.Decision.Reason != subjects.Overloaded {
		return
	}
	o.throttle.Do(func() {
		o.beats.ReportFull(role.Full{
			What: "checks", Holder: role.TenantHolder(outcome.Task.Call.Tenant),
			Effect: "Checks that cannot be decided in time are refused as overloaded.",
		})
	})
}
