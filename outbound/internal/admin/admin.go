// Package admin answers the operator's requests about webhooks. It works on the streams alone, so any
// replica answers for the whole deployment.
package admin

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/internal/webhookadmin"
	"github.com/weir/weir/outbound/internal/field"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/subjects"
)

const (
	defaultGrace = 24 * time.Hour
	stopTimeout  = 5 * time.Second
)

type desk struct{ pacer.Config }

// Start begins to answer.
func Start(nc *nats.Conn, cfg pacer.Config) (stop func(), err error) {
	d := &desk{cfg}
	var subs []*nats.Subscription
	keep := func(sub *nats.Subscription, failure error) {
		if err = cmp.Or(err, failure); failure == nil {
			subs = append(subs, sub)
		}
	}
	keep(rpc.Handle(nc, webhookadmin.QueuesSubject, d.queues))
	keep(rpc.Handle(nc, webhookadmin.DeadSubject, d.dead))
	keep(rpc.Handle(nc, webhookadmin.ReplaySubject, d.replay))
	keep(rpc.Handle(nc, webhookadmin.PurgeSubject, d.purge))
	keep(rpc.Handle(nc, webhookadmin.SecretSubject, d.secret))
	stop = func() {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		rpc.Drain(ctx, subs...)
	}
	if err != nil {
		stop()
	}
	return stop, err
}

func badRequest(format string, args ...any) error {
	return rpc.Errorf(subjects.BadRequest, format, args...)
}

func (d *desk) key(filter webhookadmin.Filter) (queue.Key, error) {
	key, queues := queue.Key{Queue: check.Name(filter.Queue), Tenant: filter.Tenant}, d.Policy.Current().Outbound.Queues
	if _, known := queues[key.Queue]; key.Queue != "" && !known && !d.Queues.Has(key.Queue) {
		return key, badRequest("queue: none is named %.64q%s", key.Queue, suggest.Hint(key.Queue, slices.Sorted(maps.Keys(queues))))
	}
	return key, field.ID(key.Tenant).Bound("tenant")
}

func rows(limit int) (int, error) {
	if limit < 0 || limit > webhookadmin.MaxLimit {
		return 0, badRequest("limit: must be from 1 to %d", webhookadmin.MaxLimit)
	}
	return cmp.Or(limit, webhookadmin.DefaultLimit), nil
}

func (d *desk) audit(subject string, key queue.Key, by, detail string) {
	d.Events.Emit(events.Event{
		Type: events.Admin, Act: strings.TrimPrefix(subject, subjects.AdminPrefix), Tenant: key.Tenant, Queue: key.Queue, By: by, Detail: detail,
	})
}

func (d *desk) purge(ctx context.Context, r webhookadmin.PurgeRequest) (reply webhookadmin.Purged, err error) {
	key, err := d.key(r.Filter)
	switch err = cmp.Or(err, field.ID(r.By).Bound("by")); {
	case err != nil:
		return reply, err
	case key == queue.Key{} && !r.All:
		return reply, badRequest("tenant, queue or all: one is required")
	case !r.Backlog && !r.Dead:
		return reply, badRequest("backlog or dead: say what to purge")
	}
	counts := &reply.Purged
	if r.Backlog {
		if counts.Pending, err = d.Queues.Purge(ctx, queue.Pending, key); err == nil {
			counts.Retrying, err = d.Queues.Purge(ctx, queue.Retrying, key)
		}
	}
	if r.Dead && err == nil {
		counts.Dead, err = d.Queues.Purge(ctx, queue.Dead, key)
	}
	d.audit(webhookadmin.PurgeSubject, key, r.By, counts.String())
	return reply, err
}

func (d *desk) secret(ctx context.Context, r webhookadmin.SecretRequest) (reply webhookadmin.Secret, err error) {
	if err := cmp.Or(field.ID(r.Tenant).Require("tenant"), field.ID(r.By).Bound("by")); err != nil {
		return reply, err
	}
	next, grace, err := rotation(r)
	if err != nil {
		return reply, err
	}
	var keys secret.Keys
	detail := "shown"
	if next == nil {
		keys, err = d.Secrets.Read(ctx, r.Tenant)
	} else {
		keys, err = d.Secrets.Rotate(ctx, r.Tenant, next, d.Now(), grace)
		detail = "rotated with a grace of " + policy.FormatDuration(grace)
	}
	if err != nil {
		return reply, err
	}
	d.audit(webhookadmin.SecretSubject, queue.Key{Tenant: r.Tenant}, r.By, detail)
	return webhookadmin.Secret{Tenant: r.Tenant, Secret: keys.Current.Text(), GraceUntil: keys.GraceUntil(d.Now())}, nil
}

// rotation returns no key if the request only asks for the secret.
func rotation(r webhookadmin.SecretRequest) (next secret.Key, grace time.Duration, err error) {
	switch {
	case r.Set != "":
		if next, err = secret.Parse(r.Set); err != nil {
			return nil, 0, badRequest("set: %v", err)
		}
	case r.Rotate:
		next = secret.Random()
	case r.Grace != "":
		return nil, 0, badRequest("grace: goes only with rotate or set")
	}
	if r.Grace == "" {
		return next, defaultGrace, nil
	}
	if grace, err = policy.ParseDuration(r.Grace); err != nil {
		return nil, 0, badRequest("grace: %.200v", err)
	}
	return next, grace, nil
}
