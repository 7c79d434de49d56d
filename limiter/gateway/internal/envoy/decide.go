package envoy

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// descriptorCheck is the check for one descriptor.
type descriptorCheck struct {
	subjects.Check
	// Hits is the check's cost. Unlike Cost it is sent when it is 0, which asks whether any room is left.
	Hits int64 `json:"cost"`
	// ownHits says that the descriptor gave the hits, and not the request. Proxies report what has been
	// used in that way, such as the tokens of a reply.
	ownHits bool
}

func (s *Server) checksOf(request *rls.RateLimitRequest) []descriptorCheck {
	checks := make([]descriptorCheck, len(request.GetDescriptors()))
	for i, descriptor := range request.GetDescriptors() {
		if descriptor.GetLimit() != nil {
			s.warnOfOverride.Do(func() {
				s.cfg.Logger.Warn("a descriptor has a limit of its own, which is ignored: limits come from the policy")
			})
		}
		c := &checks[i]
		c.Check, c.Hits = checkOf(request.GetDomain(), descriptor.GetEntries()), int64(max(1, request.GetHitsAddend()))
		// A tenant can have a window of its own, which only the decision's headers tell.
		c.Headers = c.Tenant != ""
		if own := descriptor.GetHitsAddend(); own != nil {
			c.Hits, c.ownHits = int64(min(own.GetValue(), check.MaxAmount)), true
		}
		if descriptor.GetIsNegativeHits() {
			c.Hits = 0
		}
	}
	return checks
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

var (
	errTooLate     = errors.New("no answer came within the time that Envoy waits; raise its timeout")
	errNotFromWeir = errors.New("something else answered; does a stream cover Weir's subjects?")
)

// decideInTime returns a decision for each check by the due time. The limiter's work is not cancelled
// with the call, because a request that Envoy has let through still has to be counted.
func (s *Server) decideInTime(ctx context.Context, due time.Time, weir *client.Client, p *policy.Policy, checks []descriptorCheck) []subjects.Decision {
	var terms check.Group
	var late <-chan time.Time
	if !due.IsZero() {
		late = time.After(time.Until(due))
		if s.canDelay(p) {
			terms.MaxDelay = max(1, time.Until(due)/2) // The other half is for asking.
		}
	}
	decided := make(chan []subjects.Decision, 1)
	go func() { decided <- s.decide(context.WithoutCancel(ctx), weir, p, checks, terms) }()
	select {
	case decisions := <-decided:
		return decisions
	case <-late:
		s.cfg.Unreachable(errTooLate)
		return withoutLimiter(p, checks)
	}
}

// delayingPolicy says whether a policy has a leaky bucket.
type delayingPolicy struct {
	policy *policy.Policy
	delays bool
}

func (s *Server) canDelay(p *policy.Policy) bool {
	known := s.delaying.Load()
	if known == nil || known.policy != p {
		known = &delayingPolicy{p, slices.ContainsFunc(p.Rules, func(rule *policy.Rule) bool { return rule.Algorithm == policy.LeakyBucket })}
		s.delaying.Store(known)
	}
	return known.delays
}

// decide charges all the checks or none, except that a descriptor's own hits are always charged. It refuses
// what cannot be judged, because an error would make Envoy let the request through.
func (s *Server) decide(ctx context.Context, weir *client.Client, p *policy.Policy, checks []descriptorCheck, terms check.Group) []subjects.Decision {
	if only := checks[0]; len(checks) == 1 && only.Hits == 1 && !only.ownHits && terms.MaxDelay == 0 {
		decision, err := weir.Check(ctx, only.Check) // It can share a message with the checks of other requests.
		s.noteRejection(err)
		return []subjects.Decision{decision}
	}
	decisions, err := s.askTogether(ctx, checks, terms)
	if err != nil {
		s.cfg.Unreachable(err)
		return withoutLimiter(p, checks)
	}
	if slices.ContainsFunc(decisions, func(d subjects.Decision) bool { return !d.Allowed }) {
		s.chargeOwnHits(ctx, checks, decisions)
	}
	return decisions
}

// chargeOwnHits charges what the descriptors of a refused request report as used.
func (s *Server) chargeOwnHits(ctx context.Context, checks []descriptorCheck, decisions []subjects.Decision) {
	// Each goes alone, so that one which the limiter rejects or blocks does not spare the others.
	for i := range checks {
		if !checks[i].ownHits || checks[i].Hits == 0 {
			continue
		}
		if _, err := s.askTogether(ctx, checks[i:i+1], check.Group{Spent: true}); err != nil {
			s.cfg.Unreachable(err)
			return
		}
		decisions[i].Remaining = max(0, decisions[i].Remaining-checks[i].Hits)
	}
}

// askTogether sends the checks as one group. Its error means that no limiter answered.
func (s *Server) askTogether(ctx context.Context, checks []descriptorCheck, terms check.Group) ([]subjects.Decision, error) {
	if !s.cfg.NATS.IsConnected() { // NATS would keep the message, and charge a request that is long over.
		return nil, nats.ErrDisconnected
	}
	ctx, cancel := context.WithTimeout(ctx, s.cfg.Timeout)
	defer cancel()
	msg := nats.NewMsg(subjects.BatchSubject)
	msg.Data, _ = json.Marshal(checks) // Strings and numbers always encode.
	msg.Header.Set(check.GroupHeader, terms.String())
	if parent := trace.ParentOf(ctx); parent != "" {
		msg.Header.Set(trace.HeaderName, parent)
	}
	decisions := make([]subjects.Decision, len(checks))
	reply, err := s.cfg.NATS.RequestMsgWithContext(ctx, msg)
	if errors.Is(err, nats.ErrMaxPayload) {
		s.noteRejection(err)
		return decisions, nil
	} else if err != nil {
		return nil, err
	}
	var parts []json.RawMessage
	if json.Unmarshal(reply.Data, &parts) != nil { // An error for the whole batch is one for each check.
		parts = slices.Repeat([]json.RawMessage{reply.Data}, len(checks))
	}
	if len(parts) != len(checks) {
		return nil, errNotFromWeir
	}
	for i, part := range parts {
		if json.Unmarshal(part, &decisions[i]) == nil && (decisions[i].Allowed || decisions[i].Reason != "") {
			continue
		}
		var failure subjects.ErrorReply
		if json.Unmarshal(part, &failure) != nil || failure.Error == nil {
			return nil, errNotFromWeir
		}
		s.noteRejection(failure.Error)
	}
	return decisions, nil
}

func (s *Server) noteRejection(err error) {
	if err != nil {
		s.warnOfRejection.Do(func() { s.cfg.Logger.Warn("refusing a descriptor that cannot be judged", zap.Error(err)) })
	}
}

// withoutLimiter decides as on_unreachable says, but passes no key that might have to be rejected.
func withoutLimiter(p *policy.Policy, checks []descriptorCheck) []subjects.Decision {
	closed := p.Gateway.OnUnreachable == policy.FailClosed ||
		(p.Gateway.RejectsUnknownKeys() && slices.ContainsFunc(checks, func(c descriptorCheck) bool { return c.APIKey != "" }))
	return slices.Repeat([]subjects.Decision{{Allowed: !closed, Degraded: true}}, len(checks))
}
