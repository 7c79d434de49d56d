package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/pacer"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

// A request to withdraw a webhook waits up to attemptWait for a running attempt to end, and looks again
// after each attemptPoll.
const attemptWait, attemptPoll = 2 * time.Second, 50 * time.Millisecond

// sameRedeliveryWithin is how soon after a redelivery another to the same URL counts as the same one. Without it,
// the first of several at once could be delivered before the last had looked.
const sameRedeliveryWithin = time.Second

func (s *Service) find(ctx context.Context, ref subjects.WebhookRef) (queue.Found, error) {
	key, err := s.parseFilter(admin.Filter{Tenant: ref.Tenant, Queue: ref.Queue})
	if err := cmp.Or(rpc.ID(ref.Tenant).Required("tenant"), rpc.ID(ref.ID).Required("id"), err); err != nil {
		return queue.Found{}, err
	}
	done, err := s.lookups.begin(ref.Tenant)
	if err != nil {
		return queue.Found{}, err
	}
	defer done()
	return s.Finder.Find(ctx, key, ref.ID)
}

func (s *Service) status(ctx context.Context, ref subjects.WebhookRef) (subjects.WebhookStatus, error) {
	found, err := s.find(ctx, ref)
	return found.WebhookStatus, err
}

func (s *Service) findTenants(ctx context.Context, r admin.FindRequest) (admin.Tenants, error) {
	if err := rpc.ID(r.ID).Required("id"); err != nil {
		return admin.Tenants{}, err
	}
	all, err := s.Queues.History.Tenants(ctx, r.ID)
	listed := min(len(all), admin.DefaultWebhooksListed)
	return admin.Tenants{Tenants: all[:listed], Omitted: len(all) - listed}, err
}

// change is a request to cancel or redeliver a webhook, and how it is audited.
type change struct {
	admin.ChangeRequest
	// subject names the act, and emit records it.
	subject string
	emit    func(events.Event)
}

func (s *Service) cancelForOperator(ctx context.Context, r admin.ChangeRequest) (subjects.Cancelled, error) {
	return s.cancel(ctx, change{r, admin.CancelWebhook.Subject, s.Events.Emit})
}

// cancelForSender takes no name and no reason, so that a sender cannot pass for an operator in the audit log.
func (s *Service) cancelForSender(ctx context.Context, ref subjects.WebhookRef) (subjects.Cancelled, error) {
	return s.cancel(ctx, change{admin.ChangeRequest{WebhookRef: ref, By: events.BySender}, admin.CancelWebhook.Subject, s.Events.EmitForCaller})
}

func (s *Service) cancel(ctx context.Context, r change) (subjects.Cancelled, error) {
	found, result, err := s.withdraw(ctx, r, pacer.Withdrawal{}, func(*queue.Webhook) bool { return false })
	if result == pacer.Withdrawn {
		found.State = subjects.WebhookCancelled
	}
	return subjects.Cancelled{Cancelled: found.State == subjects.WebhookCancelled, State: found.State, InFlight: result == pacer.InFlight}, err
}

func (s *Service) redeliver(ctx context.Context, r admin.RedeliverRequest) (reply admin.Redelivered, err error) {
	if r.URL != "" {
		if r.URL, err = CleanURL(r.URL); err != nil {
			return reply, err
		}
	}
	since := s.Now().Add(-sameRedeliveryWithin)
	isDone := func(hook *queue.Webhook) bool {
		return hook.RequeuedSince(since) && cmp.Or(r.URL, hook.URL) == hook.URL
	}
	redelivery := change{r.ChangeRequest, admin.RedeliverWebhook.Subject, s.Events.Emit}
	found, result, err := s.withdraw(ctx, redelivery, pacer.Withdrawal{Requeue: true, URL: r.URL}, isDone)
	switch {
	case err != nil, result == pacer.Withdrawn:
	case result == pacer.InFlight:
		err = errors.New("an attempt at this webhook is running; ask again when it has ended")
	case found.Stored == nil:
		err = bodyIsGone(found.State)
	case isDone(found.Stored):
	case found.Stored.State != queue.Pending: // A pending webhook is in its queue already.
		hook := found.Stored
		hook.URL = cmp.Or(r.URL, hook.URL)
		if err = s.Queues.Replay(ctx, s.Policy.Current().Outbound.Queues[hook.Queue], hook); err == nil {
			redelivery.audit(hook, r.URL, "")
		}
	}
	return admin.Redelivered{Queued: true}, err
}

func bodyIsGone(state subjects.WebhookState) error {
	advice := "its sender must send it again, under a new id"
	if state == subjects.WebhookDelivered {
		advice = "a delivered body is kept only for as long as its queue's keep_delivered says"
	}
	return rpc.BadRequest("id: this webhook is %s, and Weir no longer has its body; %s", state, advice)
}

// withdraw finds a webhook. If it is pending or retrying, it has the webhook's bucket carry out the request,
// and audits that. Otherwise, or if it isDone already, there is nothing to withdraw, and the result is empty.
func (s *Service) withdraw(ctx context.Context, r change, request pacer.Withdrawal, isDone func(*queue.Webhook) bool) (found queue.Found, result pacer.WithdrawalResult, err error) {
	done, err := s.withdrawals.begin(r.Tenant)
	if err != nil {
		return found, "", err
	}
	defer done()
	for giveUpAt := time.Now().Add(attemptWait); ; {
		if found, err = s.find(ctx, r.WebhookRef); err != nil {
			return found, "", err
		}
		p, hook := s.Policy.Current(), found.Stored
		if _, known := p.Outbound.Queues[found.Queue]; request.Requeue && !known {
			return found, "", rpc.BadRequest("queue: %s is no longer in the policy", found.Queue)
		}
		// Queueing a pending webhook afresh for the same URL would only cost it its place.
		keepsItsPlace := found.State == subjects.WebhookPending && request.Requeue && request.URL == ""
		if hook == nil || hook.State == queue.Dead || hook.State == queue.Delivered || keepsItsPlace || isDone(hook) {
			return found, "", nil
		}
		request.Key, request.State, request.Seq = hook.Key, hook.State, hook.Seq
		result, err = pacer.Withdraw(ctx, s.NATS, p, request)
		switch {
		case result == pacer.Withdrawn:
			r.audit(hook, request.URL, "")
			return found, result, nil
		case errors.Is(err, context.DeadlineExceeded):
			r.audit(hook, request.URL, "; not confirmed")
			return found, result, err
		case err != nil, result == pacer.InFlight && time.Now().After(giveUpAt):
			return found, result, err
		}
		if err := retry.Sleep(ctx, attemptPoll); err != nil {
			return found, "", err
		}
	}
}

// audit names a new URL only by its host, since the rest may hold a secret.
func (r change) audit(hook *queue.Webhook, newURL, remark string) {
	detail := fmt.Sprintf("%s, which was %s", hook.ID, hook.State)
	if newURL != "" {
		detail += ", to a new URL at " + (&queue.Webhook{URL: newURL}).Host()
	}
	r.emit(act(r.subject, hook.Key, r.By, r.Reason, detail+remark))
}

// A worker has up to maxRequests unfinished on each subject that concerns one webhook. Such a request can
// take seconds, so one tenant may have only maxPerTenant of them.
const maxRequests, maxPerTenant = 512, 64

// perTenantLimit counts each tenant's unfinished requests. The zero value is ready to use.
type perTenantLimit struct {
	mu         sync.Mutex
	unfinished map[string]int
}

func (l *perTenantLimit) begin(tenant string) (done func(), err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.unfinished[tenant] >= maxPerTenant {
		return nil, fmt.Errorf("this tenant has %d such requests under way; ask again", maxPerTenant)
	}
	if l.unfinished == nil {
		l.unfinished = map[string]int{}
	}
	l.unfinished[tenant]++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.unfinished[tenant]--; l.unfinished[tenant] == 0 {
			delete(l.unfinished, tenant)
		}
	}, nil
}
