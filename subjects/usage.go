package subjects

// UsageReply answers a request on [UsageSubject], which is the identity fields of a [Check].
type UsageReply struct {
	// Usage has an entry for each rule that counts per those fields, in the order of the policy.
	Usage []RuleUsage `json:"usage"`
	// Key is set if the request's api_key is one that Weir issued.
	Key *Key `json:"key,omitempty"`
}

// RuleUsage is how much of one rule's limit a caller has used.
type RuleUsage struct {
	Rule string `json:"rule"`
	// Unit is what the rule counts, such as "tokens". It is empty for a rule that counts calls.
	Unit string `json:"unit,omitempty"`
	// Limit includes any grants. It and Remaining are nil if the caller's plan is unlimited.
	Limit *int64 `json:"limit,omitempty"`
	// Used can be past the limit, after a settlement or a change of plan.
	Used      int64  `json:"used"`
	Remaining *int64 `json:"remaining,omitempty"`
	// Reset is in Unix seconds: the end of the window, or when the bucket is full again. It is zero
	// for a limit on leases, and for a rule that is not in the plan.
	Reset int64 `json:"reset,omitempty"`
	// Waiting is how many calls, or units, have a turn that is still to come, under a rule with a wait.
	// NextTurnMS is how long one more would have to wait. Used includes what is waiting.
	Waiting    int64 `json:"waiting,omitempty"`
	NextTurnMS int64 `json:"next_turn_ms,omitempty"`
	// Granted is the part of Limit that grants have added, until Reset.
	Granted int64 `json:"granted,omitempty"`
	// Factor is set while Limit is lowered because a service is slow or failing: 0.4 for 40% of the usual.
	Factor float64 `json:"factor,omitempty"`
	// Included is how much the plan's price includes, if it says. Use past that is overage.
	Included  *int64 `json:"included,omitempty"`
	NotInPlan bool   `json:"not_in_plan,omitempty"`
	// Shadow marks a rule that is only being tried out, and refuses nothing.
	Shadow bool `json:"shadow,omitempty"`
}
