package queue

import (
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const prefix = rpc.InternalPrefix + "webhook."

// Lane is one of the three places where a webhook can be.
type Lane string

// The lanes.
const (
	Pending  Lane = "pending"
	Retrying Lane = "retrying"
	Dead     Lane = "dead"
)

// Key names a tenant's webhooks in a queue. An empty field stands for all.
type Key struct {
	Queue  string `json:"queue,omitempty"`
	Tenant string `json:"tenant,omitempty"`
}

// Covers says whether other is among what the key stands for.
func (k Key) Covers(other Key) bool {
	return (k.Queue == "" || k.Queue == other.Queue) && (k.Tenant == "" || k.Tenant == other.Tenant)
}

// Tokens is the key as the last two tokens of a subject or a filter.
func (k Key) Tokens() string { return token(k.Queue) + "." + token(k.Tenant) }

func token(id string) string {
	if id == "" {
		return "*"
	}
	return subjects.Escape(id)
}

func (l Lane) subject(key Key) string { return prefix + string(l) + "." + key.Tokens() }

func (l Lane) key(subject string) Key {
	queue, tenant, _ := strings.Cut(strings.TrimPrefix(subject, prefix+string(l)+"."), ".")
	tenant, _ = url.PathUnescape(strings.ReplaceAll(tenant, "=", "%")) // Only Escape writes these tokens.
	return Key{queue, tenant}
}

// Message is a webhook and its history.
type Message struct {
	Key
	ID       string            `json:"id"`
	URL      string            `json:"url"`
	Headers  map[string]string `json:"headers,omitempty"`
	Body     []byte            `json:"-"`
	Accepted time.Time         `json:"accepted"`
	TTLMS    int64             `json:"ttl_ms,omitempty"`

	// Attempts have all failed. Error and HTTPStatus describe the last.
	Attempts   int    `json:"attempts,omitempty"`
	Error      string `json:"error,omitempty"`
	HTTPStatus int    `json:"http_status,omitempty"`
	// Due is the time of the next attempt, in the Retrying lane.
	Due time.Time `json:"due,omitzero"`
	// Died and Reason are set in the Dead lane.
	Died   time.Time `json:"died,omitzero"`
	Reason string    `json:"reason,omitempty"`

	// Lane and Seq are where the message was read.
	Lane Lane   `json:"-"`
	Seq  uint64 `json:"-"`
}

// Expires is when the message stops being worth delivering, or zero for never.
func (m *Message) Expires() time.Time {
	if m.TTLMS == 0 {
		return time.Time{}
	}
	return m.Accepted.Add(time.Duration(m.TTLMS) * time.Millisecond)
}

// ExpiredAt says whether the message's time to live has run out by then.
func (m *Message) ExpiredAt(then time.Time) bool { return m.TTLMS != 0 && !then.Before(m.Expires()) }

// Host is the only part of the URL that is safe to show.
func (m *Message) Host() string {
	parsed, err := url.Parse(m.URL)
	if err != nil {
		return ""
	}
	return parsed.Host
}

func (m *Message) encode() []byte { return store.Encode(m, m.Body) }

// decode gives even an unreadable message its place, so that a reader can pass over it.
func decode(lane Lane, raw *jetstream.RawStreamMsg) (*Message, error) {
	message, body, err := store.Decode[Message](raw.Data)
	message.Key, message.Body, message.Lane, message.Seq = lane.key(raw.Subject), body, lane, raw.Sequence
	return &message, err
}
