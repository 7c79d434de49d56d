// Package handoff connects httplimit, which knows a request's address and writes its headers, with
// mcplimit, which charges its tool call.
//
// The MCP SDK gives its middleware a request's headers but not its context, so the link is a header.
// It is signed with a key that never leaves the process, so a client cannot forge it.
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
	key = []byte(rand.Text())
	// open holds one Slot for each HTTP request being served, by the value of its header.
	open sync.Map
)

// Slot receives the decision on a request's tool call.
type Slot struct {
	ticket   string
	decision atomic.Pointer[subjects.Decision]
}

// Open marks a request's headers with its address. Close the slot when the request ends.
func Open(h http.Header, address string) *Slot {
	signed := nuid.Next() + "," + address
	slot := &Slot{ticket: signature(signed) + "," + signed}
	h.Set(header, slot.ticket)
	open.Store(slot.ticket, slot)
	return slot
}

// Decision is nil until [Report] is called.
func (s *Slot) Decision() *subjects.Decision { return s.decision.Load() }

// Close forgets the slot. The address stays readable, since a tool call can outlive its request.
func (s *Slot) Close() { open.Delete(s.ticket) }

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
	if slot, ok := open.Load(h.Get(header)); ok {
		slot.(*Slot).decision.Store(&decision)
	}
}

func signature(text string) string {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil))
}
