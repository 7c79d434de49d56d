package alerts

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
)

const (
	// blockTimeout is the longest that blocking may delay the pages of a round.
	blockTimeout = time.Second
	// blockRetryPause follows a failure, so that a limiter that does not answer does not slow every round.
	blockRetryPause = 3 * time.Second
)

// blockSubnets asks the limiter to block the anonymous traffic of surging subnets, if the policy says
// so. It runs before the round's changes are published, so that a page can say that its subnet is blocked.
func (l *leader) blockSubnets(ctx context.Context, changes []admin.Alert) {
	subnets := l.detectors.subnets
	if subnets == nil || subnets.blockFor == 0 || time.Since(l.blockFailedAt) < blockRetryPause {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, blockTimeout)
	defer cancel()
	for _, alert := range l.alertsNeedingBlock(subnets, changes) {
		block, err := admin.SetBlock.Call(ctx, admin.Over(l.NATS), overrides.Request{
			Setting: overrides.Setting{IP: alert.Subject, Anonymous: true, Automatic: true, By: admin.SubnetSurge}, For: duration(subnets.blockFor),
		})
		if err != nil {
			l.blockFailedAt = time.Now()
			l.Logger.Error("a subnet is not blocked yet", zap.String("subnet", alert.Subject), zap.Error(err))
			return
		}
		l.mu.Lock()
		subnets.noteBlock(alert, block, l.now())
		l.mu.Unlock()
	}
}

// alertsNeedingBlock returns the alerts that are about to fire, and then those that are firing but
// whose subnet has come back after its block, or could not be blocked before.
func (l *leader) alertsNeedingBlock(subnets *surgeDetector, changes []admin.Alert) (alerts []*admin.Alert) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range changes {
		if alert := &changes[i]; alert.Status == admin.Firing && subnets.needsBlock(alert) {
			alerts = append(alerts, alert)
		}
	}
	for cidr := range subnets.breaching(l.now()) {
		if firing := l.firing[admin.SubnetSurge].bySubject[cidr]; firing != nil && subnets.needsBlock(&firing.Alert) {
			alerts = append(alerts, &firing.Alert)
		}
	}
	return alerts
}
