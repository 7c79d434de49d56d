package service

import (
	"cmp"
	"slices"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/subjects"
)

// agentScope marks the calls of an AI agent, every one of which is audited.
const agentScope = "mcp.ai_agent"

// sample keeps the first 20 lines of each message a second, and then one in 10,000.
func sample(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, 20, 10_000)
	}))
}

// report turns a decision into metrics, events and log lines.
func (s *service) report(task *engine.Task, d *subjects.Decision) {
	request := task.Call.Request
	s.metrics.countDecision(task, d)
	switch {
	case d.Bypass != "":
		s.reportBypass(task)
	case d.Allowed && !d.Duplicate:
		s.budgets.note(task)
	case d.Reason == subjects.Blocked && d.Rule == "":
		event := eventOf(events.Block, request)
		event.Reason = d.Reason
		s.Events.Emit(event)
	case d.Reason == subjects.Limited, d.Reason == subjects.Blocked, d.Reason == subjects.OverCapacity:
		s.reportHit(task, d)
	}
	if len(d.Shadow) > 0 {
		s.reportShadowHits(task)
	}
	if !d.Duplicate && slices.Contains(request.Scopes, agentScope) {
		event := eventOf(events.Agent, request)
		if event.Intent, event.Status = request.Intent, events.Allowed; !d.Allowed {
			event.Status, event.Reason, event.Rule = events.Refused, d.Reason, d.Rule
		}
		s.Events.Emit(event)
	}
}

func eventOf(kind events.Type, request *check.Request) events.Event {
	event := events.Event{
		Type: kind, Resource: request.Resource, Service: request.Service,
		Tenant: request.Tenant, User: request.User, Principal: request.PrincipalLabel(),
	}
	if kind == events.Hit && request.Anonymous() {
		event.IP = request.IP
	}
	return event
}

func (s *service) reportHit(task *engine.Task, d *subjects.Decision) {
	event := eventOf(events.Hit, task.Call.Request)
	event.Rule, event.Reason, event.Limit = d.Rule, d.Reason, d.Limit
	s.Events.Emit(event)

	if line := s.sampled.Check(zap.InfoLevel, "rate limit hit"); line != nil {
		var count int64 // What the counter would hold had the check been admitted.
		if lead := task.Lead(); lead >= 0 {
			count = task.Usage()[lead].Used + task.Gates[lead].Amount
		}
		line.Write(
			zap.String("subject", cmp.Or(event.Principal, event.IP, event.Tenant)), zap.Int64("count", count), zap.Int64("limit", d.Limit),
			zap.String("rule", d.Rule), zap.String("resource", d.Resource), zap.String("tenant", event.Tenant),
		)
	}
}

func (s *service) reportShadowHits(task *engine.Task) {
	event := eventOf(events.Hit, task.Call.Request)
	event.Shadow = true
	emit := func(rule string, reason subjects.Reason, limit int64) {
		event.Rule, event.Reason, event.Limit = rule, reason, limit
		s.Events.Emit(event)
		s.metrics.shadowHits.WithLabelValues(rule).Inc()
	}
	for _, rule := range task.Unmet {
		if rule.Shadow {
			emit(rule.Name, subjects.Forbidden, 0)
		}
	}
	for i, gate := range task.Gates {
		if gate.Rule.Shadow && !task.Usage()[i].Allowed {
			emit(gate.Rule.Name, task.Reason(i), gate.Limit.Count)
		}
	}
}

func (s *service) reportBypass(task *engine.Task) {
	event := eventOf(events.Bypass, task.Call.Request)
	if event.Bypass = task.Bypass.Name; task.Bypass.Audit {
		s.Events.Emit(event)
	}
	if line := s.sampled.Check(zap.InfoLevel, "rate limit bypassed"); line != nil {
		line.Write(zap.String("bypass", event.Bypass), zap.String("subject", event.Principal), zap.String("resource", event.Resource))
	}
}

// storeReport is what was last said of the store, and when.
type storeReport struct {
	status string
	at     time.Time
}

// reportStore says when the store's health changes, and repeats it while the store is down.
func (s *service) reportStore(last storeReport) storeReport {
	health, now := s.StoreStatus(), s.Engine.Now()
	event := events.Event{Type: events.Store, Replica: s.replica, Status: events.Up}
	if !health.Up {
		// The outage is timed by the real clock, and events by the one that a test may have set.
		event.Status, event.Error, event.Since = events.Down, health.Error, now.Add(-time.Since(health.Since)).UTC()
	}
	if health.Kind == "memory" || (event.Status == last.status && (health.Up || now.Sub(last.at) < events.DownReminder)) {
		return last
	}
	s.Events.Emit(event)
	return storeReport{event.Status, now}
}
