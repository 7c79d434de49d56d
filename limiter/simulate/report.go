package simulate

import (
	"time"
)

// Report is what the draft would have done.
type Report struct {
	Checks int64 `json:"checks"`
	Totals
	// Skipped counts the unreadable lines. It is for whoever read them to fill in.
	Skipped int64 `json:"skipped"`
	// From and To are the times of the first and the last call.
	From time.Time `json:"from"`
	To   time.Time `json:"to"`
	// Late counts the calls that came after a later one. They were decided at that one's time.
	Late    int64    `json:"late,omitempty"`
	Against *Against `json:"against,omitempty"`
	// Warnings say where the figures may be wrong.
	Warnings []string `json:"warnings,omitempty"`
}

// Totals is what one policy would have done. Each check is allowed, refused or invalid.
type Totals struct {
	Allowed int64 `json:"allowed"`
	Refused int64 `json:"refused"`
	// Invalid counts the checks that would get an error, such as those that name an unknown tier.
	Invalid int64 `json:"invalid,omitempty"`
	// Rules has every rule of the policy, those that refuse the most first.
	Rules []Rule `json:"rules"`
}

// Against is what the current policy would have done, and how the draft differs from it.
type Against struct {
	Totals
	NewlyRefused Refusals `json:"newly_refused"`
	// NewlyAllowed holds the current policy's refusals of calls that the draft allows.
	NewlyAllowed Refusals `json:"newly_allowed"`
}

// Rule is what one rule would have done.
type Rule struct {
	Rule string `json:"rule"`
	// Shadow says that the rule's refusals are only those that it would make if it were enforced.
	Shadow bool `json:"shadow,omitempty"`
	// Checks counts the checks that the rule judged.
	Checks int64 `json:"checks"`
	// Refusals holds those whose decision names this rule, so no call is in those of two enforced rules.
	Refusals
	// RefusedEarlier is how many checks the rule would have counted, had another rule not refused them as
	// forbidden or not in the plan before any counter was read.
	RefusedEarlier int64 `json:"refused_earlier,omitempty"`
	// Uncounted is how many checks matched the rule but lacked a field that it counts by, and Lacking
	// names the last such field.
	Uncounted int64  `json:"uncounted,omitempty"`
	Lacking   string `json:"lacking,omitempty"`
	// Waited counts the allowed calls that the rule would have delayed.
	Waited        int64 `json:"waited,omitempty"`
	LongestWaitMS int64 `json:"longest_wait_ms,omitempty"`
	// Use is nil for a rule that counted nothing.
	Use *Use `json:"use,omitempty"`
}

// Refusals says how many calls were refused, and whose.
type Refusals struct {
	Refused int64 `json:"refused"`
	Callers int64 `json:"callers"`
	// Top lists the callers who were refused the most.
	Top []Caller `json:"top"`
	// Estimated says that there were too many callers to list, so Callers is an estimate and the counts
	// in Top may be low.
	Estimated bool `json:"estimated,omitempty"`
}

// Caller is how often one caller was refused.
type Caller struct {
	Caller  string `json:"caller"`
	Refused int64  `json:"refused"`
}

// Use describes how much one counter was asked for in one window, admitted or not. It covers every
// window in which a counter was asked for anything.
type Use struct {
	Windows int64 `json:"windows"`
	Median  int64 `json:"median"`
	P99     int64 `json:"p99"`
	Most    int64 `json:"most"`
}
