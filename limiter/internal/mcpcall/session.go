package mcpcall

import (
	"context"
	"hash/maphash"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// Errand is a kind of request that is not charged, within a caller's allowance for that kind. The empty errand
// is ordinary work, which always is.
type Errand string

const (
	// Upkeep keeps a session working and starts no work: a notification, a ping, an answer to the server's own
	// request, or the opening of a listening stream. A client that is refused one gives its session up for good.
	Upkeep Errand = "upkeep"
	// Cancellation ends a call, a task or a session. It has an allowance of its own, so that no amount of
	// upkeep leaves a tool running.
	Cancellation Errand = "cancellation"
	// Listing is the proxy's own request for the server's tools.
	Listing Errand = "listing"
)

// perMinute is each caller's allowance.
var perMinute = map[Errand]int{Upkeep: 600, Cancellation: 600, Listing: 60}

// maxSessionMessageBytes keeps what is not charged cheap to serve.
const maxSessionMessageBytes = 64 << 10

// ErrandOf says what kind of errand an HTTP request is, if any.
func ErrandOf(httpMethod string, body []byte) Errand {
	if httpMethod == http.MethodGet {
		return Upkeep
	}
	if httpMethod == http.MethodDelete {
		return Cancellation
	}
	var message struct {
		ID     jsontext.Value `json:"id"`
		Method string         `json:"method"`
	}
	// Ignoring case makes "method" beside "METHOD" an error, since servers differ on which they read.
	if httpMethod != http.MethodPost || len(body) > maxSessionMessageBytes ||
		json.Unmarshal(body, &message, json.MatchCaseInsensitiveNames(true), AllowLoneSurrogates) != nil {
		return ""
	}
	method, hasID := message.Method, message.ID != nil
	switch {
	case hasID && method == "tasks/cancel", !hasID && method == "notifications/cancelled":
		return Cancellation
	case hasID && (method == "" || method == "ping" || method == "subscriptions/listen"): // Only an answer has no method.
		return Upkeep
	case !hasID && strings.HasPrefix(method, "notifications/"):
		return Upkeep
	}
	return ""
}

// SessionGuard counts each caller's errands. It counts in this process and not in Weir,
// because a policy's general rules would apply to any check, and they are the ones that are spent.
//
// Callers are hashed onto a fixed number of counters, so memory is bounded however many there are.
// The zero value is ready to use.
type SessionGuard struct {
	mu     sync.Mutex
	minute time.Time
	seed   maphash.Seed
	counts map[uint16]int
}

// IsFree counts an errand, and says whether it may pass without being charged. That of a caller whom an
// operator has blocked, or whose key is invalid, may not, so that charging it refuses it.
func (g *SessionGuard) IsFree(ctx context.Context, weir *client.Client, errand Errand, c *subjects.Check) bool {
	if errand == "" || !g.count(errand, c) {
		return false
	}
	decision, err := weir.Peek(ctx, *c)
	return err == nil && decision.Reason != subjects.InvalidKey && (decision.Reason != subjects.Blocked || decision.Rule != "")
}

func (g *SessionGuard) count(errand Errand, c *subjects.Check) bool {
	if c.Attrs[check.Credential] == check.UnverifiedKey { // Nobody has verified the key, so it may be made up.
		c = &subjects.Check{IP: c.IP}
	}
	caller := string(errand) + callerOf(c)
	g.mu.Lock()
	defer g.mu.Unlock()
	if minute := time.Now().Truncate(time.Minute); g.counts == nil || !minute.Equal(g.minute) {
		// A new seed separates the callers who happened to share a counter.
		g.minute, g.seed, g.counts = minute, maphash.MakeSeed(), map[uint16]int{}
	}
	counter := uint16(maphash.String(g.seed, caller))
	if g.counts[counter] >= perMinute[errand] {
		return false
	}
	g.counts[counter]++
	return true
}
