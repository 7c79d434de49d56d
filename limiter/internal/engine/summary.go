package engine

import (
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// summary describes the rule that refused the task. It is nil if the refusal is not a rule's.
func (t *Task) summary() *subjects.RuleSummary {
	if t.refusedBy != nil {
		return t.refusedBy.Summary(t.Call, t.refusedBy.Limit)
	}
	deciding := t.DecidingGate()
	if deciding < 0 {
		return nil
	}
	return t.Gates[deciding].Rule.Summary(t.Call, t.Gates[deciding].Limit)
}

// maxRuleTextBytes is more than the description of any one of the task's rules can add to its
// decision: the unit in the headers, and the summary.
func (t *Task) maxRuleTextBytes() int {
	const (
		escapedByte   = len(`\u0000`)
		summaryFrame  = 120
		summaryFields = 2 // Covers and Requires
	)
	if !t.Call.Headers && !t.Call.Detail {
		return 0
	}
	longestNames := 0
	measure := func(rule *policy.Rule) {
		names := len(rule.Unit)
		if t.Call.Detail {
			names += len(rule.Unit)
			for _, field := range rule.Per {
				names += len(field.Name) + 1
			}
		}
		longestNames = max(longestNames, names)
	}
	if t.refusedBy != nil {
		measure(t.refusedBy)
	}
	for _, rule := range t.Unmet {
		measure(rule)
	}
	for i := range t.Gates {
		measure(t.Gates[i].Rule)
	}
	if !t.Call.Detail {
		return longestNames * escapedByte
	}
	return summaryFrame + (longestNames+summaryFields*policy.MaxSummaryTextBytes)*escapedByte
}
