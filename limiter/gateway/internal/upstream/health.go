package upstream

import (
	"net/http"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/secreturl"
)

// health is what the requests passed to an app have shown of it. The proxy sends none of its own.
type health struct {
	outage atomic.Pointer[outage]
	// These are Unix milliseconds, or 0. asked is when the first request since the last outcome was sent.
	answered, failed, asked atomic.Int64
	// unanswered counts the requests since the last outcome, and errorsInARow the 5xx since any other answer.
	unanswered, errorsInARow atomic.Int64
}

type outage struct {
	since time.Time
	cause error
}

// Status says how the app has been answering. The totals are those of the whole pool.
func (u *Upstream) Status() admin.Upstream {
	at := func(ms *atomic.Int64) (moment time.Time) {
		if ms := ms.Load(); ms != 0 {
			moment = time.UnixMilli(ms).UTC()
		}
		return moment
	}
	status := admin.Upstream{
		URL: u.address, Up: true, Failures: u.failures.Load(), ServerErrors: u.serverErrors.Load(), Streams: u.streams.Load(),
		Answered: at(&u.answered), Failed: at(&u.failed), ErrorsInARow: u.errorsInARow.Load(),
	}
	if status.Unanswered = u.unanswered.Load(); status.Unanswered > 0 {
		status.UnansweredSince = at(&u.asked)
	}
	if current := u.outage.Load(); current != nil {
		status.Up, status.Since, status.Error = false, current.since.UTC(), current.cause.Error()
	}
	return status
}

func (u *Upstream) recordRequest() {
	if u.unanswered.Add(1) == 1 {
		u.asked.Store(time.Now().UnixMilli())
	}
}

func (u *Upstream) recordAnswer(status int) {
	now := time.Now().UnixMilli()
	u.answered.Store(now)
	u.unanswered.Store(0)
	if u.outage.Load() != nil {
		u.outage.Store(nil)
	}
	if status < http.StatusInternalServerError {
		u.errorsInARow.Store(0)
		return
	}
	u.failed.Store(now)
	u.errorsInARow.Add(1)
	u.serverErrors.Add(1)
}

func (u *Upstream) recordFailure(err error) {
	latest := &outage{since: time.Now(), cause: secreturl.Cause(err)}
	u.failed.Store(latest.since.UnixMilli())
	u.unanswered.Store(0)
	if earlier := u.outage.Load(); earlier != nil {
		latest.since = earlier.since
	}
	u.outage.Store(latest)
	u.failures.Add(1)
	u.warn.Do(func() {
		u.log.Warn("the upstream does not answer", zap.String("upstream", u.address), zap.Error(latest.cause))
	})
}
