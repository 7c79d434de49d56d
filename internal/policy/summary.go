package policy

import (
	"fmt"
	"strings"

	"github.com/weir/weir/subjects"
)

// MaxSummaryTextBytes bounds the Covers and the Requires of a rule's summary.
const MaxSummaryTextBytes = 200

// Summary describes the rule to a caller whom it has refused under the given limit.
//
// An end user may read it, so it shows only conditions on what is being called. The values of other
// conditions, such as users, tokens and networks, are left out.
func (r *Rule) Summary(call Call, limit Limit) *subjects.RuleSummary {
	summary := &subjects.RuleSummary{Unit: r.Unit, Period: limit.period(), Per: r.perNames(), Covers: shortened(r.Match.covers())}
	if unmet := r.Require.firstUnmet(call); unmet != nil {
		summary.Requires = shortened(unmet.field.Name)
		if unmet.field.Name == scopesField {
			summary.Requires = shortened("the scope " + strings.Join(unmet.written, " or "))
		}
	}
	return summary
}

// covers puts the conditions on what is being called in words. It is empty if any call may fit.
func (a AnyOf) covers() string {
	var alternatives []string
	for _, matcher := range a {
		var covers []string
		for i := range matcher {
			switch c := &matcher[i]; c.field.Name {
			case "resource", "service", "operation":
				covers = append(covers, c.String())
			}
		}
		if len(covers) == 0 {
			return ""
		}
		alternatives = append(alternatives, strings.Join(covers, " and "))
	}
	return strings.Join(alternatives, ", or ")
}

// period is the limit's window in words, such as "day" or "15 minutes". It is empty if there is none.
func (l Limit) period() string {
	switch count, unit := l.windowInUnits(); count {
	case 0:
		return ""
	case 1:
		return unit.word
	default:
		return fmt.Sprintf("%d %ss", count, unit.word)
	}
}

func shortened(text string) string {
	const more = "..."
	if len(text) <= MaxSummaryTextBytes {
		return text
	}
	return strings.ToValidUTF8(text[:MaxSummaryTextBytes-len(more)], "") + more
}
