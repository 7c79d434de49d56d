package admin

import "time"

// Adaptation is the state of one entry of the policy's adaptive section.
type Adaptation struct {
	Name    string   `json:"name"`
	Service string   `json:"service"`
	Rules   []string `json:"rules"`
	// Factor is the share of the rules' limits that is in force. It is 1 while they are not lowered.
	Factor float64 `json:"factor"`
	// Since is when the limits were first lowered. Cause says why they last were, such as
	// "latency 840ms is above 300ms". Both are empty while the factor is 1.
	Since time.Time `json:"since,omitzero"`
	Cause string    `json:"cause,omitempty"`
}
