package admin

import "github.com/weir/weir/subjects"

// The subjects that concern one webhook. StatusSubject and CancelSubject do what the senders' subjects of
// those names do, for an operator who may publish only on admin subjects.
const (
	WebhookStatusSubject = webhookPrefix + "status"    // subjects.WebhookRef → subjects.WebhookStatus
	FindSubject          = webhookPrefix + "find"      // FindRequest → Tenants
	CancelSubject        = webhookPrefix + "cancel"    // ChangeRequest → subjects.Cancelled
	RedeliverSubject     = webhookPrefix + "redeliver" // RedeliverRequest → Redelivered
)

// FindRequest asks which tenants have used a webhook's id, as far as the history knows.
type FindRequest struct {
	ID string `json:"id"`
}

// Tenants lists up to [DefaultWebhooksListed] tenants, and counts those past that.
type Tenants struct {
	Tenants []string `json:"tenants"`
	Omitted int      `json:"omitted"`
}

// ChangeRequest names a webhook, and says for the audit log who is changing it and why.
type ChangeRequest struct {
	subjects.WebhookRef
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// RedeliverRequest puts a webhook at the end of its queue, for the URL if one is given.
type RedeliverRequest struct {
	ChangeRequest
	URL string `json:"url,omitempty"`
}

// Redelivered says that the webhook is in its queue.
type Redelivered struct {
	Queued bool `json:"queued"`
}
