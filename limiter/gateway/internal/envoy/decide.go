package envoy

import (
	"context"
	"errors"
	"slices"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// question is a request of Envoy's, as a check for each descriptor. A Cost of 0 asks whether any room is left.
type question struct {
	checks []subjects.Check
	// reported lists the checks whose descriptor gave hits of its own. Proxies report what has been used in
	// that way, such as the tokens of a reply.
	reported []int
}

func (s *Server) questionOf(request *rls.RateLimitRequest) question {
	q := question{checks: make([]subjects.Check, len(request.GetDescriptors()))}
	for i, descriptor := range request.GetDescriptors() {
		if descriptor.GetLimit() != nil {
			s.warnOfOverride.Do(func() {
				s.cfg.Logger.Warn("a descriptor has a limit of its own, which is ignored: limits come from the policy")
			})
		}
		c := &q.checks[i]
		*c = checkOf(request.GetDomain(), descriptor.GetEntries())
		// A tenant can have a window of its own, which only the decision's headers tell.
		c.Headers = c.Tenant != ""
		switch own := descriptor.GetHitsAddend(); {
		case descriptor.GetIsNegativeHits():
		case own == nil:
			c.Cost = int64(max(1, request.GetHitsAddend()))
		case own.GetValue() > 0:
			c.Cost, q.reported = int64(min(own.GetValue(), check.MaxAmount)), append(q.reported, i)
		}
	}
	return q
}

// answerBy is when the reply must leave, or the zero time if the caller has no deadline. Past its deadline
// Envoy admits the request, so a quarter of the time is left for the way back.
func answerBy(ctx context.Context) time.Time {
	deadline, limited := ctx.Deadline()
	if !limited {
		return time.Time{}
	}
	return deadline.Add(-time.Until(deadline) / 4)
}

var errTooLate = errors.New("no answer came within the time that Envoy waits; raise its timeout")

// decideInTime returns a decision for each check by the due time. The limiter's work is not cancelled
// with the call, because a request that Envoy has let through still has to be counted.
func (s *Server) decideInTime(ctx context.Context, due time.Time, weir *client.Client, p *policy.Policy, q question) []subjects.Decision {
	var terms check.Group
	uncancelled := context.WithoutCancel(ctx)
	if due.IsZero() {
		return s.decide(uncancelled, weir, p, q, terms)
	}
	if s.canDelay(p) {
		terms.MaxDelay = max(1, time.Until(due)/2) // The other half is for asking.
	}
	untilDue, cancel := context.WithDeadline(uncancelled, due)
	defer cancel()
	if len(q.reported) == 0 {
		return s.decide(untilDue, weir, p, q, terms)
	}
	// What was reported must be charged after a refusal, however late that comes.
	decided := make(chan []subjects.Decision, 1)
	go func(terms check.Group) { decided <- s.decide(uncancelled, weir, p, q, terms) }(terms)
	select {
	case decisions := <-decided:
		return decisions
	case <-untilDue.Done():
		s.cfg.Unreachable(errTooLate)
		return withoutLimiter(p, q.checks)
	}
}

// delayingPolicy says whether a policy has a rule that delays calls.
type delayingPolicy struct {
	policy *policy.Policy
	delays bool
}

func (s *Server) canDelay(p *policy.Policy) bool {
	known := s.delaying.Load()
	if known == nil || known.policy != p {
		known = &delayingPolicy{p, slices.ContainsFunc(p.Rules, func(rule *policy.Rule) bool { return rule.Algorithm == policy.LeakyBucket || rule.Wait > 0 })}
		s.delaying.Store(known)
	}
	return known.delays
}

// decide charges all the checks or none, except that a descriptor's own hits are always charged. It refuses
// what cannot be judged, because an error would make Envoy let the request through.
func (s *Server) decide(ctx context.Context, weir *client.Client, p *policy.Policy, q question, terms check.Group) []subjects.Decision {
	decisions, err := weir.CheckGroup(ctx, terms, q.checks)
	if !s.wasAnswered(err) {
		return withoutLimiter(p, q.checks)
	}
	if !slices.ContainsFunc(decisions, func(d subjects.Decision) bool { return !d.Allowed }) {
		return decisions
	}
	// Each goes alone, so that one which the limiter rejects or blocks does not spare the others.
	for _, i := range q.reported {
		if _, err := weir.CheckGroup(ctx, check.Group{Spent: true}, q.checks[i:i+1]); !s.wasAnswered(err) {
			break
		}
		decisions[i].Remaining = max(0, decisions[i].Remaining-q.checks[i].Cost)
	}
	return decisions
}

// wasAnswered reports the error of a group, and says whether its decisions stand. They do if a check was rejected.
func (s *Server) wasAnswered(err error) bool {
	switch {
	case errors.Is(err, client.ErrUnreachable):
		s.cfg.Unreachable(err)
		return false
	case errors.Is(err, context.DeadlineExceeded):
		s.cfg.Unreachable(errTooLate)
		return false
	case err != nil:
		s.warnOfRejection.Do(func() { s.cfg.Logger.Warn("refusing a descriptor that cannot be judged", zap.Error(err)) })
	}
	return true
}

// withoutLimiter decides as on_unreachable says, but passes no key that might have to be rejected.
func withoutLimiter(p *policy.Policy, checks []subjects.Check) []subjects.Decision {
	closed := p.Gateway.OnUnreachable == policy.FailClosed ||
		(p.Gateway.RejectsUnknownKeys() && slices.ContainsFunc(checks, func(c subjects.Check) bool { return c.APIKey != "" }))
	return slices.Repeat([]subjects.Decision{{Allowed: !closed, Degraded: true}}, len(checks))
}
