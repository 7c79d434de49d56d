package queue

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

// This file finds a tenant's webhook by its id.
//
// The history usually says where it is, which takes a few reads however long the queues are. Where the
// history is missing or out of date, the tenant's stored webhooks are searched (search.go).

// Finder finds webhooks. It is safe for concurrent use.
type Finder struct {
	Queues *Queues

	indexes indexes
}

// Found is a webhook and what has happened to it.
type Found struct {
	subjects.WebhookStatus
	// Stored is nil if the webhook itself is no longer stored.
	Stored *Webhook
}

// Find returns the newest of the key's webhooks that has this id, or an error with the code unknown_id. The key
// must name a tenant.
func (f *Finder) Find(ctx context.Context, key Key, id string) (Found, error) {
	var previous Timeline
	searched := false
	for {
		timeline, err := f.Queues.History.Read(ctx, key.Tenant, id, key.Queue)
		if err != nil {
			return Found{}, err
		}
		latest := timeline.Latest
		hook, err := f.get(ctx, Key{Queue: latest.Queue, Tenant: key.Tenant}, id, latest.Place)
		switch {
		case err != nil:
			return Found{}, err
		case hook == nil && latest.State == subjects.WebhookDelivered && latest.Seq != 0 && latest.Place != previous.Latest.Place:
			previous = timeline // Its kept copy is gone, which a redelivery may have done just now.
			continue
		case hook != nil || latest.State == subjects.WebhookDelivered || latest.State == subjects.WebhookCancelled:
			return describe(timeline, hook), nil
		case latest.Place != previous.Latest.Place:
			previous = timeline // The webhook may have moved just now, so the history is read again.
			continue
		case searched:
			return describeMissing(timeline)
		}
		hook, err = f.search(ctx, key, id)
		if err != nil {
			return Found{}, err
		}
		if hook != nil && !hook.Origin().Before(latest.Accepted) {
			return describe(timeline, hook), nil
		}
		searched = true // The webhook may have been delivered during the search.
	}
}

// get returns the webhook in a place, or nil if it is not there.
func (f *Finder) get(ctx context.Context, key Key, id string, place Place) (*Webhook, error) {
	if place.Seq == 0 {
		return nil, nil
	}
	hook, err := f.Queues.Get(ctx, State(place.State), key.Queue, place.Seq)
	if errors.Is(err, store.ErrNotFound) || (err == nil && (hook.Key != key || hook.ID != id)) {
		return nil, nil
	}
	return hook, err
}

// describe goes by the stored webhook, if there is one, since the history may be behind it.
func describe(timeline Timeline, hook *Webhook) Found {
	latest := timeline.Latest
	status := subjects.WebhookStatus{
		State: latest.State, Reason: latest.Reason, Queue: latest.Queue, Host: latest.Host, Accepted: latest.Accepted, Priority: latest.Priority,
		Attempts: append([]subjects.WebhookAttempt{}, timeline.Attempts...), HistoryIncomplete: !timeline.Complete,
	}
	if hook == nil {
		return Found{WebhookStatus: status}
	}
	if hook.Queue != latest.Queue || !hook.Origin().Equal(latest.Accepted) {
		status.Attempts = []subjects.WebhookAttempt{} // Those are of an older webhook with the same id.
	}
	status.State, status.Reason, status.Priority = hook.State.Public(), hook.Reason, hook.Priority
	status.Queue, status.Host, status.Accepted = hook.Queue, hook.Host(), hook.Origin()
	if hook.State == Retrying {
		status.NextAttempt = hook.Due.Truncate(time.Millisecond)
	}
	if status.HistoryIncomplete || hook.Place() != latest.Place {
		status.HistoryIncomplete, status.LastError = true, hook.Error
	}
	return Found{status, hook}
}

// describeMissing answers for a webhook that is not stored, and that the history does not call delivered or cancelled.
func describeMissing(timeline Timeline) (Found, error) {
	switch {
	case timeline.Latest.State == subjects.WebhookDead:
		return describe(timeline, nil), nil
	case timeline.Records > 0:
		return Found{}, rpc.Errorf(subjects.UnknownID, "id: this webhook was accepted at %s, but is no longer stored, and there is no history "+
			"of how it ended; it was purged, or sent by a worker that recorded nothing", timeline.Latest.Accepted.Format(time.RFC3339))
	default:
		return Found{}, rpc.Errorf(subjects.UnknownID, "id: the tenant has no such webhook, stored or in the history; history lasts up to 7 days")
	}
}
