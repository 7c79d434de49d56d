package admin

import (
	"fmt"
	"time"

	"github.com/weir/weir/subjects"
)

// DefaultWebhooksListed is how many rows a listing has when the request gives no limit. MaxWebhooksListed is the most that it may ask for.
const (
	DefaultWebhooksListed = 100
	MaxWebhooksListed     = 500
)

// Filter narrows a request. An empty field matches everything.
type Filter struct {
	Tenant string `json:"tenant,omitempty"`
	Queue  string `json:"queue,omitempty"`
}

// QueuesRequest asks for the largest backlogs.
type QueuesRequest struct {
	Filter
	Limit int `json:"limit,omitempty"`
}

// Counts says how many webhooks are in each state.
type Counts struct {
	// Pending webhooks have not finished a first attempt. Retrying ones wait for a further one.
	Pending  int64 `json:"pending"`
	Retrying int64 `json:"retrying"`
	Dead     int64 `json:"dead"`
}

// Plus returns the sum of two counts.
func (c Counts) Plus(more Counts) Counts {
	return Counts{c.Pending + more.Pending, c.Retrying + more.Retrying, c.Dead + more.Dead}
}

func (c Counts) String() string {
	return fmt.Sprintf("%d pending, %d retrying, %d dead", c.Pending, c.Retrying, c.Dead)
}

// Queues lists the buckets that hold anything, largest backlog first.
type Queues struct {
	Buckets []Bucket `json:"buckets"`
	// Total covers every bucket that the filter matches. Omitted counts the buckets past the limit.
	Total   Counts `json:"total"`
	Omitted int    `json:"omitted"`
	// Problems is judged over every bucket that the filter matches, whatever the limit.
	Problems WebhookProblems `json:"problems,omitzero"`
}

// MaxProblemBuckets is how many buckets a [WebhookProblem] describes.
const MaxProblemBuckets = 10

// WebhookProblems names the buckets that need an operator.
type WebhookProblems struct {
	// Paused buckets have a backlog and send nothing. Parked ones have webhooks that wait for a failing URL.
	// Dead ones have dead letters.
	Paused WebhookProblem `json:"paused,omitzero"`
	Parked WebhookProblem `json:"parked,omitzero"`
	Dead   WebhookProblem `json:"dead,omitzero"`
}

// WebhookProblem counts the buckets that have one kind of problem, and describes those with the most webhooks affected.
type WebhookProblem struct {
	Count   int      `json:"count"`
	Buckets []Bucket `json:"buckets"`
}

// Parking describes a bucket's webhooks that wait because their URL keeps failing.
type Parking struct {
	// Webhooks counts them, and URLs their URLs. The other fields describe the URL that has the most.
	Webhooks int64  `json:"webhooks"`
	URLs     int    `json:"urls"`
	Host     string `json:"host"`
	// Error is how its latest attempt failed. RetryAfter says that the receiver asked for the wait.
	Error      string `json:"error"`
	RetryAfter bool   `json:"retry_after,omitempty"`
	// Until is when Weir next tries the URL. The webhooks stay parked if that fails too.
	Until time.Time `json:"until"`
}

// Describe says in one sentence how many webhooks are parked, why, and until when.
func (p Parking) Describe() string {
	cause := "keeps failing"
	if p.RetryAfter {
		cause = "asked for a wait"
	}
	text := fmt.Sprintf("%d parked until at least %s, because %s %s (%s).", p.Webhooks, p.Until.Format(time.RFC3339), p.Host, cause, p.Error)
	if p.URLs > 1 {
		text += fmt.Sprintf(" In all, %d URLs are failing.", p.URLs)
	}
	return text
}

// Bucket describes the webhooks that share one rate.
type Bucket struct {
	Queue string `json:"queue"`
	// Tenant is empty in a queue that has one bucket for all.
	Tenant string `json:"tenant,omitempty"`
	Counts
	// Rate is the pace in force, such as "100/minute". It is empty if the queue is no longer in the policy.
	Rate string `json:"rate"`
	// Paused means that nothing leaves: the rate is zero, or the queue is no longer in the policy.
	Paused bool `json:"paused,omitempty"`
	// Ahead counts, for one tenant's part of a shared queue, the other tenants' webhooks that leave before its last.
	Ahead int64 `json:"ahead,omitempty"`
	// DrainMS is how long one attempt at each of all those webhooks takes. It is 0 when paused.
	DrainMS int64 `json:"drain_ms"`
	// DrainAtLeast says that it may take any time longer than that: some webhooks are parked or
	// retrying, or it is not known whether they are parked.
	DrainAtLeast bool    `json:"drain_at_least,omitempty"`
	Parked       Parking `json:"parked,omitzero"`
	// Oldest is when the oldest pending webhook was accepted.
	Oldest time.Time `json:"oldest,omitzero"`
}

// Selection picks dead letters, oldest first.
type Selection struct {
	Filter
	// ID is the id of one webhook.
	ID string `json:"id,omitempty"`
	// After is the Next of the previous reply.
	After string `json:"after,omitempty"`
}

// DeadRequest asks for a page of dead letters.
type DeadRequest struct {
	Selection
	Limit int `json:"limit,omitempty"`
}

// DeadLetters is one page. While Next is set there may be more, even after an empty page.
type DeadLetters struct {
	Letters []DeadLetter `json:"letters"`
	Next    string       `json:"next,omitempty"`
}

func (d *DeadLetters) addPage(page DeadLetters) { d.Letters = append(d.Letters, page.Letters...) }

// DeadLetter is a webhook that was given up. Its path, query, headers and body may hold secrets, and
// are not shown.
type DeadLetter struct {
	ID       string    `json:"id"`
	Tenant   string    `json:"tenant"`
	Queue    string    `json:"queue"`
	Host     string    `json:"host"`
	Accepted time.Time `json:"accepted"`
	Died     time.Time `json:"died"`
	// Reason is why it was given up. Error and HTTPStatus are those of the last attempt, if any.
	Reason     string `json:"reason"`
	Attempts   int    `json:"attempts"`
	Error      string `json:"error,omitempty"`
	HTTPStatus int    `json:"http_status,omitempty"`
	// Response is the first KiB of that attempt's response. The receiver wrote it, so show it only as text.
	Response string `json:"response,omitempty"`
}

// ReplayRequest puts dead letters back in their queues. It needs a tenant, a queue, an id or All.
type ReplayRequest struct {
	Selection
	All    bool   `json:"all,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Replayed counts one request's work. While Next is set there may be more.
type Replayed struct {
	Replayed int64 `json:"replayed"`
	// Skipped counts the letters that stay dead, because their queue is full or no longer in the policy.
	Skipped int64  `json:"skipped"`
	Next    string `json:"next,omitempty"`
}

func (r *Replayed) addPage(page Replayed) {
	r.Replayed += page.Replayed
	r.Skipped += page.Skipped
}

// PurgeRequest deletes webhooks for good. It needs a tenant, a queue or All, and Backlog or Dead.
type PurgeRequest struct {
	Filter
	All bool `json:"all,omitempty"`
	// Backlog is the pending and the retrying webhooks.
	Backlog bool   `json:"backlog,omitempty"`
	Dead    bool   `json:"dead,omitempty"`
	By      string `json:"by,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

// Purged counts what was deleted.
type Purged struct {
	Purged Counts `json:"purged"`
}

// SecretRequest asks for a tenant's signing secret, which is made on first use.
type SecretRequest struct {
	Tenant string `json:"tenant"`
	// Rotate replaces the secret by a random one, and Set by the given one.
	Rotate bool   `json:"rotate,omitempty"`
	Set    string `json:"set,omitempty"`
	// Grace is how long the replaced secret also signs, such as "1h" or "0". The default is 24h.
	Grace  string `json:"grace,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Secret is a tenant's signing secret.
type Secret struct {
	Tenant string `json:"tenant"`
	Secret string `json:"secret"`
	// GraceUntil is when the last of the replaced secrets stops signing.
	GraceUntil time.Time `json:"grace_until,omitzero"`
}

// EncryptRequest asks for every stored secret to be encrypted under the first key of the worker that answers.
type EncryptRequest struct {
	// After is the Next of the previous reply.
	After  uint64 `json:"after,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Encrypted counts the secrets that one request has changed. While Next is set there may be more.
type Encrypted struct {
	Encrypted int    `json:"encrypted"`
	Next      uint64 `json:"next,omitempty"`
}

func (e *Encrypted) addPage(page Encrypted) { e.Encrypted += page.Encrypted }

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
