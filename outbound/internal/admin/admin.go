// Package admin answers requests about webhooks: an operator's, and a sender's to send, follow or cancel one.
// Any worker can answer for the whole deployment: it reads JetStream, and asks other workers what only they know.
package admin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/subjects"
)

const defaultGrace = 24 * time.Hour

// Service answers the admin requests. Every exported field is required.
type Service struct {
	NATS    *nats.Conn
	Queues  *queue.Queues
	Secrets *secret.Store
	Policy  *policy.Source
	Events  *events.Publisher
	Finder  *queue.Finder
	Now     func() time.Time

	lookups, withdrawals perTenantLimit
}

// Start begins to answer. The returned function answers what has been received, and stops.
func (s *Service) Start() (stop func(), err error) {
	var stops []func()
	stop = func() {
		var stopping sync.WaitGroup
		for _, stopOne := range stops {
			stopping.Go(stopOne)
		}
		stopping.Wait()
	}
	heart := s.Queues.Client.Heartbeat
	guard := admin.Guard{NATS: s.NATS, Heart: heart, Audit: s.Events}
	for _, route := range []route{
		guarded(guard, 1, admin.ListQueues.HandledBy(s.queues)),
		guarded(guard, 1, admin.ListDead.HandledBy(s.dead)),
		guarded(guard, 1, admin.ReplayDead.HandledBy(s.replay)),
		guarded(guard, 1, admin.PurgeWebhooks.HandledBy(s.purge)),
		guarded(guard, 1, admin.ShowSecret.HandledBy(s.secret)),
		guarded(guard, 1, admin.EncryptSecrets.HandledBy(s.encrypt)),
		guarded(guard, 1, admin.FindWebhook.HandledBy(s.findTenants)),
		guarded(guard, maxRequests, admin.ShowWebhook.HandledBy(s.status)),
		guarded(guard, maxRequests, admin.CancelWebhook.HandledBy(s.cancelForOperator)),
		guarded(guard, maxRequests, admin.RedeliverWebhook.HandledBy(s.redeliver)),
		{subjects.WebhookStatusSubject, maxRequests, answering(s.status)},
		{subjects.WebhookCancelSubject, maxRequests, answering(s.cancelForSender)},
	} {
		stopOne, err := rpc.Serve(s.NATS, heart.Announce, route.subject, route.atOnce, route.handle)
		if err != nil {
			stop()
			return nil, err
		}
		stops = append(stops, stopOne)
	}
	return stop, nil
}

// route is a subject, with how many of its requests are answered at once.
type route struct {
	subject string
	atOnce  int
	handle  rpc.Stages
}

func guarded(guard admin.Guard, atOnce int, handler admin.Handler) route {
	return route{handler.Subject, atOnce, func(ctx context.Context, msg *nats.Msg) func() {
		return func() { guard.Answer(ctx, handler, msg) }
	}}
}

func answering[In, Out any](handle func(context.Context, In) (Out, error)) rpc.Stages {
	return func(ctx context.Context, msg *nats.Msg) func() {
		return func() { rpc.Answer(ctx, msg, handle) }
	}
}

func (s *Service) parseFilter(filter admin.Filter) (queue.Key, error) {
	key, queues := queue.Key{Queue: check.Name(filter.Queue), Tenant: filter.Tenant}, s.Policy.Current().Outbound.Queues
	if _, known := queues[key.Queue]; key.Queue != "" && !known && !s.Queues.Has(key.Queue) {
		return key, rpc.BadRequest("queue: none is named %.64q%s", key.Queue, suggest.Hint(key.Queue, slices.Sorted(maps.Keys(queues))))
	}
	return key, rpc.ID(key.Tenant).Optional("tenant")
}

func parseLimit(limit int) (int, error) {
	if limit < 0 || limit > admin.MaxWebhooksListed {
		return 0, rpc.BadRequest("limit: must be from 1 to %d", admin.MaxWebhooksListed)
	}
	return cmp.Or(limit, admin.DefaultWebhooksListed), nil
}

func (s *Service) audit(subject string, key queue.Key, by, reason, detail string) {
	s.Events.Emit(act(subject, key, by, reason, detail))
}

func act(subject string, key queue.Key, by, reason, detail string) events.Event {
	event := events.OperatorAct(strings.TrimPrefix(subject, subjects.AdminPrefix), by, reason)
	event.Tenant, event.Queue, event.Detail = key.Tenant, key.Queue, detail
	return event
}

func (s *Service) purge(ctx context.Context, r admin.PurgeRequest) (reply admin.Purged, err error) {
	key, err := s.parseFilter(r.Filter)
	switch {
	case err != nil:
		return reply, err
	case key == queue.Key{} && !r.All:
		return reply, rpc.BadRequest("tenant, queue or all: one is required")
	case !r.Backlog && !r.Dead:
		return reply, rpc.BadRequest("backlog or dead: say what to purge")
	}
	counts := &reply.Purged
	if r.Backlog {
		counts.Pending, err = s.Queues.Purge(ctx, queue.Pending, key)
	}
	if r.Backlog && err == nil {
		counts.Retrying, err = s.Queues.Purge(ctx, queue.Retrying, key)
	}
	if r.Dead && err == nil {
		counts.Dead, err = s.Queues.Purge(ctx, queue.Dead, key)
	}
	// A purge that failed part of the way is audited too, since it may have deleted webhooks.
	s.audit(admin.PurgeWebhooks.Subject, key, r.By, r.Reason, counts.String())
	return reply, err
}

func (s *Service) secret(ctx context.Context, r admin.SecretRequest) (reply admin.Secret, err error) {
	if err := rpc.ID(r.Tenant).Required("tenant"); err != nil {
		return reply, err
	}
	next, grace, err := parseRotation(r)
	if err != nil {
		return reply, err
	}
	var keys secret.Keys
	detail := "shown"
	if next == nil {
		keys, err = s.Secrets.Read(ctx, r.Tenant)
	} else {
		keys, err = s.Secrets.Rotate(ctx, r.Tenant, next, s.Now(), grace)
		detail = "rotated with a grace of " + policy.FormatDuration(grace)
	}
	if err != nil {
		return reply, err
	}
	s.audit(admin.ShowSecret.Subject, queue.Key{Tenant: r.Tenant}, r.By, r.Reason, detail)
	if next != nil {
		err = s.Secrets.Announce(ctx, r.Tenant)
	}
	return admin.Secret{Tenant: r.Tenant, Secret: keys.Current.Text(), GraceUntil: keys.GraceUntil(s.Now())}, err
}

func (s *Service) encrypt(ctx context.Context, r admin.EncryptRequest) (reply admin.Encrypted, err error) {
	reply.Encrypted, reply.Next, err = s.Secrets.Encrypt(ctx, r.After, time.Now().Add(scanTime))
	if reply.Encrypted > 0 {
		s.audit(admin.EncryptSecrets.Subject, queue.Key{}, r.By, r.Reason, fmt.Sprintf("%d secrets encrypted", reply.Encrypted))
	}
	return reply, err
}

// parseRotation returns the new key and the old one's grace. It returns no key if the request only asks to see the
// secret.
func parseRotation(r admin.SecretRequest) (next secret.Key, grace time.Duration, err error) {
	switch {
	case r.Set != "":
		if next, err = secret.Parse(r.Set); err != nil {
			return nil, 0, rpc.BadRequest("set: %v", err)
		}
	case r.Rotate:
		next = secret.Random()
	case r.Grace != "":
		return nil, 0, rpc.BadRequest("grace: goes only with rotate or set")
	}
	if r.Grace == "" {
		return next, defaultGrace, nil
	}
	if grace, err = policy.ParseDuration(r.Grace); err != nil {
		return nil, 0, rpc.BadRequest("grace: %.200v", err)
	}
	return next, grace, nil
}
