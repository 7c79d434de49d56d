package admin

import (
	"time"

	"github.com/weir/weir/subjects"
)

// Entry is a way into the gateway.
type Entry string

// The entries.
const (
	API         Entry = "api"
	ForwardAuth Entry = "auth"
	Proxy       Entry = "proxy"
	GRPC        Entry = "grpc"
)

// Outcome is what became of a request. Each request has exactly one.
type Outcome string

// The outcomes.
const (
	// Allowed is also the outcome of an API request that is answered with something other than a decision.
	Allowed Outcome = "allowed"
	Refused Outcome = "refused"
	// Degraded means allowed without being counted in the store, since no limiter or no Redis answered.
	Degraded Outcome = "degraded"
	// Rejected means malformed, too large, or sent by someone who may not ask.
	Rejected Outcome = "rejected"
	// Failed means that the request got no decision: its client left, or no role answered the API.
	Failed Outcome = "failed"
)

// OutcomeOf is the outcome of a request that was given this decision.
func OutcomeOf(decision *subjects.Decision) Outcome {
	switch {
	case !decision.Allowed:
		return Refused
	case decision.Degraded:
		return Degraded
	default:
		return Allowed
	}
}

// GatewayStatus is one replica's state.
type GatewayStatus struct {
	// Replica is the host's name and a suffix that differs at every start.
	Replica string    `json:"replica"`
	Started time.Time `json:"started"`
	// Addresses holds the host and port of each entry that is served.
	Addresses map[Entry]string `json:"addresses"`
	// APIOff says that the API takes no checks, since it is not on a loopback address and has no --gateway-token.
	APIOff bool `json:"api_off,omitempty"`
	// Requests holds the totals since the start, for each entry that is served.
	Requests map[Entry]map[Outcome]int64 `json:"requests"`
	// Unanswered counts the checks and lease renewals that no limiter answered.
	Unanswered int64 `json:"unanswered"`
	// Upstream is nil without a proxy, and KeySet is nil when the policy names none.
	Upstream *Upstream `json:"upstream,omitempty"`
	KeySet   *KeySet   `json:"key_set,omitempty"`
}

// Upstream is the health of the app behind the proxy, as the requests passed to it have shown it. Of
// several apps it describes one that is down, if any is, and Failures and Streams are the totals of all.
type Upstream struct {
	URL string `json:"url"`
	// Up is false if the last request could not be delivered. Error then says why, and Since says when
	// the failures began.
	Up    bool      `json:"up"`
	Error string    `json:"error,omitempty"`
	Since time.Time `json:"since,omitzero"`
	// Failures counts the requests that could not be delivered.
	Failures int64 `json:"failures"`
	// ServerErrors counts the app's own answers with a 5xx, and ErrorsInARow those since its last other answer.
	ServerErrors int64 `json:"server_errors"`
	ErrorsInARow int64 `json:"errors_in_a_row,omitempty"`
	// Answered is when the app last answered, and Failed when a request last failed in either way.
	Answered time.Time `json:"answered,omitzero"`
	Failed   time.Time `json:"failed,omitzero"`
	// Unanswered counts the requests that were sent after the last answer or failure, the first at UnansweredSince.
	Unanswered      int64     `json:"unanswered,omitempty"`
	UnansweredSince time.Time `json:"unanswered_since,omitzero"`
	// Streams is how many streams and WebSockets are open.
	Streams int64 `json:"streams"`
}

// Concern ranks an app's state. It is 0 if nothing is known to be wrong.
func (u *Upstream) Concern(now time.Time) int {
	const errorsInARow, silence = 5, 10 * time.Second
	switch {
	case !u.Up:
		return AppDown
	case u.ErrorsInARow >= errorsInARow:
		return AppErring
	case u.Unanswered > 0 && now.Sub(u.UnansweredSince) > silence:
		return AppSilent
	default:
		return 0
	}
}

// The results of [Upstream.Concern].
const (
	AppSilent = iota + 1
	AppErring
	AppDown
)

// KeySet is the health of the keys that tokens are verified with.
type KeySet struct {
	Source string `json:"source"`
	// Up is false if the last fetch failed, and Error then says why. The keys read before stay in use.
	Up    bool   `json:"up"`
	Error string `json:"error,omitempty"`
	Keys  int    `json:"keys"`
	// Fetched is when the keys were last read.
	Fetched time.Time `json:"fetched,omitzero"`
}
