package service

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/internal/engine"
)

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
