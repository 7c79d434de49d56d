package alerts

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/consumers/internal/oncall"
	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

// maxListBytes of firing alerts leave room in NATS's max_payload for the rest of a status.
const maxListBytes = 384 << 10

// answer subscribes to the admin subjects.
func (l *leader) answer() ([]*nats.Subscription, error) {
	status, err1 := handle(l, alertadmin.StatusSubject, l.status)
	silence, err2 := handle(l, alertadmin.SilenceSubject, l.silence)
	unsilence, err3 := handle(l, alertadmin.UnsilenceSubject, l.unsilence)
	test, err4 := handle(l, alertadmin.TestSubject, l.test)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return nil, err
	}
	_ = l.JS.Conn().FlushTimeout(callTimeout) // If NATS is away, they are sent on reconnecting.
	return []*nats.Subscription{status, silence, unsilence, test}, nil
}

// handle holds requests back until the leader knows what is firing.
func handle[In, Out any](l *leader, subject string, answer func(context.Context, In) (Out, error)) (*nats.Subscription, error) {
	return rpc.Handle(l.JS.Conn(), subject, func(ctx context.Context, request In) (none Out, _ error) {
		select {
		case <-l.loaded:
			return answer(ctx, request)
		case <-l.ended:
		case <-ctx.Done():
		}
		return none, rpc.Errorf(subjects.Unavailable, "the alerts role is waiting for JetStream")
	})
}

func (l *leader) status(context.Context, struct{}) (alertadmin.Status, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := l.now()
	status := alertadmin.Status{
		Firing: []alertadmin.Alert{}, Silences: l.silences.inForce(now), CatchingUp: !l.progress[counts].Steady(),
		PrincipalsWindowMS: l.detectors.principals.window.Milliseconds(),
	}
	status.Principals, status.Budgets = l.tops(now)

	var listed []listing
	for _, a := range l.detectors.alarms {
		b := l.books[a.name]
		if b.group != nil {
			listed = keepBest(listed, listing{Alert: b.group}, alertadmin.MaxListed, byUrgency)
			status.FiringTotal++
		}
		for _, e := range b.firing {
			listed = keepBest(listed, listing{&e.Alert, a.detector}, alertadmin.MaxListed, byUrgency)
			status.FiringTotal++
		}
	}
	size := 0
	for _, item := range listed {
		alert := *item.Alert
		if item.detector != nil {
			item.detector.describe(&alert, now)
		}
		alert.SilencedUntil = l.silences.until(alert.Name, alert.Subject, now)
		encoded, err := json.Marshal(alert)
		if size += len(encoded); err != nil || size > maxListBytes {
			return status, err
		}
		status.Firing = append(status.Firing, alert)
	}
	return status, nil
}

// tops needs mu.
func (l *leader) tops(now time.Time) ([]alertadmin.Principal, []alertadmin.Budget) {
	if l.detectors.budgets == nil {
		return l.detectors.principals.top(now), []alertadmin.Budget{}
	}
	return l.detectors.principals.top(now), l.detectors.budgets.top(now)
}

// listing is a firing alert, and what can bring its figures up to date.
type listing struct {
	*alertadmin.Alert
	detector detector
}

func byUrgency(a, b listing) int {
	return cmp.Or(
		cmp.Compare(a.Held, b.Held),
		cmp.Compare(oncall.Rank(b.Severity), oncall.Rank(a.Severity)),
		b.Since.Compare(a.Since),
		cmp.Compare(a.Name, b.Name),
		cmp.Compare(a.Subject, b.Subject),
	)
}
