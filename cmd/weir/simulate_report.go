package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/simulate"
	"github.com/weir/weir/subjects"
)

// shownCallers is how many callers of each list the text names. The JSON has more.
const shownCallers = 5

func printSimulation(term terminal, report *simulate.Report, draft *policy.Policy) {
	fmt.Fprintf(term.out, "%s from %s to %s UTC: %s allowed, %s refused%s.\n", counted(report.Checks, "check"),
		report.From.Format(time.DateTime), report.To.Format(time.DateTime),
		grouped(report.Allowed), grouped(report.Refused), shareOf(report.Refused, report.Checks))
	printSimulatedRules(term, report.Rules, draft)
	for _, rule := range report.Rules {
		heading := "Refused most by " + rule.Rule
		if rule.Shadow {
			heading += ", if it were enforced"
		}
		printCallers(term, heading, rule.Top)
	}
	if report.Against != nil {
		printChanges(term, report)
	}
}

func printSimulatedRules(term terminal, rules []simulate.Rule, draft *policy.Policy) {
	rows := [][]string{{"RULE", "LIMIT", "CHECKS", "REFUSED", "CALLERS", "MEDIAN", "P99", "MOST"}}
	var notes, idle []string
	for _, rule := range rules {
		if rule.Checks == 0 && rule.RefusedEarlier > 0 {
			notes = append(notes, fmt.Sprintf("%s counted nothing: another rule refused what it matches, as forbidden or not in the plan.", rule.Rule))
			continue
		}
		if rule.Checks == 0 && rule.Uncounted > 0 {
			notes = append(notes, fmt.Sprintf("%s counted nothing: what it matches has no %s.", rule.Rule, rule.Lacking))
			continue
		}
		if rule.Checks == 0 {
			idle = append(idle, rule.Rule)
			continue
		}
		if rule.Waited > 0 {
			longest := policy.FormatDuration(time.Duration(rule.LongestWaitMS) * time.Millisecond)
			notes = append(notes, fmt.Sprintf("%s would have made %s wait, for up to %s.", rule.Rule, counted(rule.Waited, "call"), longest))
		}
		row := []string{rule.Rule, describeLimit(draft.Rule(rule.Rule)), grouped(rule.Checks), grouped(rule.Refused), callerCount(rule.Refusals)}
		if use := rule.Use; use != nil {
			amount := grouped
			if draft.Rule(rule.Rule).Unit == subjects.MicroUSD {
				amount = subjects.Dollars
			}
			row = append(row, amount(use.Median), amount(use.P99), amount(use.Most))
		}
		rows = append(rows, row)
	}
	if len(rows) > 1 {
		fmt.Fprintln(term.out)
		term.table(rows)
		notes = append([]string{"MEDIAN, P99 and MOST are what one caller asked for in one window."}, notes...)
	}
	if len(idle) > shownCallers {
		notes = append(notes, counted(int64(len(idle)), "rule")+" matched nothing.")
	} else if len(idle) > 0 {
		notes = append(notes, "Matched nothing: "+strings.Join(idle, ", ")+".")
	}
	if len(notes) > 0 {
		fmt.Fprintf(term.out, "\n%s\n", strings.Join(notes, "\n"))
	}
}

func describeLimit(rule *policy.Rule) string {
	text := "-"
	if rule.Limited {
		text = rule.Limit.String()
	}
	if len(rule.ByTier) > 1 {
		text += " (by tier)"
	}
	if rule.Shadow {
		text += " (shadow)"
	}
	return text
}

func printChanges(term terminal, report *simulate.Report) {
	against := report.Against
	fmt.Fprintf(term.out, "\nThe current policy refuses %s. The draft newly refuses %s, and newly allows %s.\n",
		grouped(against.Refused), describeRefusals(against.NewlyRefused), describeRefusals(against.NewlyAllowed))
	var names []string
	refusals := map[string][2]int64{}
	for side, rules := range [][]simulate.Rule{against.Rules, report.Rules} {
		for _, rule := range rules {
			counts, listed := refusals[rule.Rule]
			if !listed {
				names = append(names, rule.Rule)
			}
			if !rule.Shadow {
				counts[side] = rule.Refused
			}
			refusals[rule.Rule] = counts
		}
	}
	rows := [][]string{{"REFUSED BY", "CURRENT", "DRAFT"}}
	for _, name := range names {
		if counts := refusals[name]; counts[0] != counts[1] {
			rows = append(rows, []string{name, grouped(counts[0]), grouped(counts[1])})
		}
	}
	if len(rows) > 1 {
		fmt.Fprintln(term.out)
		term.table(rows)
	}
	printCallers(term, "Newly refused", against.NewlyRefused.Top)
	printCallers(term, "Newly allowed", against.NewlyAllowed.Top)
}

func printCallers(term terminal, heading string, callers []simulate.Caller) {
	if len(callers) == 0 {
		return
	}
	fmt.Fprintf(term.out, "\n%s:\n", heading)
	var rows [][]string
	for _, caller := range callers[:min(len(callers), shownCallers)] {
		rows = append(rows, []string{"", caller.Caller, grouped(caller.Refused)})
	}
	term.table(rows)
}

func printSimulationWarnings(to io.Writer, report *simulate.Report, unreadable []string) {
	if report.Skipped > 0 {
		fmt.Fprintf(to, "warning: skipped %s:\n", counted(report.Skipped, "unreadable line"))
		for _, problem := range unreadable {
			fmt.Fprintln(to, " ", harmless(problem))
		}
		if more := report.Skipped - int64(len(unreadable)); more > 0 {
			fmt.Fprintf(to, "  and %s more\n", grouped(more))
		}
	}
	if report.Late > 0 {
		fmt.Fprintf(to, "warning: %s stood too far out of order, and counted at a later time; give logs as separate files, not joined into one\n",
			counted(report.Late, "line"))
	}
	for _, warning := range report.Warnings {
		fmt.Fprintln(to, "warning:", harmless(warning))
	}
}

func describeRefusals(refusals simulate.Refusals) string {
	if refusals.Refused == 0 {
		return "none"
	}
	callers := counted(refusals.Callers, "caller")
	if refusals.Estimated {
		callers = "about " + callers
	}
	return counted(refusals.Refused, "call") + " of " + callers
}

func callerCount(refusals simulate.Refusals) string {
	if refusals.Estimated {
		return "~" + grouped(refusals.Callers)
	}
	return grouped(refusals.Callers)
}

// shareOf gives a percentage in brackets, or nothing for a part of zero.
func shareOf(part, whole int64) string {
	switch {
	case part == 0:
		return ""
	case part*1000 < whole:
		return " (under 0.1%)"
	}
	return fmt.Sprintf(" (%.1f%%)", 100*float64(part)/float64(whole))
}

// counted writes "1 call" or "1,200 calls".
func counted(count int64, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return grouped(count) + " " + noun
}

// grouped writes a count with commas between its thousands.
func grouped(count int64) string {
	if count < 1000 {
		return strconv.FormatInt(count, 10)
	}
	return fmt.Sprintf("%s,%03d", grouped(count/1000), count%1000)
}
