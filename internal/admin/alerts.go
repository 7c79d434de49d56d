package admin

import (
	"time"

	"github.com/weir/weir/internal/policy"
)

// The alerts' names.
const (
	StoreDown        = "store_down"
	SubnetSurge      = "subnet_surge"
	AnonymousIPHits  = "anonymous_ip_hits"
	TokenHits        = "token_hits"
	TenantBudget     = "tenant_budget"
	WebhookBacklog   = "webhook_backlog"
	DeadLettersAlert = "dead_letters"
	ReplicaSilent    = "replica_silent"
	RoleFailing      = "role_failing"
	CapacityFull     = "capacity_full"
	TargetFailing    = "target_failing"
	TestAlert        = "test"
)

// Values of [Alert.Status].
const (
	Firing   = "firing"
	Resolved = "resolved"
)

// Values of [Alert.Held]: an operator has silenced the alert, or it is one of so many that a single
// page stands for them all.
const (
	Silenced = "silenced"
	Grouped  = "grouped"
)

// Alert is one alert about one subject, as it is listed, published and posted to a webhook.
type Alert struct {
	Name     string          `json:"alert"`
	Status   string          `json:"status"`
	Severity policy.Severity `json:"severity"`
	// Subject is what the alert fires for: a principal, an address, a CIDR, a tenant, "queue/tenant",
	// "redis", a process, a role, "role/what is full" or an on-call target.
	Subject string `json:"subject"`
	// Summary says who, which rule, how many, and the command to run next.
	Summary string `json:"summary"`
	// Link is the dashboard's page for the subject, if the alerts role has been told the dashboard's URL.
	Link  string    `json:"link,omitempty"`
	Since time.Time `json:"since"`
	// Until is when a resolved alert cleared.
	Until time.Time `json:"until,omitzero"`

	Rule   string `json:"rule,omitempty"`
	Tenant string `json:"tenant,omitempty"`
	// KeyName is set if the subject is an issued key that has a name.
	KeyName string `json:"key_name,omitempty"`
	// Count is the number of hits, webhooks, replicas or grouped alerts. For tenant_budget it is a percentage.
	Count int64 `json:"count,omitempty"`
	// Limit is, for tenant_budget, the limit that the tenant had when it fired.
	Limit string `json:"limit,omitempty"`
	// BlockedUntil is set when a subnet_surge has blocked its subnet.
	BlockedUntil time.Time `json:"blocked_until,omitzero"`

	// Held says why on-call was not paged for this alert. It is empty if they were.
	Held string `json:"held,omitempty"`
	// Group is set only on the page that stands for all the grouped alerts of one name, and lists up
	// to 100 of their subjects.
	Group []string `json:"group,omitempty"`
	// SilencedUntil is set in an [AlertStatus] while a silence covers the alert.
	SilencedUntil time.Time `json:"silenced_until,omitzero"`
}

// Bounds of an [AlertStatus].
const (
	MaxAlertsListed = 200
	MaxSilences     = 100 // A silence of a whole alert is accepted even past this.
	MaxPrincipals   = 20
	MaxBudgets      = 100
)

// AlertStatus is what the alerts role sees now. No list in it is null.
type AlertStatus struct {
	// Firing has Weir's own trouble first, then the alerts that paged, then the most severe, then the newest.
	Firing []Alert `json:"firing"`
	// FiringTotal also counts those past [MaxAlertsListed].
	FiringTotal int       `json:"firing_total"`
	Silences    []Silence `json:"silences"`
	// Principals have the most hits in the last PrincipalsWindowMS, and the most limited is first.
	Principals         []Principal `json:"principals"`
	PrincipalsWindowMS int64       `json:"principals_window_ms"`
	// Budgets has the fullest first.
	Budgets []Budget `json:"budgets"`
	// Severities has those that the policy gives the alerts that are on.
	Severities map[string]policy.Severity `json:"severities"`
	// CatchingUp says that events are still being read, so counts may be too low.
	CatchingUp bool `json:"catching_up,omitempty"`
}

// Principal is one of the most limited principals. Rule and Tenant are those of its latest hit.
type Principal struct {
	Principal string `json:"principal"`
	KeyName   string `json:"key_name,omitempty"`
	Hits      int64  `json:"hits"`
	Rule      string `json:"rule"`
	Tenant    string `json:"tenant,omitempty"`
}

// Budget is a tenant's use of the rule that tenant_budget watches, at its latest check.
type Budget struct {
	Tenant string `json:"tenant"`
	Rule   string `json:"rule"`
	Unit   string `json:"unit,omitempty"`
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
	For    string `json:"for,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Silence keeps an alert from paging until a time.
type Silence struct {
	Alert   string    `json:"alert"`
	Subject string    `json:"subject,omitempty"`
	Until   time.Time `json:"until"`
	By      string    `json:"by,omitempty"`
	Reason  string    `json:"reason,omitempty"`
}

// TestPageRequest asks for a test page. Its severity is critical unless it is given.
type TestPageRequest struct {
	Severity string `json:"severity,omitempty"`
	By       string `json:"by,omitempty"`
	Reason   string `json:"reason,omitempty"`
}

// TestPageResult is the test page, and what became of it at each on-call target.
type TestPageResult struct {
	Alert   Alert          `json:"page"`
	Targets []PageDelivery `json:"targets"`
}

// Values of [PageDelivery.Outcome].
const (
	PageDelivered = "delivered"
	PageSkipped   = "skipped"  // the page is below the target's minimum severity
	PageRetrying  = "retrying" // an attempt failed, and there will be more
	PageRejected  = "rejected" // the target will never take it
	PageQueued    = "queued"   // no attempt has ended yet
)

// PageDelivery is what became of a page at one target.
type PageDelivery struct {
	Target  string `json:"target"`
	Outcome string `json:"outcome"`
	Error   string `json:"error,omitempty"`
}
