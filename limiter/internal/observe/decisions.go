package observe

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

// sampleLog returns a log that keeps, each second, the first 20 lines with the same message and then
// one in 10,000.
func sampleLog(log *zap.Logger) *zap.Logger {
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Second, 20, 10_000)
	}))
}

// reportDecision turns a decision into events and log lines.
func (r *Reporter) reportDecision(task *engine.Task, d *subjects.Decision, at time.Time) {
	request := task.Call.Request
	switch {
	case d.Bypass != "":
		r.reportBypass(task)
	case d.Allowed && !d.Duplicate:
		r.budgets.addCharge(task, at)
	case d.Reason == subjects.Blocked && d.Rule == "": // A block that names no rule is an operator's.
		event := eventOf(events.Block, request)
		event.Reason, event.From = d.Reason, request.IP
		r.Events.Emit(event)
	case d.Reason == subjects.Limited, d.Reason == subjects.Blocked, d.Reason == subjects.OverCapacity:
		r.reportHit(task, d)
	}
	if request.Stage == subjects.Step || request.Stage == subjects.NewTurn {
		return // Its call has been reported.
	}
	if len(d.Shadow) > 0 {
		r.reportShadowHits(task)
	}
	if !d.Duplicate && slices.Contains(request.Scopes, agentScope) {
		event := eventOf(events.Agent, request)
		event.Intent, event.Status = request.Intent, events.Allowed
		if !d.Allowed {
			event.Status, event.Reason, event.Rule, event.From = events.Refused, d.Reason, d.Rule, request.IP
		}
		r.Events.Emit(event)
	}
}

// eventOf returns an event that says who asked for what. It has an address only for an anonymous
// hit, where the alerts have nothing else to know the caller by.
func eventOf(kind events.Type, request *check.Request) events.Event {
	event := events.Event{
		Type: kind, Resource: request.Resource, Service: request.Service,
		Tenant: request.Tenant, User: request.User, Principal: request.PrincipalLabel(), KeyName: request.Issued.Name,
	}
	if kind == events.Hit {
		event.From = request.IP
		if request.Anonymous() {
			event.IP = request.IP
		}
	}
	return event
}

func (r *Reporter) reportHit(task *engine.Task, d *subjects.Decision) {
	event := eventOf(events.Hit, task.Call.Request)
	event.Rule, event.Reason, event.Limit = d.Rule, d.Reason, d.Limit
	r.Events.Emit(event)

	if line := r.sampledLog.Check(zap.InfoLevel, "rate limit hit"); line != nil {
		var count int64 // What the counter would hold had the check been admitted.
		if deciding := task.DecidingGate(); deciding >= 0 {
			count = task.Usage()[deciding].Used + task.Gates[deciding].Amount
		}
		line.Write(
			zap.String("subject", cmp.Or(event.Principal, event.IP, event.Tenant)), zap.Int64("count", count), zap.Int64("limit", d.Limit),
			zap.String("rule", d.Rule), zap.String("resource", d.Resource), zap.String("tenant", event.Tenant),
		)
	}
}

// reportShadowHits emits a hit for each shadow rule that would have refused the check.
func (r *Reporter) reportShadowHits(task *engine.Task) {
	event := eventOf(events.Hit, task.Call.Request)
	event.Shadow = true
	emit := func(rule string, reason subjects.Reason, limit int64) {
		event.Rule, event.Reason, event.Limit = rule, reason, limit
		r.Events.Emit(event)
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

func (r *Reporter) reportBypass(task *engine.Task) {
	event := eventOf(events.Bypass, task.Call.Request)
	event.Bypass = task.Bypass.Name
	if task.Bypass.Audit {
		r.Events.Emit(event)
	}
	if line := r.sampledLog.Check(zap.InfoLevel, "rate limit bypassed"); line != nil {
		line.Write(zap.String("bypass", event.Bypass), zap.String("subject", event.Principal), zap.String("resource", event.Resource))
	}
}
