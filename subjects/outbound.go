package subjects

import "encoding/json"

// Broadcast is one message to many recipients, charged once to its publisher.
type Broadcast struct {
	// Check needs an ID and a Tenant.
	Check      Check           `json:"check"`
	Recipients []string        `json:"recipients"`
	Payload    json.RawMessage `json:"payload"`
}

// Notification is what each recipient of a broadcast gets, on the subject that [Notify] names.
type Notification struct {
	Broadcast string          `json:"broadcast"`
	Tenant    string          `json:"tenant"`
	Recipient string          `json:"recipient"`
	Payload   json.RawMessage `json:"payload"`
}

// Webhook is an HTTP POST for Weir to deliver at its queue's pace. Give either Payload or Body.
type Webhook struct {
	Tenant  string          `json:"tenant"`
	URL     string          `json:"url"`
	Payload json.RawMessage `json:"payload,omitempty"`
	Body    string          `json:"body,omitempty"`
	// ID makes the webhook safe to send again within an hour.
	ID      string            `json:"id,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	// Queue is a queue of the policy; the default is "webhooks".
	Queue string `json:"queue,omitempty"`
	// TTLMS is how long the webhook is worth delivering. After that it becomes a dead letter.
	TTLMS int64 `json:"ttl_ms,omitempty"`
	// Priority is empty, or [HighPriority] for a webhook that is to take its tenant's next slot.
	Priority string `json:"priority,omitempty"`
}

// Queued answers a [Webhook] once it is stored.
type Queued struct {
	ID        string `json:"id"`
	Duplicate bool   `json:"duplicate"`
}
