package cooldown

import (
	"context"
	"strings"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/subjects"
)

func (s *Sharer) list(_ context.Context, r admin.CooldownsRequest) (admin.Cooldowns, error) {
	return s.table.List(s.Policy(), r.After, s.Now()), nil
}

func (s *Sharer) lift(ctx context.Context, r admin.LiftRequest) (admin.Cooldown, error) {
	now := s.Now()
	record := s.table.record(strings.TrimSpace(r.Counter), now)
	if record == nil || !now.Before(record.Until) {
		return admin.Cooldown{}, rpc.Errorf(subjects.UnknownID, "counter: no cooldown is in force on %.100q", r.Counter)
	}
	s.Lift(record.Counter, now)
	event := events.OperatorAct("cooldown.lift", r.By, r.Reason)
	event.Rule, event.Tenant, event.User, event.Principal = record.Rule, record.Tenant, record.User, record.Principal
	event.AddressFingerprint = events.AddressFingerprint(record.IP)
	s.Events.Emit(event)
	s.Logger.Info("operator act", zap.String("act", "cooldown.lift"), zap.String("by", r.By), zap.String("counter", record.Counter))
	lift := s.table.record(record.Counter, now)
	if lift == nil {
		return record.Cooldown, nil
	}
	return record.Cooldown, s.AskPeers(ctx, liftPrefix, News{Records: []*Record{lift}}, "limiter")
}

func (s *Sharer) confirmLift(_ context.Context, news News) (struct{}, error) {
	s.table.Hear(news, s.Now())
	return struct{}{}, nil
}
