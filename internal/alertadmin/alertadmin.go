// Package alertadmin names the subjects on which operators reach the alerts role, and their messages.
package alertadmin

import (
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// Request subjects. The one alerts process that leads answers them, for the whole deployment. For
// a few seconds after it dies, nobody does.
const (
	prefix = subjects.AdminPrefix + "alerts."

	StatusSubject    = prefix + "status"    // {} → Status
	SilenceSubject   = prefix + "silence"   // SilenceRequest → Silence
	UnsilenceSubject = prefix + "unsilence" // SilenceRequest without For → the Silence removed
	TestSubject      = prefix + "test"      // TestRequest → TestResult
)

// The alerts' names.
const (
	StoreDown       = "store_down"
	SubnetSurge     = "subnet_surge"
	AnonymousIPHits = "anonymous_ip_hits"
	TokenHits       = "token_hits"
	TenantBudget    = "tenant_budget"
	WebhookBacklog  = "webhook_backlog"
	DeadLetters     = "dead_letters"
	Test            = "test"
)

// Values of [Alert.Status].
const (
	Firing   = "firing"
	Resolved = "resolved"
)

// Values of [Alert.Held].
const (
	Silenced = "silenced"
	Grouped  = "grouped"
)

// Alert is one alert about one subject, as it is listed, published and posted to a webhook.
type Alert struct {
	Name     string          `json:"alert"`
	Status   string          `json:"status"`
	Severity policy.Severity `json:"severity"`
	// Subject is a principal, an address, a CIDR, a tenant, "queue/tenant" or "redis".
	Subject string `json:"subject"`
	// Summary says who, which rule, how many, and the command to run next.
	Summary string    `json:"summary"`
	Since   time.Time `json:"since"`
	// Until is when a resolved alert cleared.
	Until time.Time `json:"until,omitzero"`

	Rule   string `json:"rule,omitempty"`
	Tenant string `json:"tenant,omitempty"`
	// Count is of hits, webhooks, replicas or grouped alerts, or a percentage of a budget.
	Count int64 `json:"count,omitempty"`
	// BlockedUntil is set when a subnet_surge has shut its subnet out.
	BlockedUntil time.Time `json:"blocked_until,omitzero"`

	// Held says why on-call was not paged for this alert. It is empty if they were.
	Held string `json:"held,omitempty"`
	// Group is set on the one alert that stands for a storm, and has up to 100 of its subjects.
	Group []string `json:"group,omitempty"`
	// SilencedUntil is set in a [Status] while a silence covers the alert.
	SilencedUntil time.Time `json:"silenced_until,omitzero"`
}

// Bounds of a [Status].
const (
	MaxListed     = 200
	MaxSilences   = 100 // and one more for each whole alert
	MaxPrincipals = 20
	MaxBudgets    = 100
)

// Status is what the alerts role sees now. No list in it is null.
type Status struct {
	// Firing has the alerts that paged first, then the most severe, then the newest.
	Firing []Alert `json:"firing"`
	// FiringTotal also counts those past [MaxListed].
	FiringTotal int       `json:"firing_total"`
	Silences    []Silence `json:"silences"`
	// Principals have the most hits in the last PrincipalsWindowMS, and the most limited is first.
	Principals         []Principal `json:"principals"`
	PrincipalsWindowMS int64       `json:"principals_window_ms"`
	// Budgets has the fullest first.
	Budgets []Budget `json:"budgets"`
	// CatchingUp says that events are still being read, so counts may be too low.
	CatchingUp bool `json:"catching_up,omitempty"`
}

// Principal is one of the most limited principals. Rule and Tenant are those of its latest hit.
type Principal struct {
	Principal string `json:"principal"`
	Hits      int64  `json:"hits"`
	Rule      string `json:"rule"`
	Tenant    string `json:"tenant,omitempty"`
}

// Budget is a tenant's use of the rule that tenant_budget watches, at its latest check.
type Budget struct {
	Tenant string `json:"tenant"`
	Rule   string `json:"rule"`
	Used   int64  `json:"used"`
	Limit  int64  `json:"limit"`
	// Share is Used over Limit: 0.8 for 80%.
	Share float64 `json:"share"`
	// Average is the share that the alert compares with its threshold.
	Average float64 `json:"average"`
}

// SilenceRequest names an alert, and one of its subjects or else all of them.
type SilenceRequest struct {
	Alert   string `json:"alert"`
	Subject string `json:"subject,omitempty"`
	// For is a length of time, such as "2h".
	For string `json:"for,omitempty"`
	By  string `json:"by,omitempty"`
}

// Silence keeps an alert from paging until a time.
type Silence struct {
	Alert   string    `json:"alert"`
	Subject string    `json:"subject,omitempty"`
	Until   time.Time `json:"until"`
	By      string    `json:"by,omitempty"`
}

// TestRequest asks for a test page. Its severity is critical unless it is given.
type TestRequest struct {
	Severity string `json:"severity,omitempty"`
	By       string `json:"by,omitempty"`
}

// TestResult is the test page, and what became of it at each on-call target.
type TestResult struct {
	Alert   Alert      `json:"page"`
	Targets []Delivery `json:"targets"`
}

// Values of [Delivery.Outcome].
const (
	Delivered = "delivered"
	Skipped   = "skipped"  // the page is below the target's minimum severity
	Retrying  = "retrying" // an attempt failed, and there will be more
	Rejected  = "rejected" // the target will never take it
	Queued    = "queued"   // no attempt has ended yet
)

// Delivery is what became of a page at one target.
type Delivery struct {
	Target  string `json:"target"`
	Outcome string `json:"outcome"`
	Error   string `json:"error,omitempty"`
}
