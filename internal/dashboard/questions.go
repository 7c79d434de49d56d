package dashboard

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/webhookadmin"
)

const (
	// rollCall is how long the limiters have to answer. Nobody knows how many there are, so it is all spent.
	rollCall = 750 * time.Millisecond
	// webhookRows is how many backlogs, and how many dead letters, are listed.
	webhookRows = 25
)

func (d *Dashboard) askReplicas(ctx context.Context) ([]replica, error) {
	ctx, cancel := context.WithTimeout(ctx, rollCall)
	defer cancel()
	asked := time.Now()
	statuses, err := limiteradmin.Statuses(ctx, d.nc)
	if err != nil {
		return nil, err
	}
	if len(statuses) == 0 && ctx.Err() != nil {
		return nil, fmt.Errorf("no limiter answered within %v", rollCall)
	}
	replicas := d.history.record(asked, statuses)
	if len(statuses) == 0 {
		return nil, nats.ErrNoResponders
	}
	return replicas, nil
}

func (d *Dashboard) askAlerts(ctx context.Context) (alertadmin.Status, error) {
	return rpc.Call[alertadmin.Status](ctx, d.nc, alertadmin.StatusSubject, struct{}{})
}

func (d *Dashboard) askPolicy(ctx context.Context) (policy.Document, error) {
	return rpc.Call[policy.Document](ctx, d.nc, limiteradmin.PolicySubject, struct{}{})
}

// webhooks is the largest backlogs and the oldest dead letters.
type webhooks struct {
	webhookadmin.Queues
	Letters []webhookadmin.DeadLetter `json:"letters"`
}

func (d *Dashboard) askWebhooks(ctx context.Context) (webhooks, error) {
	queues, err := rpc.Call[webhookadmin.Queues](ctx, d.nc, webhookadmin.QueuesSubject, webhookadmin.QueuesRequest{Limit: webhookRows})
	if err != nil || queues.Total.Dead == 0 {
		return webhooks{Queues: queues, Letters: []webhookadmin.DeadLetter{}}, err
	}
	dead, err := rpc.Call[webhookadmin.DeadLetters](ctx, d.nc, webhookadmin.DeadSubject, webhookadmin.DeadRequest{Limit: webhookRows})
	return webhooks{Queues: queues, Letters: dead.Letters}, err
}

// changes is the first page of each kind of live change, newest first.
type changes struct {
	Changes []overrides.Change `json:"changes"`
	// Cut lists the kinds that have further pages.
	Cut []overrides.Kind `json:"cut,omitempty"`
}

func (d *Dashboard) askChanges(ctx context.Context) (changes, error) {
	all := changes{Changes: []overrides.Change{}}
	for _, kind := range []overrides.Kind{overrides.Block, overrides.Limit, overrides.Tier} {
		page, err := rpc.Call[overrides.Listing](ctx, d.nc, kind.ListSubject(), overrides.ListRequest{})
		if err != nil {
			return all, err
		}
		if all.Changes = append(all.Changes, page.Changes...); page.Next != "" {
			all.Cut = append(all.Cut, kind)
		}
	}
	slices.SortStableFunc(all.Changes, func(a, b overrides.Change) int { return b.Since.Compare(a.Since) })
	return all, nil
}
