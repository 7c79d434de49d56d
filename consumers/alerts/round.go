package alerts

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
)

// round is what is needed to judge one alert at one moment.
type round struct {
	definition
	now      time.Time
	silences silences
	// behind says that the alert's input is not up to date. Nothing resolves then, because the
	// events that would keep an alert firing may be among those that are still unread.
	behind bool
	// upToDateFor is how long the input has been up to date without a break.
	upToDateFor time.Duration
}

// runRound judges every alert once, and publishes what has changed. It stops at the first change
// that it cannot publish. Nothing is lost by that: a change is recorded only once it is stored, so
// the next round finds the same difference again.
func (l *leader) runRound(ctx context.Context, upToDateSince map[input]time.Time) error {
	if err := l.stream.catchUpIfStale(ctx, l.record); err != nil {
		return err
	}
	for _, alert := range l.detectors.definitions {
		l.mu.Lock()
		now, since := l.now(), upToDateSince[alert.input]
		changes := l.firing[alert.name].changes(round{alert, now, l.silences, since.IsZero(), max(0, now.Sub(since))})
		l.reportOverflow(alert)
		l.mu.Unlock()
		if alert.name == admin.SubnetSurge {
			l.blockSubnets(ctx, changes)
		}
		for _, change := range changes {
			change.Link = dashboardLink(l.DashboardURL, &change)
			if err := l.stream.publish(ctx, change); err != nil {
				return err
			}
			l.record(change)
			l.log(&change)
		}
	}
	l.rounds.Inc()
	return nil
}

// record takes in a change that is stored in the alert stream. It skips an alert that only a later
// release knows.
func (l *leader) record(change admin.Alert) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if firing := l.firing[change.Name]; firing != nil {
		firing.record(change, l.now())
	}
}

// reportOverflow tells on-call when an alert has more subjects than it has room for. The caller holds mu.
func (l *leader) reportOverflow(alert definition) {
	report := func(bounded overflowReporter, what, effect string) {
		if tenant, overflowed := bounded.takeOverflow(); overflowed {
			l.Heart.ReportFull(role.Full{What: what + "/" + alert.name, Holder: role.TenantHolder(tenant), Effect: effect})
		}
	}
	report(l.firing[alert.name], "firing", "Further subjects fire when some have resolved.")
	if bounded, ok := alert.detector.(overflowReporter); ok {
		report(bounded, "subjects", "Some subjects are not followed, so this alert may miss them.")
	}
}

func (l *leader) log(change *admin.Alert) {
	level := zap.WarnLevel
	if change.Status == admin.Resolved {
		level = zap.InfoLevel
	}
	fields := []zap.Field{
		zap.String("alert", change.Name), zap.String("severity", string(change.Severity)),
		zap.String("subject", change.Subject), zap.String("summary", change.Summary),
	}
	if change.Held != "" {
		fields = append(fields, zap.String("held", change.Held))
	}
	l.Logger.Log(level, "alert "+change.Status, fields...)
}
