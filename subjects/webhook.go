package subjects

import "time"

// The subjects that concern one webhook which has been sent.
const (
	WebhookStatusSubject = Prefix + "webhook.status" // WebhookRef → WebhookStatus
	WebhookCancelSubject = Prefix + "webhook.cancel" // WebhookRef → Cancelled
)

// HighPriority is the value of [Webhook.Priority] that sends a webhook ahead of its tenant's backlog.
const HighPriority = "high"

// WebhookRef names a webhook. If the tenant has used the id more than once, it names the newest.
type WebhookRef struct {
	Tenant string `json:"tenant"`
	ID     string `json:"id"`
	// Queue is needed only if the tenant has used the id in several queues.
	Queue string `json:"queue,omitempty"`
}

// WebhookState says how far a webhook has come.
type WebhookState string

// The states of a webhook.
const (
	WebhookPending   WebhookState = "pending"   // its first attempt has not ended
	WebhookRetrying  WebhookState = "retrying"  // it waits for a further attempt
	WebhookDelivered WebhookState = "delivered" // its receiver answered with a 2xx
	WebhookDead      WebhookState = "dead"      // Weir has given it up
	WebhookCancelled WebhookState = "cancelled" // it was withdrawn before it was delivered
)

// WebhookStatus says what has happened to a webhook.
type WebhookStatus struct {
	State WebhookState `json:"state"`
	// Attempts lists the attempts that have ended, oldest first. It includes those before a redelivery.
	Attempts []WebhookAttempt `json:"attempts"`
	// NextAttempt is when a retrying webhook falls due. Its tenant's rate or a failing URL can make it later.
	NextAttempt time.Time `json:"next_attempt,omitzero"`
	// Reason is why a dead webhook was given up.
	Reason string `json:"reason,omitempty"`

	Queue string `json:"queue"`
	// Host is the receiver. The rest of its URL may hold a secret, and is never shown.
	Host     string    `json:"host"`
	Accepted time.Time `json:"accepted"`
	Priority string    `json:"priority,omitempty"`

	// HistoryIncomplete says that Attempts may lack some. An earlier release handled the webhook, or
	// its history has expired or could not be stored. LastError then says how its latest attempt failed, if it had one.
	HistoryIncomplete bool   `json:"history_incomplete,omitempty"`
	LastError         string `json:"last_error,omitempty"`
}

// WebhookAttempt is one request to a webhook's receiver.
type WebhookAttempt struct {
	// Time is when it started, and MS is how many milliseconds it took.
	Time time.Time `json:"time"`
	MS   int64     `json:"ms"`
	// HTTPStatus is 0 if no response came. Error is empty if the attempt succeeded.
	HTTPStatus int    `json:"http_status,omitempty"`
	Error      string `json:"error,omitempty"`
	// Response is the first KiB of a failing response's body. The receiver wrote it, so show it only as text.
	Response string `json:"response,omitempty"`
}

// Cancelled answers a request to cancel a webhook.
type Cancelled struct {
	// Cancelled says that the webhook is cancelled, by this request or an earlier one. No attempt at it
	// is running, and none will start.
	Cancelled bool `json:"cancelled"`
	// State is the webhook's state after the request.
	State WebhookState `json:"state"`
	// InFlight says that the webhook was not cancelled because an attempt at it is still running. If
	// that attempt fails, a further request cancels it.
	InFlight bool `json:"in_flight,omitempty"`
}
