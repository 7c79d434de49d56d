package queue

import (
	"cmp"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const prefix = rpc.InternalPrefix + "webhook."

// State says how far a stored webhook has come, and so which stream holds it.
type State string

// A pending webhook has not finished its first attempt, a retrying one waits for a further attempt, and a dead one
// was given up. A delivered one is stored only if its queue has keep_delivered.
const (
	Pending   State = "pending"
	Retrying  State = "retrying"
	Dead      State = "dead"
	Delivered State = "delivered"
)

// Key selects the webhooks of one tenant in one queue. An empty field selects all queues or all tenants. A key
// also names a bucket, which is the webhooks that share one rate: see [BucketOf].
type Key struct {
	Queue  string `json:"queue,omitempty"`
	Tenant string `json:"tenant,omitempty"`
}

// Covers says whether the key selects the webhooks of the other key.
func (k Key) Covers(other Key) bool {
	return (k.Queue == "" || k.Queue == other.Queue) && (k.Tenant == "" || k.Tenant == other.Tenant)
}

// BucketOf returns the key of the bucket that a tenant's webhooks are in. The key of a shared bucket has no
// tenant.
func BucketOf(p *policy.Policy, key Key) Key {
	if Shared(p, key.Queue) {
		key.Tenant = ""
	}
	return key
}

// Shared says whether a queue has one bucket for all tenants.
func Shared(p *policy.Policy, queue string) bool {
	settings, known := p.Outbound.Queues[queue]
	return known && !settings.PerTenant
}

// Tokens returns the key as the last two tokens of a subject or a subject filter.
func (k Key) Tokens() string { return token(k.Queue) + "." + token(k.Tenant) }

func token(id string) string {
	if id == "" {
		return "*"
	}
	return subjects.Escape(id)
}

func (s State) subject(key Key) string { return prefix + string(s) + "." + key.Tokens() }

// keyOf reads the key from the end of a webhook's or a mark's subject.
func keyOf(subject string) Key {
	_, tokens, _ := strings.Cut(strings.TrimPrefix(subject, prefix), ".")
	queue, tenant, _ := strings.Cut(tokens, ".")
	return Key{queue, store.Unescape(tenant)}
}

// Webhook is a stored webhook. Its JSON is a stored format.
type Webhook struct {
	Key
	ID       string            `json:"id"`
	URL      string            `json:"url"`
	Headers  map[string]string `json:"headers,omitempty"`
	Body     []byte            `json:"-"`
	Accepted time.Time         `json:"accepted"`
	TTLMS    int64             `json:"ttl_ms,omitempty"`
	// Priority is empty or [subjects.HighPriority].
	Priority string `json:"priority,omitempty"`
	// Traceparent names the span in which the webhook was accepted, if it was traced.
	Traceparent string `json:"traceparent,omitempty"`
	// FirstAccepted is set if the webhook has been put back in its queue, which renewed Accepted.
	FirstAccepted time.Time `json:"first_accepted,omitzero"`

	// Attempts counts the finished attempts. Error, HTTPStatus and Response describe the last.
	Attempts   int    `json:"attempts,omitempty"`
	Error      string `json:"error,omitempty"`
	HTTPStatus int    `json:"http_status,omitempty"`
	Response   string `json:"response,omitempty"`
	// Due is the time of a retrying webhook's next attempt.
	Due time.Time `json:"due,omitzero"`
	// Died and Reason say when and why a dead webhook was given up.
	Died   time.Time `json:"died,omitzero"`
	Reason string    `json:"reason,omitempty"`

	// From is the place that a retry left. A worker that is killed in the middle of the move leaves it there too.
	From Place `json:"from,omitzero"`

	// State and Seq say where the webhook was read: in which stream, and at which sequence number.
	State State  `json:"-"`
	Seq   uint64 `json:"-"`
	// FormerSeq is the number that it had before its stream was renumbered, if it has been.
	FormerSeq uint64 `json:"-"`
	// Attempt is the attempt that has ended since then, if one has. It goes into the history.
	Attempt subjects.WebhookAttempt `json:"-"`
}

// IsHigh says whether the webhook goes ahead of ordinary ones.
func (w *Webhook) IsHigh() bool { return w.Priority == subjects.HighPriority }

// Origin returns when the webhook was accepted from its sender, however often it has been put back since.
func (w *Webhook) Origin() time.Time { return cmp.Or(w.FirstAccepted, w.Accepted) }

// RequeuedSince says whether the webhook has been put back in its queue after that time.
func (w *Webhook) RequeuedSince(then time.Time) bool {
	return !w.FirstAccepted.IsZero() && w.Accepted.After(then)
}

// Place says where the webhook was read, as the history knows that place. It is zero for a new webhook.
func (w *Webhook) Place() Place { return w.State.at(cmp.Or(w.FormerSeq, w.Seq)) }

// Public returns the state as callers are told it.
func (s State) Public() subjects.WebhookState { return subjects.WebhookState(s) }

func (s State) at(seq uint64) Place { return Place{State: s.Public(), Seq: seq} }

// Expires returns when the webhook stops being worth delivering, or zero for never.
func (w *Webhook) Expires() time.Time {
	if w.TTLMS == 0 {
		return time.Time{}
	}
	return w.Accepted.Add(time.Duration(w.TTLMS) * time.Millisecond)
}

// ExpiredAt says whether the webhook's time to live has run out by then.
func (w *Webhook) ExpiredAt(then time.Time) bool { return w.TTLMS != 0 && !then.Before(w.Expires()) }

// Host returns the only part of the URL that is safe to show. The rest may hold a secret.
func (w *Webhook) Host() string {
	parsed, err := url.Parse(w.URL)
	if err != nil {
		return ""
	}
	return parsed.Host
}

func (w *Webhook) encode() []byte { return store.Encode(w, w.Body) }

// decode sets the key, state and sequence number even of an unreadable webhook, so that a reader can skip it.
func decode(state State, raw *jetstream.RawStreamMsg) (*Webhook, error) {
	hook, body, err := store.Decode[Webhook](raw.Data)
	hook.Key, hook.Body, hook.State, hook.Seq = keyOf(raw.Subject), body, state, raw.Sequence
	hook.FormerSeq = store.FormerNumber(raw.Header)
	return &hook, err
}
