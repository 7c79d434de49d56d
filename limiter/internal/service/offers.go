package service

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// offers returns the commands that would help a refused call, if there are any.
func (s *service) offers(ctx context.Context, task *engine.Task, explained *admin.Explained) (offers []admin.Offer) {
	decision := explained.Decision
	switch {
	case decision.Allowed || decision.Degraded:
		return nil
	case len(explained.Blocks) > 0:
		for _, block := range explained.Blocks {
			offers = append(offers, admin.Offer{Text: "To lift the block:", Command: "weir block remove " + blockFlags(block)})
		}
		return offers
	case decision.Reason == subjects.Limited || decision.Reason == subjects.OverCapacity || decision.Reason == subjects.Blocked:
		if offers = s.offerRelease(task); offers == nil {
			return s.offerRoom(ctx, task)
		}
	}
	return offers
}

func blockFlags(block overrides.Change) string {
	flags := admin.Flag("--tenant", block.Tenant)
	switch {
	case block.IP != "":
		flags = admin.Flag("--ip", block.IP)
	case block.User != "":
		flags = admin.Flag("--user", block.User)
	case block.Fingerprint != "":
		flags = admin.Flag("--fingerprint", block.Fingerprint)
	}
	if block.Anonymous {
		flags += " --anonymous"
	}
	return flags
}

// offerRelease offers to end each cooldown and each rule's block that holds the call, since no limit would.
func (s *service) offerRelease(task *engine.Task) (offers []admin.Offer) {
	for i := range task.Gates {
		gate := &task.Gates[i]
		if gate.Rule.Shadow || !task.Usage()[i].Blocked {
			continue
		}
		if flags, known := resetFlags(gate.Rule, task.Call.Request); known && !gate.Rule.Meter {
			offers = append(offers, admin.Offer{
				Text:    "To let it back in, and forget what it has used of " + gate.Rule.Name + ":",
				Command: "weir reset " + admin.Flag("--rule", gate.Rule.Name) + flags,
			})
		} else if !task.CooldownUntil(gate.Rule).IsZero() {
			offers = append(offers, admin.Offer{
				Text:    "To end the cooldown, after which the limit of " + gate.Rule.Name + " still applies:",
				Command: "weir cooldown lift " + admin.Argument(gate.Counter),
			})
		}
	}
	return offers
}

// resetFlags names a rule's counter to `weir reset`. It fails if that takes a token or a key, which are never shown.
func resetFlags(rule *policy.Rule, r *check.Request) (flags string, known bool) {
	values := map[string]string{
		"user": r.User, "tenant": r.Tenant, "ip": r.Addr.String(), "account": r.Account, "node": r.Node,
		"resource": r.Resource, "service": r.Service, "operation": r.Operation,
	}
	named := map[string]string{}
	for _, field := range rule.Per {
		name := field.Name
		switch name {
		case "principal":
			name, _ = r.Principal()
		case "subnet":
			name = "ip"
		}
		if named[name] = values[name]; values[name] == "" {
			return "", false
		}
	}
	if r.Tenant != "" && len(named) > 0 {
		named["tenant"] = r.Tenant // A tenant's own limit can have a counter of its own.
	}
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(named)) {
		text.WriteString(" " + admin.Flag("--"+name, named[name]))
	}
	return text.String(), true
}

// offerRoom offers higher limits for the call's tenant, if a trial shows that the call would then pass.
func (s *service) offerRoom(ctx context.Context, task *engine.Task) (offers []admin.Offer) {
	request, limits := *task.Call.Request, map[string]policy.Limit{}
	for i := range task.Gates {
		gate := &task.Gates[i]
		if gate.Rule.Shadow || gate.Limit.Unlimited || task.Usage()[i].Allowed {
			continue
		}
		limit, possible := s.higherLimit(task, gate)
		if !possible {
			return nil
		}
		limits[gate.Rule.Name] = limit
		offers = append(offers, admin.Offer{
			Text:    fmt.Sprintf("If the use is fair, raise %s for two hours, for everyone in the tenant:", gate.Rule.Name),
			Command: fmt.Sprintf("weir limit set --for 2h %s %s %s", admin.Argument(request.Tenant), gate.Rule.Name, admin.Argument(limit.String())),
		})
	}
	raised := s.Engine.WithLimits(request.Tenant, limits)
	trial, err := raised.PlanLook(&request, task.Kind == store.Acquire)
	if err != nil {
		return nil
	}
	if raised.Look(ctx, trial); !trial.Decision(0).Allowed || trial.Degraded {
		return nil
	}
	return offers
}

// higherLimit returns twice a gate's limit. A tenant's own limit holds whatever the tier, so it returns more if
// any tier has more. It fails if that would still cut someone's limit, or replace a live one.
func (s *service) higherLimit(task *engine.Task, gate *policy.Gate) (limit policy.Limit, possible bool) {
	request, now := *task.Call.Request, s.Engine.Now()
	if request.Tenant == "" || !s.Overrides.LimitSince(request.Tenant, gate.Rule.Name, now).IsZero() {
		return limit, false
	}
	limit = gate.Limit
	limit.Count = 2 * (task.Adaptation(gate).Usual - gate.Granted)
	for request.Tier = range task.Policy.Tiers {
		other := task.Policy.LimitFor(gate.Rule, &request, s.Overrides, now)
		if other.Limit.Unlimited {
			return limit, false
		}
		limit.Count = max(limit.Count, other.Limit.Count-other.Granted)
	}
	return limit, limit.Count > 0 && limit.Count <= policy.MaxLimit
}
