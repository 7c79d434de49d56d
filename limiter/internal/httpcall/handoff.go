package httpcall

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nats-io/nuid"

	"github.com/weir/weir/subjects"
)

// A handoff connects the two middlewares that see an MCP tool call. httplimit knows the client's
// address and writes the response's headers. mcplimit charges the call, so it needs the address and
// has the decision.
//
// The MCP SDK gives its middleware a request's headers but not its context, so the link is a header.
// Its value is SIGNATURE,ID,ADDRESS. The signing key never leaves the process, so a client cannot forge it.
const handoffHeader = "Weir-Handoff"

var (
	signingKey = []byte(rand.Text())
	// openHandoffs holds one Handoff for each HTTP request being served, by the value of its header.
	openHandoffs sync.Map
)

// Handoff receives the decision on a request's tool call.
type Handoff struct {
	headerValue string
	decision    atomic.Pointer[subjects.Decision]
}

// OpenHandoff writes the client's address into a request's headers, and returns the handoff in which the
// decision will arrive. Close the handoff when the request ends.
func OpenHandoff(h http.Header, address string) *Handoff {
	signed := nuid.Next() + "," + address
	handoff := &Handoff{headerValue: signature(signed) + "," + signed}
	h.Set(handoffHeader, handoff.headerValue)
	openHandoffs.Store(handoff.headerValue, handoff)
	return handoff
}

// Decision is nil until [HandBack] is called.
func (h *Handoff) Decision() *subjects.Decision { return h.decision.Load() }

// Close forgets the handoff. The address stays readable, since a tool call can outlive its request.
func (h *Handoff) Close() { openHandoffs.Delete(h.headerValue) }

// HandedAddress is what [OpenHandoff] was given, or empty if the headers did not pass through it.
func HandedAddress(h http.Header) string {
	claimed, signed, _ := strings.Cut(h.Get(handoffHeader), ",")
	if signed == "" || !hmac.Equal([]byte(claimed), []byte(signature(signed))) {
		return ""
	}
	_, address, _ := strings.Cut(signed, ",")
	return address
}

// HandBack gives a decision to the request with these headers, if it is still being served.
func HandBack(h http.Header, decision subjects.Decision) {
	if handoff, ok := openHandoffs.Load(h.Get(handoffHeader)); ok {
		handoff.(*Handoff).decision.Store(&decision)
	}
}

func signature(text string) string {
	mac := hmac.New(sha256.New, signingKey)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil))
}
