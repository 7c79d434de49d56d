package mcpcall

import (
	"hash/maphash"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/subjects"
)

// SessionMessagesPerMinute is how many session messages a caller may send without being charged.
const SessionMessagesPerMinute = 600

// maxSessionMessageBytes keeps what is not charged cheap to serve.
const maxSessionMessageBytes = 64 << 10

// KeepsSession says whether an HTTP request is a session message: one that keeps a session working
// and starts no work. These are notifications such as a cancellation, pings, answers to the server's
// own requests, and the requests that open a listening stream or end the session.
//
// Refusing one does harm, even to a caller whose limits are spent: a tool runs on after it was
// cancelled, or the client gives its session up for good.
func KeepsSession(httpMethod string, body []byte) bool {
	if httpMethod != http.MethodPost {
		return httpMethod == http.MethodGet || httpMethod == http.MethodDelete
	}
	var message struct {
		ID     jsontext.Value `json:"id"`
		Method *string        `json:"method"`
	}
	// Ignoring case makes "method" beside "METHOD" an error, since servers differ on which they read.
	if len(body) > maxSessionMessageBytes || json.Unmarshal(body, &message, json.MatchCaseInsensitiveNames(true)) != nil {
		return false
	}
	switch {
	case message.Method == nil: // Only an answer has an id and no method.
		return message.ID != nil
	case message.ID == nil:
		return strings.HasPrefix(*message.Method, "notifications/")
	default:
		return *message.Method == "ping" || *message.Method == "subscriptions/listen"
	}
}

// SessionGuard counts each caller's session messages. It counts in this process and not in Weir,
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

// Allow counts a session message, and says whether it may pass without being charged.
func (g *SessionGuard) Allow(c *subjects.Check) bool {
	caller := callerOf(c)
	g.mu.Lock()
	defer g.mu.Unlock()
	if minute := time.Now().Truncate(time.Minute); g.counts == nil || !minute.Equal(g.minute) {
		// A new seed separates the callers who happened to share a counter.
		g.minute, g.seed, g.counts = minute, maphash.MakeSeed(), map[uint16]int{}
	}
	counter := uint16(maphash.String(g.seed, caller))
	g.counts[counter]++
	return g.counts[counter] <= SessionMessagesPerMinute
}
