package admin

import (
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// MaxCalls is how many of a caller's calls one limiter judges.
const MaxCalls = 8

// CallsRequest names a caller in exactly one way.
type CallsRequest struct {
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	// Fingerprint is that of a token or an API key. APIKey is the id that checks send for a key.
	Fingerprint string `json:"fingerprint,omitempty"`
	APIKey      string `json:"api_key,omitempty"`
	// IP is an address or a network.
	IP string `json:"ip,omitempty"`
}

// Calls is what a caller lately asked one limiter, and how each call would be answered now.
type Calls struct {
	Source Source `json:"source"`
	// Calls has the latest first, and then those that were refused. Total also counts those past [MaxCalls].
	Calls []JudgedCall `json:"calls"`
	Total int          `json:"total"`
	// Usage goes by the tenant and the tier of the latest call. Without a call, only a tenant's limits can be
	// trusted. UsageError says why it could not be read.
	Usage      []Use  `json:"usage,omitempty"`
	UsageError string `json:"usage_error,omitempty"`
	// Tier and CycleDay are a tenant's. Tier is empty if it has none, and CycleDay is 0.
	Tier     string `json:"tier,omitempty"`
	CycleDay int    `json:"cycle_day,omitempty"`
}

// Use is a caller's use of a rule, with what the rule counts.
type Use struct {
	subjects.RuleUsage
	Algorithm policy.Algorithm `json:"algorithm"`
	Per       []string         `json:"per"`
	// Note says by how much and why the limit is lowered, if it is.
	Note string `json:"note,omitempty"`
}

// JudgedCall is a call that a caller made, and the engine's decision on making it again now.
type JudgedCall struct {
	At time.Time `json:"at"`
	// WasRefused is how it was answered then.
	WasRefused bool `json:"was_refused,omitempty"`
	// Check has no id, and a fingerprint in place of a token or an API key.
	Check     subjects.Check `json:"check"`
	Lease     bool           `json:"lease,omitempty"`
	Principal string         `json:"principal,omitempty"`
	// Explained has only the rules that apply. If it is nil, Unjudged says why.
	Explained *Explained `json:"explained,omitempty"`
	Unjudged  string     `json:"unjudged,omitempty"`
	// Offers has what would help a call that is refused.
	Offers []Offer `json:"offers,omitempty"`
}

// MaxWaiters is how many waiting callers one limiter lists.
const MaxWaiters = 20

// Waiter is a caller whose latest call of a resource has a turn that is still to come.
type Waiter struct {
	Tenant    string    `json:"tenant,omitempty"`
	Principal string    `json:"principal,omitempty"`
	IP        string    `json:"ip,omitempty"`
	Resource  string    `json:"resource,omitempty"`
	Turn      time.Time `json:"turn"`
}

// Offer is a command, and a sentence that leads up to it.
type Offer struct {
	Text    string `json:"text"`
	Command string `json:"command"`
}

// Source says which limiter gave an answer.
type Source struct {
	Process string `json:"process"`
	// Policy is the digest of its policy. Others lists the running limiters' processes that have another.
	Policy string   `json:"policy"`
	Others []string `json:"others,omitempty"`
}
