package service

import (
	"cmp"
	"context"
	"strings"
	"sync"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/overrides"
)

// recordedPartBytes keeps each part of a recording small, since replies to callers share its connection.
const recordedPartBytes = 64 << 10

// keysAtOnce lets the creations of an import share their trips to JetStream.
const keysAtOnce = 32

// adminHandlers pairs operators' requests with their answers.
func (s *service) adminHandlers() []admin.Handler {
	currentPager := s.cachedPager()
	handlers := []admin.Handler{
		admin.Grant.HandledBy(s.grant),
		admin.CreateKey.HandledBy(s.createKey).AtOnce(keysAtOnce),
		admin.ListKeys.HandledBy(s.listKeys),
		admin.RevokeKey.HandledBy(s.revokeKey),
		admin.ResetCounters.HandledBy(s.reset),
		admin.RecordCalls.HandledInParts(s.sendRecording),
		admin.ExplainCheck.HandledBy(func(ctx context.Context, r admin.Explain) (admin.Explained, error) {
			pager := currentPager()
			explained, err := s.explain(ctx, r)
			if err != nil {
				return explained, err
			}
			explained.Source = s.source(pager)
			return pager.ExplainedPage(explained, r.After, int(s.NATS.MaxPayload()))
		}),
		admin.ShowPolicy.HandledBy(func(_ context.Context, r admin.PolicyRequest) (admin.PolicyPage, error) {
			pager := currentPager()
			return pager.PolicyPage(s.source(pager), r.After, int(s.NATS.MaxPayload()))
		}),
		admin.ListCalls.HandledBy(func(ctx context.Context, r admin.CallsRequest) (admin.Calls, error) {
			return s.judgeCalls(ctx, currentPager(), r)
		}),
		admin.ShowLimiters.HandledBy(func(context.Context, struct{}) (admin.LimiterStatus, error) {
			return s.status(currentPager()), nil
		}),
	}
	for kind, requests := range admin.ByKind {
		handlers = append(handlers,
			requests.Set.HandledBy(func(ctx context.Context, r overrides.Request) (overrides.Change, error) {
				return s.set(ctx, kind, r)
			}),
			requests.Unset.HandledBy(func(ctx context.Context, r overrides.Request) (overrides.Change, error) {
				return s.unset(ctx, kind, r)
			}),
			requests.List.HandledBy(func(_ context.Context, r overrides.ListRequest) (overrides.Listing, error) {
				return s.Overrides.List(kind, r.After, s.Engine.Now()), nil
			}),
		)
	}
	return handlers
}

// sendRecording sends a recorder what was recorded for it.
func (s *service) sendRecording(recorder string, r admin.Record, send func(admin.Recorded)) {
	partBytes := min(recordedPartBytes, int(s.NATS.MaxPayload()/2))
	s.recordings.Fetch(recorder, r.Stop, partBytes, func(part admin.Recorded) {
		part.Replica = s.Replica
		send(part)
	})
}

// set stores a change and returns the one now in force. An automatic block is not stored if a longer
// block exists.
func (s *service) set(ctx context.Context, kind overrides.Kind, r overrides.Request) (overrides.Change, error) {
	change, err := r.Change(kind, s.Engine.Policy(), s.Engine.Now())
	if err != nil {
		return change, err
	}
	stored := true
	if change.Automatic {
		change, stored, err = s.Overrides.PutAutomatic(ctx, change)
	} else {
		err = s.Overrides.Put(ctx, change)
	}
	if kind == overrides.Tier {
		change.CycleDay = s.Overrides.OwnCycleDay(change.Tenant)
	}
	if err == nil && stored {
		s.notePlanChange(change)
	}
	return change, err
}

func (s *service) unset(ctx context.Context, kind overrides.Kind, r overrides.Request) (overrides.Change, error) {
	change, err := r.Target(kind)
	if err != nil {
		return change, err
	}
	change, err = s.Overrides.Remove(ctx, change)
	if err == nil {
		s.notePlanChange(change)
	}
	return change, err
}

func (s *service) grant(ctx context.Context, r overrides.GrantRequest) (overrides.Granted, error) {
	return s.Overrides.Grant(ctx, s.Engine.Policy(), r)
}

func (s *service) notePlanChange(change overrides.Change) {
	if change.Kind != overrides.Block {
		s.Meter.PlanChanged(change.Tenant)
	}
}

// auditChange logs a blocked address, which the event does not have.
func (s *service) auditChange(act events.Event, about overrides.Change) {
	s.audit(act, zap.String("ip", about.IP))
}

func (s *service) audit(event events.Event, more ...zap.Field) {
	event.Type, event.Detail = events.Admin, strings.TrimSpace(event.Detail)
	s.Events.Emit(event)
	s.Logger.Info("operator act", append(more,
		zap.String("act", event.Act), zap.String("by", event.By), zap.String("tenant", event.Tenant),
		zap.String("subject", cmp.Or(event.Principal, event.User)), zap.String("rule", event.Rule), zap.String("detail", event.Detail),
		zap.String("reason", string(event.Reason)),
	)...)
}

func (s *service) status(pager *admin.PolicyPager) admin.LimiterStatus {
	store := s.StoreStatus()
	if !store.Up {
		store.Effect = admin.WithoutRedis(pager.Policy)
	}
	return admin.LimiterStatus{
		Replica: s.Replica, Process: s.Guard.Heart.Process(), Started: s.started.UTC(), Policy: pager.Digest, Store: store, Services: s.Tallies(),
		Adaptive: s.Adaptations(), Cooldowns: s.CooldownsInForce(), Waiting: s.waiters(),
	}
}

// cachedPager returns a function that gives the pager of the policy in force, and makes a new one
// only after a reload.
func (s *service) cachedPager() func() *admin.PolicyPager {
	var mu sync.Mutex
	var pager *admin.PolicyPager
	return func() *admin.PolicyPager {
		mu.Lock()
		defer mu.Unlock()
		if current := s.Engine.Policy(); pager == nil || pager.Policy != current {
			pager = admin.NewPolicyPager(current)
		}
		return pager
	}
}
