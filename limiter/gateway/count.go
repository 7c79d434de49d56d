package gateway

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// counted is the units of a route's count, which are reserved until the app has answered. They are taken first and
// given back later, so that requests in parallel cannot pass a limit, and hanging up gains nothing.
type counted struct {
	*client.Reservation
	statuses map[string]policy.Statuses
}

const (
	// unanswered stands for the status of a request that the app did not get, or did not answer.
	unanswered = 0
	// refundAttempts and refundPause let a refund outlast the restart of a limiter.
	refundAttempts = 5
	refundPause    = 2 * time.Second
)

// chargeMatch is [admission.charge] for a check that may have the units of its route's count.
func (a *admission) chargeMatch(match route.Match) bool {
	if len(match.Route.Count) == 0 || len(match.Check.Units) == 0 {
		return a.charge(match.Check)
	}
	reservation, err := a.reserveUnits(a.r.Context(), match.Check)
	if err != nil {
		return a.fail(err)
	}
	a.counted = append(a.counted, counted{reservation, match.Route.Count})
	return a.accept(&reservation.Decision, nil) && a.hold(&match.Check, &reservation.Decision)
}

// reserveUnits is [client.Client.Reserve], except that it takes back a check that was refused for want of an
// answer. A limiter may have charged that one before it died, and its caller must not pay for a 503.
func (a *admission) reserveUnits(ctx context.Context, check subjects.Check) (*client.Reservation, error) {
	reservation, err := a.rules.client.Reserve(ctx, check)
	if err != nil || reservation.Decision.Reason != subjects.StoreUnavailable || reservation.Decision.Rule != "" {
		return reservation, err
	}
	nothing := client.Usage{Cost: new(int64), Units: map[string]int64{}}
	for unit := range check.Units {
		nothing.Units[unit] = 0
	}
	charged := *reservation
	charged.Decision.Allowed = true // Only what was admitted can be settled.
	go a.refund(withSpanOf(a.background, a.r), &charged, nothing, 1)
	return reservation, nil
}

// settleCount gives back each unit that the status does not count. The client has its answer only afterwards, so
// that its next request finds the room.
func (a *admission) settleCount(status int) {
	for _, reserved := range a.counted {
		refund := client.Usage{Units: map[string]int64{}}
		for unit, statuses := range reserved.statuses {
			if !statuses.Has(status) {
				refund.Units[unit] = 0
			}
		}
		if len(refund.Units) > 0 && reserved.Decision.Allowed {
			a.refund(withSpanOf(a.background, a.r), reserved.Reservation, refund, refundAttempts)
		}
	}
	a.counted = nil
}

func (g *gateway) refund(ctx context.Context, reservation *client.Reservation, refund client.Usage, attempts int) {
	// While no limiter answers, a second wait for one would only hold up the response.
	if decision := &reservation.Decision; decision.Degraded && decision.Rule == "" && attempts == refundAttempts {
		go g.refund(ctx, reservation, refund, 1)
		return
	}
	switch err := reservation.Settle(ctx, refund); {
	case errors.Is(err, client.ErrUnreachable) && attempts > 1:
		go func() {
			if retry.Sleep(ctx, refundPause) == nil {
				g.refund(ctx, reservation, refund, attempts-1)
			}
		}()
	case err != nil:
		g.warnings.warn("cannot give back the units of a route's count, so they stay charged", zap.Error(err))
	}
}
