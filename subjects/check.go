package subjects

// Bounds on requests. A request that exceeds one gets an [Error], and nothing is charged.
const (
	MaxCheckBytes = 16 << 10
	MaxBatch      = 1000
)

// Check asks whether a call may go ahead. Only Resource is required.
type Check struct {
	// Resource, Service and Operation say what is being done, such as a tool's name, the server
	// that has it, and "write". Rules match on them.
	Resource  string `json:"resource"`
	Service   string `json:"service,omitempty"`
	Operation string `json:"operation,omitempty"`

	User string `json:"user,omitempty"`
	// Token and APIKey are stable ids, never the secret itself.
	Token  string `json:"token,omitempty"`
	APIKey string `json:"api_key,omitempty"`
	Tenant string `json:"tenant,omitempty"`
	// Node is the server that holds a connection, for rules that limit each server.
	Node string `json:"node,omitempty"`
	// IP may carry a port. IPv6 counts per /64.
	IP string `json:"ip,omitempty"`
	// Account is a login name or e-mail. It is trimmed, and compared without case and in Unicode's
	// normal form NFKC. The ids above are compared exactly.
	Account string   `json:"account,omitempty"`
	Scopes  []string `json:"scopes,omitempty"`
	// Attrs holds further fields, which a policy refers to as attrs.NAME.
	Attrs map[string]string `json:"attrs,omitempty"`
	// Tier is the caller's own tier. Without it the tenant's applies.
	Tier string `json:"tier,omitempty"`
	// Intent is an AI agent's declared purpose: up to 64 of A-Z a-z 0-9 _ . -
	Intent string `json:"intent,omitempty"`

	// Cost is how many requests this counts as. Zero is not sent, so it counts as one.
	Cost int64 `json:"cost,omitempty"`
	// Units are amounts of other things, such as tokens. An amount of 0 asks whether any is left.
	Units map[string]int64 `json:"units,omitempty"`
	// ID makes the check safe to send again, and is needed to settle it or to hold a lease.
	// Make one per attempt; never take it from an end user.
	ID string `json:"id,omitempty"`
	// Stage marks a reservation for a model's call whose output is paid for in stages, or a new turn. It needs an ID.
	Stage Stage `json:"stage,omitempty"`

	// Headers and Detail add Headers and Gates to the decision.
	Headers bool `json:"headers,omitempty"`
	Detail  bool `json:"detail,omitempty"`
	// Pace adds Pace to the decision. Retry says that the caller has waited after a refusal, so that another is
	// no new hit. The clients set both when they wait.
	Pace  bool `json:"pace,omitempty"`
	Retry bool `json:"retry,omitempty"`
}

// Stage is a check's place in a call that is paid for in stages. Its decision has a [Room].
type Stage string

const (
	// Opening is a call's first reservation. Until it is settled, other callers can tell it from what is spent.
	// A refusal for lack of room alone is no hit, since the caller can ask for less, or wait.
	Opening Stage = "opening"
	// Step is a further reservation. Only rules with a unit count it, it waits for no turn, and its refusal is no hit.
	Step Stage = "step"
	// NewTurn is for an admitted call that has missed its turn. Only rules with a wait and no meter count it.
	NewTurn Stage = "turn"
)

// Room is how many output tokens fit beside a check's other units, had it not been charged. Each amount is
// -1 if even those units do not fit, and 10^12 if nothing limits it.
type Room struct {
	Now int64 `json:"now"`
	// Later is what would fit if other calls gave back all of their open reservations.
	Later int64 `json:"later"`
	// Lasting is the same, under only the budgets for an hour or longer.
	Lasting int64 `json:"lasting"`
}

// Settle replaces what an admitted check was charged by the real amounts, once.
// An amount that is left out stays as it was charged.
type Settle struct {
	Check Check            `json:"check"`
	Cost  *int64           `json:"cost,omitempty"`
	Units map[string]int64 `json:"units,omitempty"`
}

// Settled answers a [Settle].
type Settled struct {
	Settled bool `json:"settled"`
	// Degraded means that Redis was failing, so only the counters in the replicas' memory were
	// settled. It is safe to send the request again.
	Degraded bool `json:"degraded,omitempty"`
}

// Held answers a lease's renewal or release: whether the lease was still held.
type Held struct {
	Held     bool `json:"held"`
	Degraded bool `json:"degraded,omitempty"`
}
