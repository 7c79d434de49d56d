package service

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/limiter/internal/store"
)

// explain says which rules apply, and adds the decision that the check would get. Nothing is charged.
func (s *service) explain(ctx context.Context, p *policy.Policy, r admin.Explain) (explained admin.Explained, err error) {
	if len(r.Check) == 0 {
		return explained, rpc.BadRequest("check: is required")
	}
	request, err := check.Parse(r.Check)
	if err != nil {
		return explained, err
	}
	identified := *request // The engine must get the check as it was sent.
	s.Engine.Identify(p, &identified)
	explained.Explanation, err = p.Explain(&identified, r.Lease, s.Overrides, s.Engine.Now())
	if err != nil || r.Lease {
		return explained, err
	}
	request.Detail = true
	task, err := s.Engine.Plan(store.Peek, request)
	if err != nil {
		return explained, err
	}
	s.addNotes(&explained.Explanation, task)
	if task.NeedsStore() {
		s.Engine.Run(ctx, []*engine.Task{task})
	}
	explained.Decision = new(task.Decision(0))
	return explained, nil
}

// addNotes tells an explanation what the policy alone cannot: which of the task's limits are lowered, and
// which of its counters are in a cooldown. The task must not have run, since a failing store removes gates.
func (s *service) addNotes(explanation *policy.Explanation, task *engine.Task) {
	gates := map[string]*policy.Gate{}
	for i := range task.Gates {
		gates[task.Gates[i].Rule.Name] = &task.Gates[i]
	}
	adaptations := s.Adaptations()
	for i := range explanation.Rules {
		explained := &explanation.Rules[i]
		gate := gates[explained.Rule]
		if gate == nil {
			continue
		}
		var notes []string
		if adapted := task.Adaptation(gate); gate.Limit.Count < adapted.Usual {
			note := fmt.Sprintf("lowered from %s by %s", explained.Limit, adapted.By.Name)
			if at := slices.IndexFunc(adaptations, func(a admin.Adaptation) bool { return a.Name == adapted.By.Name }); at >= 0 {
				note += fmt.Sprintf(" (factor %.2g): %s", adapted.Factor, adaptations[at].Cause)
			}
			explained.Limit, notes = gate.Limit.String(), append(notes, note)
		}
		if until := task.CooldownUntil(gate.Rule); !until.IsZero() {
			notes = append(notes, "in a cooldown until "+until.UTC().Format(time.RFC3339))
		}
		explained.Note = strings.Join(notes, "; ")
	}
}
