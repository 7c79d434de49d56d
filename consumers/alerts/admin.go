package alerts

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/weir/weir/consumers/alerts/internal/oncall"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
	"github.com/weir/weir/subjects"
)

// maxListBytes bounds the silences and the firing alerts in a status, so that the whole reply fits the max_payload of NATS.
const maxListBytes = 768 << 10

// subscribeToAdmin starts to answer operators' requests. Only the leader does, since only it has the figures.
func (l *leader) subscribeToAdmin() (err error) {
	l.subscriptions, err = admin.Guard{NATS: l.NATS, Heart: l.Heart, Audit: l.auditEvents}.Serve(
		admin.ShowAlerts.HandledBy(onceLoaded(l, l.status)),
		admin.SilenceAlert.HandledBy(onceLoaded(l, l.silence)),
		admin.UnsilenceAlert.HandledBy(onceLoaded(l, l.unsilence)),
		admin.SendTestPage.HandledBy(onceLoaded(l, l.sendTestPage)),
	)
	_ = l.NATS.FlushTimeout(callTimeout) // If NATS is away, the client subscribes when it reconnects.
	return err
}

// onceLoaded makes requests wait until the leader knows what is firing.
func onceLoaded[In, Out any](l *leader, answer func(context.Context, In) (Out, error)) func(context.Context, In) (Out, error) {
	return func(ctx context.Context, request In) (none Out, _ error) {
		select {
		case <-l.loaded:
			return answer(ctx, request)
		case <-l.stopped:
		case <-ctx.Done():
		}
		return none, rpc.Errorf(subjects.Unavailable, "the alerts role is waiting for JetStream")
	}
}

func (l *leader) status(context.Context, struct{}) (admin.AlertStatus, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.now()
	status := admin.AlertStatus{
		Firing: []admin.Alert{}, Silences: l.silences.inForce(now), CatchingUp: !l.progress[countedEvents].Steady(),
		PrincipalsWindowMS: l.detectors.principals.window.Milliseconds(), Severities: map[string]policy.Severity{},
	}
	status.Principals, status.Budgets = l.topLists(now)

	var mostUrgent []listedAlert
	for _, definition := range l.detectors.definitions {
		if definition.severity != "" {
			status.Severities[definition.name] = definition.severity
		}
		firing := l.firing[definition.name]
		if firing.group != nil {
			mostUrgent = insertBounded(mostUrgent, listedAlert{Alert: firing.group}, admin.MaxAlertsListed, byUrgency)
			status.FiringTotal++
		}
		for _, alert := range firing.bySubject {
			mostUrgent = insertBounded(mostUrgent, listedAlert{&alert.Alert, definition.detector}, admin.MaxAlertsListed, byUrgency)
			status.FiringTotal++
		}
	}
	encodedSilences, _ := json.Marshal(status.Silences) // Plain fields always encode.
	size := len(encodedSilences)
	for _, listed := range mostUrgent {
		alert := *listed.Alert
		if listed.detector != nil {
			listed.detector.describe(&alert, now)
		}
		alert.SilencedUntil = l.silences.until(alert.Name, alert.Subject, now)
		encoded, _ := json.Marshal(alert) // Plain fields always encode.
		size += len(encoded)
		if size > maxListBytes {
			break
		}
		status.Firing = append(status.Firing, alert)
	}
	return status, nil
}

// topLists returns the most limited principals and the fullest budgets. The caller holds mu.
func (l *leader) topLists(now time.Time) ([]admin.Principal, []admin.Budget) {
	if l.detectors.budgets == nil {
		return l.detectors.principals.mostLimited(now), []admin.Budget{}
	}
	return l.detectors.principals.mostLimited(now), l.detectors.budgets.fullest(now)
}

// listedAlert is a firing alert, with the detector that can bring its figures up to date, if it has one.
type listedAlert struct {
	*admin.Alert
	detector detector
}

// byUrgency puts Weir's own trouble first, and then the alerts that paged, since their Held is empty.
// Then come the most severe, then the newest.
func byUrgency(a, b listedAlert) int {
	return cmp.Or(
		problems.OwnFirst(a.Name, b.Name),
		cmp.Compare(a.Held, b.Held),
		cmp.Compare(oncall.Rank(b.Severity), oncall.Rank(a.Severity)),
		b.Since.Compare(a.Since),
		cmp.Compare(a.Name, b.Name),
		cmp.Compare(a.Subject, b.Subject),
	)
}

// insertBounded adds an item to a sorted list, and keeps only the list's first maxLength items.
func insertBounded[T any](sorted []T, item T, maxLength int, compare func(a, b T) int) []T {
	if len(sorted) == maxLength && compare(item, sorted[maxLength-1]) > 0 {
		return sorted // Most items end here, while the readers of events wait for the lock.
	}
	place, _ := slices.BinarySearchFunc(sorted, item, compare)
	sorted = slices.Insert(sorted, place, item)
	return sorted[:min(len(sorted), maxLength)]
}
