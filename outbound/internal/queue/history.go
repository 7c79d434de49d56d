package queue

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// This file records what happens to each webhook, so that one can be found by its id.
//
// Each id of each tenant has a subject of its own, with a record for each change of state. A record also
// says where the webhook is now stored, so the history is the index of the queues. It is written
// beside them on a best-effort basis: no webhook is refused, delayed for long or lost for its sake.

const (
	historyPrefix = rpc.InternalPrefix + "webhook.history."
	// maxRecordsPerID keeps a status within one NATS message, even if each attempt has the longest response.
	maxRecordsPerID = 100
	// writeTimeout is how long a webhook waits for its record to be stored. Once a write has failed,
	// none is waited for until impatientFor has passed.
	writeTimeout, impatientFor = time.Second, 5 * time.Second
	// maxUnacknowledged is how many records may be on their way. At 4,000 the client library would block.
	maxUnacknowledged = 3500
)

var errBacklog = errors.New("too many records are waiting for JetStream")

var historyStream = streams.WebhookHistory.With(jetstream.StreamConfig{
	Description: "Weir: what happened to each webhook",
	Subjects:    []string{historyPrefix + "*.*"}, MaxMsgsPerSubject: maxRecordsPerID, MaxAge: 7 * 24 * time.Hour,
})

func historySubject(tenant, id string) string {
	return historyPrefix + subjects.Escape(tenant) + "." + subjects.Escape(id)
}

func historyHolderOf(subject string) store.Holder {
	tenant, _, _ := strings.Cut(strings.TrimPrefix(subject, historyPrefix), ".")
	return store.Holder{Tenant: store.Unescape(tenant), Filter: historyPrefix + tenant + ".*"}
}

// History is the history of all webhooks. It is safe for concurrent use, except for [History.Trim].
type History struct {
	client  *store.Client
	stream  *store.Stream
	trimmer store.Sampled
	logger  *zap.Logger
	// failedAt is when a write last failed, in Unix nanoseconds.
	failedAt   atomic.Int64
	failureLog rate.Sometimes
}

// openHistory creates the history's stream if it is missing.
func openHistory(ctx context.Context, client *store.Client, logger *zap.Logger) (*History, error) {
	stream, err := client.Open(ctx, historyStream)
	return &History{
		client: client, stream: stream, logger: logger, failureLog: rate.Sometimes{Interval: time.Minute},
		trimmer: store.Sampled{Stream: stream, Layout: store.Layout{Filter: historyStream.Subjects[0], HolderOf: historyHolderOf}},
	}, err
}

// Trim keeps the history's room fairly shared. It is to be called every few seconds.
func (h *History) Trim(ctx context.Context) error { return h.trimmer.Trim(ctx) }

// Append stores a record. Unless the stream is in trouble, the record can be read once Append returns.
func (h *History) Append(ctx context.Context, tenant, id string, record HistoryRecord) {
	err := errBacklog
	if h.client.JetStream.PublishAsyncPending() < maxUnacknowledged {
		awaitStored := h.stream.PublishAsync(historySubject(tenant, id), store.Encode(record, nil))
		if time.Since(time.Unix(0, h.failedAt.Load())) < impatientFor {
			return
		}
		limited, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		_, err = awaitStored(limited)
	}
	if err != nil && ctx.Err() == nil {
		h.failedAt.Store(time.Now().UnixNano())
		h.failureLog.Do(func() { h.logger.Warn("the history of some webhooks may be incomplete", zap.Error(err)) })
	}
}

// Read returns the timeline of the tenant's newest webhook with this id. An empty queue stands for any.
func (h *History) Read(ctx context.Context, tenant, id, queue string) (Timeline, error) {
	var records []HistoryRecord
	last, err := h.stream.Last(ctx, historySubject(tenant, id))
	for after := uint64(0); err == nil && after < last.Sequence; {
		var msg *jetstream.RawStreamMsg
		if msg, err = h.stream.Next(ctx, last.Subject, after); err != nil {
			break
		}
		after = msg.Sequence
		// A record that only a later release can read is left out.
		if record, _, err := store.Decode[HistoryRecord](msg.Data); err == nil && (queue == "" || queue == record.Queue) {
			records = append(records, record)
		}
	}
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return Timeline{}, err
	}
	return timelineOf(records), nil
}

// Tenants lists, in order, the tenants whose history has this id.
func (h *History) Tenants(ctx context.Context, id string) ([]string, error) {
	info, err := h.stream.Info(ctx, historyPrefix+"*."+subjects.Escape(id))
	if err != nil {
		return nil, err
	}
	tenants := []string{}
	for subject := range info.State.Subjects {
		tenants = append(tenants, historyHolderOf(subject).Tenant)
	}
	slices.Sort(tenants)
	return tenants, nil
}
