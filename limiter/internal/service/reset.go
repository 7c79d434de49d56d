package service

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
)

// The reply to a reset lists up to maxSkipped rules, and its error names up to maxSkippedInError.
const maxSkipped, maxSkippedInError = 1000, 5

// reset clears counters in the store, and has the other replicas clear those in their memory.
func (s *service) reset(ctx context.Context, r admin.Reset) (admin.ResetDone, error) {
	request, rules, err := s.resetCounters(ctx, r, false)
	var peersErr error
	if request != nil {
		peersErr = s.AskPeers(ctx, peerReset, r, "limiter")
	}
	if err != nil {
		return admin.ResetDone{}, err
	}
	event := events.OperatorAct("reset", r.By, r.Reason)
	event.Rule, event.Detail = check.Name(r.Rule), fmt.Sprintf("counters: %d", len(rules))
	event.Tenant, event.User, event.Principal = request.Tenant, request.User, request.PrincipalLabel()
	event.AddressFingerprint, event.AccountFingerprint = events.AddressFingerprint(request.IP), events.AccountFingerprint(request.Account)
	s.audit(event)
	return admin.ResetDone{Rules: rules, Skipped: skippedRules(s.Engine.Policy(), request, event.Rule)}, peersErr
}

// resetCounters returns the parsed check and the names of the rules that were reset. The check is nil
// if the request was invalid. With local set, it clears only this replica's memory.
func (s *service) resetCounters(ctx context.Context, r admin.Reset, local bool) (*check.Request, []string, error) {
	rule := check.Name(r.Rule)
	if rule != "" {
		if err := s.Engine.Policy().CheckRule(rule); err != nil {
			return nil, nil, rpc.BadRequest("rule: %v", err)
		}
	}
	// The fields are normalised by parsing them as a check, which needs a resource.
	resource := r.Check.Resource
	r.Check.Resource = cmp.Or(resource, "any")
	text, _ := json.Marshal(r.Check) // It was decoded a moment ago.
	request, err := check.Parse(text)
	if err != nil {
		return nil, nil, err
	}
	request.Resource = resource
	// An issued key is counted under its hash. Its owner is left out, whose counters were not asked for.
	if _, hash := s.Engine.Keys.Find(request.APIKey); hash != "" {
		request.APIKey = hash
	}

	record := s.Meter.BeginReset(ctx, request, rule, local)
	rules, err := s.Engine.Reset(ctx, request, rule, local)
	if err == nil {
		record(rules)
	}
	if err == nil && len(rules) == 0 {
		return nil, nil, nothingToReset(skippedRules(s.Engine.Policy(), request, rule))
	}
	s.pipeline.ForgetRefusals()
	return request, rules, err
}

// skippedRules returns the rules that a reset was meant for, but whose counters it cannot find. A
// counter's key is a hash of all the fields in its rule's per, so some of them are not enough.
func skippedRules(p *policy.Policy, request *check.Request, onlyRule string) (skipped []admin.SkippedRule) {
	call := policy.Call{Request: request, AppliedTier: request.Tier}
	for _, rule := range p.Rules {
		meant := rule.Name == onlyRule || (onlyRule == "" && rule.CountsCallerOf(call))
		if needs := rule.Lacking(call); meant && rule.Limited && len(needs) > 0 && len(skipped) < maxSkipped {
			skipped = append(skipped, admin.SkippedRule{Rule: rule.Name, Needs: needs})
		}
	}
	return skipped
}

func nothingToReset(skipped []admin.SkippedRule) error {
	advice := "give all that the rule's per names"
	if len(skipped) > 0 {
		var needs []string
		for _, rule := range skipped[:min(len(skipped), maxSkippedInError)] {
			needs = append(needs, rule.Rule+" also needs "+strings.Join(rule.Needs, " and "))
		}
		advice = strings.Join(needs, "; ")
	}
	return rpc.BadRequest("check: no counter is kept by these fields alone; %s", advice)
}
