package service

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
	"github.com/weir/weir/subjects"
)

// explain says which rules apply, and adds the decision that the check would get. Nothing is charged.
func (s *service) explain(ctx context.Context, r admin.Explain) (explained admin.Explained, err error) {
	if len(r.Check) == 0 {
		return explained, rpc.BadRequest("check: is required")
	}
	request, err := check.Parse(r.Check)
	if err != nil {
		return explained, err
	}
	explained, _, err = s.explainRequest(ctx, request, r.Lease)
	return explained, err
}

// explainRequest leaves the request as the engine saw it, with what its key and the prices add.
func (s *service) explainRequest(ctx context.Context, request *check.Request, lease bool) (explained admin.Explained, _ *engine.Task, _ error) {
	task, err := s.Engine.PlanLook(request, lease)
	if err != nil {
		return explained, nil, err
	}
	if explained.Explanation, err = task.Policy.Explain(task.Call.Request, lease, s.Overrides, s.Engine.Now()); err != nil {
		return explained, nil, err
	}
	s.addNotes(&explained.Explanation, task)
	s.Engine.Look(ctx, task)
	explained.Decision, explained.Blocks = new(task.Decision(0)), s.Overrides.BlocksOn(task.Call.Request, s.Engine.Now())
	for i := range task.Gates {
		if rule := task.Gates[i].Rule; rule.Block > 0 && !task.Usage()[i].Allowed && task.Reason(i) == subjects.Limited {
			addNote(&explained.Explanation, rule, "a call before then starts a block of "+policy.FormatDuration(rule.Block))
		}
	}
	return explained, task, nil
}

// addNotes tells an explanation what the policy alone cannot: which of the task's limits are lowered, and
// which of its counters are in a cooldown. The task must not have run, since a failing store removes gates.
func (s *service) addNotes(explanation *policy.Explanation, task *engine.Task) {
	for i := range task.Gates {
		gate := &task.Gates[i]
		if why := s.whyLowered(task, gate); why != "" {
			addNote(explanation, gate.Rule, why)
			explanation.Of(gate.Rule).Limit = gate.Limit.String()
		}
		if until := task.CooldownUntil(gate.Rule); !until.IsZero() {
			addNote(explanation, gate.Rule, "in a cooldown until "+until.UTC().Format(time.RFC3339))
		}
	}
}

func addNote(explanation *policy.Explanation, rule *policy.Rule, note string) {
	explained := explanation.Of(rule)
	explained.Note = strings.TrimPrefix(explained.Note+"; "+note, "; ")
}

// whyLowered is empty if the gate has its usual limit.
func (s *service) whyLowered(task *engine.Task, gate *policy.Gate) string {
	adapted, usual := task.Adaptation(gate), gate.Limit
	if usual.Count = adapted.Usual; gate.Limit.Count >= usual.Count {
		return ""
	}
	why := fmt.Sprintf("lowered from %s by %s", usual, adapted.By.Name)
	for _, state := range s.Adaptations() {
		if state.Name == adapted.By.Name {
			why += fmt.Sprintf(" (factor %.2g): %s", adapted.Factor, state.Cause)
		}
	}
	return why
}
