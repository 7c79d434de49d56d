// Package handoff connects the two middlewares that see an MCP tool call. httplimit knows the client's
// address and writes the response's headers. mcplimit charges the call, so it needs the address and
// has the decision.
//
// The MCP SDK gives its middleware a request's headers but not its context, so the link is a header.
// Its value is SIGNATURE,ID,ADDRESS. The signing key never leaves the process, so a client cannot forge it.
package handoff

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

const header = "Weir-Handoff"

var (
	signingKey = []byte(rand.Text())
	// openSlots holds one Slot for each HTTP request being served, by the value of its header.
	openSlots sync.Map
)

// Slot receives the decision on a request's tool call.
type Slot struct {
	headerValue string
	decision    atomic.Pointer[subjects.Decision]
}

// Open writes the client's address into a request's headers, and returns the slot in which the
// decision will arrive. Close the slot when the request ends.
func Open(h http.Header, address string) *Slot {
	signed := nuid.Next() + "," + address
	slot := &Slot{headerValue: signature(signed) + "," + signed}
	h.Set(header, slot.headerValue)
	openSlots.Store(slot.headerValue, slot)
	return slot
}

// Decision is nil until [Report] is called.
func (s *Slot) Decision() *subjects.Decision { return s.decision.Load() }

// Close forgets the slot. The address stays readable, since a tool call can outlive its request.
func (s *Slot) Close() { openSlots.Delete(s.headerValue) }

// Address is what [Open] was given, or empty if the headers did not pass through it.
func Address(h http.Header) string {
	claimed, signed, _ := strings.Cut(h.Get(header), ",")
	if signed == "" || !hmac.Equal([]byte(claimed), []byte(signature(signed))) {
		return ""
	}
	_, address, _ := strings.Cut(signed, ",")
	return address
}

// Report gives a decision to the request with these headers, if it is still being served.
func Report(h http.Header, decision subjects.Decision) {
	if slot, ok := openSlots.Load(h.Get(header)); ok {
		slot.(*Slot).decision.Store(&decision)
	}
}

func signature(text string) string {
	mac := hmac.New(sha256.New, signingKey)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil))
}
