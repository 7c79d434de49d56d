package service

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
	"github.com/weir/weir/subjects"
)

func (s *service) subscribeAdmin(add func(*nats.Subscription, error)) {
	for _, kind := range []overrides.Kind{overrides.Tier, overrides.Limit, overrides.Block} {
		add(rpc.Handle(s.NATS, kind.SetSubject(), func(ctx context.Context, r overrides.Request) (overrides.Change, error) {
			return s.set(ctx, kind, r)
		}))
		add(rpc.Handle(s.NATS, kind.UnsetSubject(), func(ctx context.Context, r overrides.Request) (overrides.Change, error) {
			return s.unset(ctx, kind, r)
		}))
		add(rpc.Handle(s.NATS, kind.ListSubject(), func(_ context.Context, r overrides.ListRequest) (overrides.Listing, error) {
			return s.Overrides.List(kind, r.After, s.Engine.Now()), nil
		}))
	}
	add(rpc.Handle(s.NATS, limiteradmin.ResetSubject, s.reset))
	add(rpc.Handle(s.NATS, limiteradmin.ExplainSubject, s.explain))
	add(rpc.Handle(s.NATS, limiteradmin.PolicySubject, func(context.Context, struct{}) (policy.Document, error) {
		return s.Engine.Policy().Document(), nil
	}))
	add(s.NATS.Subscribe(limiteradmin.StatusSubject, s.statusHandler()))
}

func (s *service) set(ctx context.Context, kind overrides.Kind, r overrides.Request) (overrides.Change, error) {
	change, err := r.Change(kind, s.Engine.Policy(), s.Engine.Now())
	if err == nil {
		err = s.Overrides.Put(ctx, change)
	}
	if err == nil {
		s.auditChange("set", change, r.By)
	}
	return change, err
}

func (s *service) unset(ctx context.Context, kind overrides.Kind, r overrides.Request) (overrides.Change, error) {
	change, err := r.Target(kind)
	if err == nil {
		change, err = s.Overrides.Delete(ctx, change)
	}
	if err == nil {
		s.auditChange("unset", change, r.By)
	}
	return change, err
}

func (s *service) auditChange(verb string, change overrides.Change, by string) {
	event := events.Event{
		Act: string(change.Kind) + "." + verb, By: by,
		Tenant: change.Tenant, User: change.User, Rule: change.Rule, Detail: change.Tier + change.Limit,
	}
	if change.IP != "" {
		event.Detail = "a network"
	} else if change.Fingerprint != "" {
		event.Detail, event.Principal = "a token", check.Token+":"+change.Fingerprint
	}
	if change.Anonymous {
		event.Detail += " (anonymous only)"
	}
	if !change.Until.IsZero() {
		event.Detail += " until " + change.Until.Format(time.RFC3339)
	}
	s.audit(event, zap.String("ip", change.IP))
}

func (s *service) audit(event events.Event, more ...zap.Field) {
	event.Type, event.Detail = events.Admin, strings.TrimSpace(event.Detail)
	s.Events.Emit(event)
	s.Logger.Info("operator act", append(more,
		zap.String("act", event.Act), zap.String("by", event.By), zap.String("tenant", event.Tenant),
		zap.String("subject", cmp.Or(event.Principal, event.User)), zap.String("rule", event.Rule), zap.String("detail", event.Detail),
	)...)
}

func (s *service) reset(ctx context.Context, r limiteradmin.Reset) (limiteradmin.ResetDone, error) {
	request, rules, err := s.resetCounters(ctx, r, false)
	if request != nil {
		text, _ := json.Marshal(r) // It was decoded a moment ago.
		s.tellPeers(peerReset, text)
	}
	if err == nil {
		s.audit(events.Event{
			Act: "reset", By: r.By, Rule: check.Name(r.Rule), Detail: fmt.Sprintf("counters: %d", len(rules)),
			Tenant: request.Tenant, User: request.User, Principal: request.PrincipalLabel(),
		})
	}
	return limiteradmin.ResetDone{Rules: rules}, err
}

// resetCounters returns no request if that was wrong.
func (s *service) resetCounters(ctx context.Context, r limiteradmin.Reset, local bool) (*check.Request, []string, error) {
	rule := check.Name(r.Rule)
	if rule != "" {
		if err := s.Engine.Policy().CheckRule(rule); err != nil {
			return nil, nil, rpc.Errorf(subjects.BadRequest, "rule: %v", err)
		}
	}
	if len(r.By) > check.MaxIDBytes {
		return nil, nil, rpc.Errorf(subjects.TooLarge, "by: is up to %d bytes", check.MaxIDBytes)
	}
	named := r.Check.Resource
	r.Check.Resource = cmp.Or(named, "any")
	text, _ := json.Marshal(r.Check) // It was decoded a moment ago.
	request, err := check.Parse(text)
	if err != nil {
		return nil, nil, err
	}
	request.Resource = named

	rules, err := s.Engine.Reset(ctx, request, rule, local)
	if err == nil && len(rules) == 0 {
		return nil, nil, rpc.Errorf(subjects.BadRequest, "check: no counter is kept by these fields alone; give all that the rule's per names")
	}
	s.refusals.forgetAll()
	return request, rules, err
}

func (s *service) explain(ctx context.Context, r limiteradmin.Explain) (explained limiteradmin.Explained, err error) {
	if len(r.Check) == 0 {
		return explained, rpc.Errorf(subjects.BadRequest, "check: is required")
	}
	request, err := check.Parse(r.Check)
	if err != nil {
		return explained, err
	}
	explained.Explanation, err = s.Engine.Policy().Explain(request, r.Lease, s.Overrides, s.Engine.Now())
	if err != nil || r.Lease {
		return explained, err
	}
	request.Detail = true
	task, err := s.Engine.Plan(store.Peek, request)
	if err != nil {
		return explained, err
	}
	if task.NeedsStore() {
		s.Engine.Run(ctx, []*engine.Task{task})
	}
	explained.Decision = new(task.Decision(0))
	return explained, nil
}

func (s *service) statusHandler() nats.MsgHandler {
	var digested *policy.Policy
	var digest string
	return func(msg *nats.Msg) {
		if current := s.Engine.Policy(); current != digested {
			text, _ := json.Marshal(current.Document()) // Plain fields always encode.
			sum := sha256.Sum256(text)
			digested, digest = current, hex.EncodeToString(sum[:4])
		}
		rpc.Reply(msg, limiteradmin.Status{
			Replica: s.replica, Started: s.started.UTC(), Policy: digest, Store: s.StoreStatus(), Services: s.metrics.byService(),
		}, nil)
	}
}
