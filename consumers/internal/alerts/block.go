package alerts

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/rpc"
)

const (
	// blockTime is the longest that blocking may delay a round's pages.
	blockTime       = time.Second
	blockRetryPause = 3 * time.Second
)

// blocker keeps a limiter that does not answer from slowing every round.
type blocker struct{ failed time.Time }

// blockSubnets shuts out the subnets that are about to fire, so that their pages can say so, and
// those that fire already and have come back after their block, or could not be blocked before.
func (l *leader) blockSubnets(ctx context.Context, changes []alertadmin.Alert) {
	if time.Since(l.blocker.failed) < blockRetryPause {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, blockTime)
	defer cancel()
	for _, alert := range l.unblocked(changes) {
		subnets := l.detectors.subnets
		change, err := rpc.Call[overrides.Change](ctx, l.JS.Conn(), overrides.Block.SetSubject(), overrides.Request{
			Setting: overrides.Setting{IP: alert.Subject, Anonymous: true, By: alertadmin.SubnetSurge}, For: span(subnets.block),
		})
		if err != nil {
			l.blocker.failed = time.Now()
			l.Logger.Error("a subnet is not blocked yet", zap.String("subnet", alert.Subject), zap.Error(err))
			return
		}
		l.mu.Lock()
		alert.BlockedUntil = change.Until
		subnets.describe(alert, l.now())
		l.mu.Unlock()
	}
}

func (l *leader) unblocked(changes []alertadmin.Alert) (alerts []*alertadmin.Alert) {
	l.mu.Lock()
	defer l.mu.Unlock()
	subnets := l.detectors.subnets
	if subnets == nil || subnets.block == 0 {
		return nil
	}
	for i := range changes {
		if alert := &changes[i]; alert.Status == alertadmin.Firing && subnets.needsBlock(alert) {
			alerts = append(alerts, alert)
		}
	}
	for _, cidr := range subnets.over(l.now()) {
		if e := l.books[alertadmin.SubnetSurge].firing[cidr]; e != nil && subnets.needsBlock(&e.Alert) {
			alerts = append(alerts, &e.Alert)
		}
	}
	return alerts
}
