// Package subjects names Weir's NATS subjects and the JSON messages that travel on them.
// It imports only the standard library.
package subjects

import (
	"fmt"
	"strings"
)

// Prefix begins every subject that Weir uses.
const Prefix = "ratelimit.v1."

// Request subjects. Any replica answers, with the reply named here or with an [ErrorReply].
const (
	CheckSubject        = Prefix + "check"         // Check → Decision
	PeekSubject         = Prefix + "peek"          // Check → Decision; nothing is charged
	UsageSubject        = Prefix + "usage"         // the identity fields of a Check → UsageReply
	BatchSubject        = Prefix + "batch"         // []Check → a Decision or an ErrorReply for each
	SettleSubject       = Prefix + "settle"        // Settle → Settled
	LeaseAcquireSubject = Prefix + "lease.acquire" // Check → Decision
	LeaseRenewSubject   = Prefix + "lease.renew"   // Check → Held
	LeaseReleaseSubject = Prefix + "lease.release" // Check → Held
	BroadcastSubject    = Prefix + "broadcast"     // Broadcast → Decision
	WebhookSendSubject  = Prefix + "webhook.send"  // Webhook → Queued
)

// Prefixes of subject families. Append ">" to subscribe to a whole family.
const (
	AdminPrefix  = Prefix + "admin."
	EventPrefix  = Prefix + "event."
	AlertPrefix  = Prefix + "alert."
	NotifyPrefix = Prefix + "notify."
)

// Notify is the subject on which a recipient's [Notification] messages are stored.
func Notify(tenant, recipient string) string {
	return NotifyPrefix + Escape(tenant) + "." + Escape(recipient)
}

// Escape turns an id into one subject token. It keeps A-Z a-z 0-9 _ - and writes any other byte
// as =XX, so an id can neither add a token nor act as a wildcard.
func Escape(id string) string {
	var token strings.Builder
	token.Grow(len(id))
	for _, b := range []byte(id) {
		switch {
		case 'a' <= b && b <= 'z', 'A' <= b && b <= 'Z', '0' <= b && b <= '9', b == '_', b == '-':
			token.WriteByte(b)
		default:
			fmt.Fprintf(&token, "=%02X", b)
		}
	}
	return token.String()
}
