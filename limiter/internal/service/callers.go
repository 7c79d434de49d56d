package service

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/lastcall"
	"github.com/weir/weir/limiter/internal/pipeline"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

// callRecorder is the observer that remembers what callers last asked.
type callRecorder struct{ calls *lastcall.Table }

func (r callRecorder) Observe(outcome *pipeline.Outcome) {
	// A shed check says nothing of its caller, and an overloaded replica has no time for it.
	if task := outcome.Task; outcome.IsAttempt() && outcome.Decision.Reason != subjects.Overloaded {
		r.calls.Remember(task.Call.Request, outcome.Text, task.Kind == store.Acquire, outcome.Decision, task.DecidedAt().Add(outcome.Age))
	}
}

// judgeCalls finds what a caller lately asked this replica, and says how each call would be answered now.
func (s *service) judgeCalls(ctx context.Context, pager *admin.PolicyPager, r admin.CallsRequest) (admin.Calls, error) {
	reply := admin.Calls{Source: s.source(pager), Calls: []admin.JudgedCall{}}
	wanted, identity, err := callerIn(r)
	if err != nil {
		return reply, err
	}
	var calls []lastcall.Call
	calls, reply.Total = s.lastCalls.Find(wanted, admin.MaxCalls, s.Engine.Now())
	for i, call := range calls {
		judged, request := s.judge(ctx, call)
		reply.Calls = append(reply.Calls, judged)
		if i == 0 && request != nil {
			identity = withTermsOf(request, judged.Explained.Tier, r, identity)
		}
	}
	if r.Tenant != "" {
		reply.Tier = s.Overrides.Tier(pager.Policy, r.Tenant, s.Engine.Now())
		reply.CycleDay = cmp.Or(s.Overrides.OwnCycleDay(r.Tenant), pager.Policy.Tenants[r.Tenant].CycleDay)
	}
	if identity != nil {
		if reply.Usage, err = s.usageOf(ctx, identity); err != nil {
			reply.UsageError = err.Error()
		}
	}
	return reply, nil
}

// callerIn returns the test for a request's caller, and the fields that name its counters, if the request has them.
func callerIn(r admin.CallsRequest) (wanted func(lastcall.Caller) bool, identity *check.Request, err error) {
	identity = &check.Request{Check: subjects.Check{Tenant: r.Tenant, User: r.User, APIKey: r.APIKey}}
	given := slices.DeleteFunc([]string{r.Tenant, r.User, r.Fingerprint, r.APIKey, r.IP}, func(field string) bool { return field == "" })
	switch {
	case len(given) != 1:
		return nil, nil, rpc.BadRequest("give exactly one of tenant, user, fingerprint, api_key and ip")
	case r.Tenant != "":
		return func(c lastcall.Caller) bool { return c.Tenant == r.Tenant }, identity, nil
	case r.User != "":
		return func(c lastcall.Caller) bool { return c.User == r.User }, identity, nil
	case r.APIKey != "":
		return func(c lastcall.Caller) bool { return c.APIKey == r.APIKey }, identity, nil
	case r.Fingerprint != "":
		return func(c lastcall.Caller) bool {
			ids := check.Request{Check: subjects.Check{Token: c.Token, APIKey: c.APIKey}}
			return slices.Contains(ids.Fingerprints(), r.Fingerprint)
		}, nil, nil
	}
	network, err := check.ParseNetwork(r.IP)
	if err != nil {
		return nil, nil, rpc.BadRequest("ip: %v", err)
	}
	if identity = nil; network.Bits() >= check.ClientNetwork(network.Addr()).Bits() {
		identity = check.Described(subjects.Check{}, network.Addr())
	}
	return func(c lastcall.Caller) bool { return network.Contains(c.Addr) }, identity, nil
}

// withTermsOf gives an identity the tenant and the tier of its latest call, on which its limits depend. A
// user, token or key takes all that the call says of its caller.
func withTermsOf(latest *check.Request, tier string, r admin.CallsRequest, identity *check.Request) *check.Request {
	if r.Tenant == "" && r.IP == "" {
		identity = new(*latest)
		identity.Resource, identity.Service, identity.Operation, identity.ID = "", "", "", ""
		return identity
	}
	if identity != nil {
		identity.Tenant, identity.Tier = latest.Tenant, tier
	}
	return identity
}

// judge returns the call's check too, unless it cannot be judged.
func (s *service) judge(ctx context.Context, call lastcall.Call) (judged admin.JudgedCall, request *check.Request) {
	judged = admin.JudgedCall{At: call.At.UTC(), WasRefused: call.Refused, Lease: call.Lease}
	show := func(r *check.Request) {
		judged.Check, judged.Principal = r.Check, r.PrincipalLabel()
		judged.Check.ID, judged.Check.Detail, judged.Check.Headers = "", false, false
		for _, id := range []*string{&judged.Check.Token, &judged.Check.APIKey} {
			if *id != "" {
				*id = check.Fingerprint(*id)
			}
		}
		if judged.Check.IP = ""; r.Addr != (netip.Addr{}) {
			judged.Check.IP = r.Addr.String()
		}
	}
	show(&check.Request{Check: subjects.Check{Tenant: call.Tenant, User: call.User, Token: call.Token, APIKey: call.APIKey}, Addr: call.Addr})
	if call.Text == "" {
		judged.Unjudged = fmt.Sprintf("a check of more than %d bytes is not kept", lastcall.MaxBytes)
		return judged, nil
	}
	var explained admin.Explained
	var task *engine.Task
	request, err := check.ParseAnyForm([]byte(call.Text))
	if err == nil {
		request.ID = "" // With it, the call would be a repeat.
		explained, task, err = s.explainRequest(ctx, request, call.Lease)
		show(request)
	}
	if err != nil {
		judged.Unjudged = err.Error()
		return judged, nil
	}
	explained.Rules = slices.DeleteFunc(explained.Rules, func(rule policy.RuleExplanation) bool { return !rule.Applies })
	judged.Explained, judged.Offers = &explained, s.offers(ctx, task, &explained)
	return judged, request
}

func (s *service) usageOf(ctx context.Context, identity *check.Request) (uses []admin.Use, err error) {
	query, err := s.Engine.PlanUsage(identity)
	if err != nil {
		return nil, err
	}
	lowered := map[string]string{}
	for _, task := range []*engine.Task{query.Counters, query.Leases} {
		for i := range task.Gates {
			lowered[task.Gates[i].Rule.Name] = s.whyLowered(task, &task.Gates[i])
		}
		if task.NeedsStore() {
			s.Engine.Run(ctx, []*engine.Task{task})
		}
	}
	reply, err := query.Reply()
	for _, usage := range reply.Usage {
		rule := query.Counters.Policy.Rule(usage.Rule)
		use := admin.Use{RuleUsage: usage, Algorithm: rule.Algorithm, Note: lowered[rule.Name]}
		for _, field := range rule.Per {
			use.Per = append(use.Per, field.Name)
		}
		uses = append(uses, use)
	}
	return uses, err
}

// waiters lists the callers to whom this replica has given a turn that is still to come.
func (s *service) waiters() (waiters []admin.Waiter) {
	for _, call := range s.lastCalls.Waiting(admin.MaxWaiters, s.Engine.Now()) {
		ids := check.Request{Check: subjects.Check{User: call.User, Token: call.Token, APIKey: call.APIKey}}
		waiter := admin.Waiter{Tenant: call.Tenant, Principal: ids.PrincipalLabel(), Turn: call.Turn.UTC()}
		if request, err := check.ParseAnyForm([]byte(call.Text)); err == nil {
			waiter.Resource, waiter.IP = request.Resource, request.IP
		}
		waiters = append(waiters, waiter)
	}
	return waiters
}

// source names this replica's process, and those whose limiters have another policy.
func (s *service) source(pager *admin.PolicyPager) admin.Source {
	source := admin.Source{Process: s.Guard.Heart.Process(), Policy: pager.Digest}
	for _, other := range s.Roster().Replicas {
		if other.State == admin.Running && other.Replica != s.Replica && other.Policy != "" && other.Policy != pager.Digest {
			source.Others = append(source.Others, other.Process)
		}
	}
	return source
}
