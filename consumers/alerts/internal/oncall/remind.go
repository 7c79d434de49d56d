package oncall

import (
	"context"
	"errors"
	"slices"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/retry"
)

// remindPeriodically sends reminders until ctx ends, if the target needs them. A reminder is a
// firing alert that is posted again, outside the queue, to a target that would otherwise forget it.
func (s *pageSender) remindPeriodically(ctx context.Context) {
	for s.target.remindEvery > 0 && retry.Sleep(ctx, s.target.remindEvery) == nil {
		if err := s.remind(ctx); err != nil && ctx.Err() == nil {
			s.pages.Logger.Warn("firing alerts could not be sent again", zap.Error(err))
		}
	}
}

// remind posts again what has paged and is still firing.
//
// Another process may deliver an alert's resolution just before its reminder arrives, and the
// reminder then fires it again. So afterwards remind resolves whatever has stopped firing meanwhile.
func (s *pageSender) remind(ctx context.Context) error {
	s.posting.Lock()
	defer s.posting.Unlock()
	before, err := s.openPages(ctx)
	if err != nil || len(before) == 0 {
		return err
	}
	remindErr := s.postAll(ctx, before)
	after, err := s.openPages(ctx)
	if err != nil {
		return err
	}
	var ended []admin.Alert
	for _, alert := range before {
		same := func(other admin.Alert) bool { return other.Name == alert.Name && other.Subject == alert.Subject }
		if !slices.ContainsFunc(after, same) {
			alert.Status = admin.Resolved
			ended = append(ended, alert)
		}
	}
	return errors.Join(remindErr, s.postAll(ctx, ended))
}

// openPages asks the leader which alerts have paged this target and are still firing.
func (s *pageSender) openPages(ctx context.Context) ([]admin.Alert, error) {
	ctx, cancel := context.WithTimeout(ctx, natsTimeout)
	defer cancel()
	status, err := admin.ShowAlerts.Call(ctx, admin.Over(s.pages.JS.Conn()), struct{}{})
	return slices.DeleteFunc(status.Firing, func(alert admin.Alert) bool { return alert.Held != "" || !s.target.takes(alert) }), err
}

func (s *pageSender) postAll(ctx context.Context, alerts []admin.Alert) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	for _, alert := range alerts {
		if err := s.target.post(ctx, s.client, alert); err != nil {
			return err
		}
	}
	return nil
}
