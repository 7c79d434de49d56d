package dashboard

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

const (
	// webhookRows is how many backlogs, and how many of a tenant's dead letters, are listed.
	webhookRows = 25
	// maxLetterPages is how many empty pages are skipped in a search for dead letters.
	maxLetterPages = 5
	// maxSameID is for how many tenants a webhook's status is shown, when several have used its id.
	maxSameID = 5
	// maxQueues is in how many queues a webhook's id is looked for, one by one.
	maxQueues = 10
)

// webhooks is the largest backlogs, and the problems of all backlogs.
type webhooks struct {
	admin.Queues
	// Letters has the oldest dead letter of each bucket in Problems.Dead.
	Letters []admin.DeadLetter `json:"letters"`
	// cleared lists the tenants for which dead_letters is firing, but which have none left.
	cleared []string
}

func (d *Dashboard) askWebhooks(ctx context.Context) (w webhooks, err error) {
	w.Queues, err = admin.ListQueues.Call(ctx, d.ifAllowed, admin.QueuesRequest{Limit: webhookRows})
	if err != nil {
		return w, err
	}
	w.Letters = []admin.DeadLetter{}
	for _, bucket := range w.Problems.Dead.Buckets {
		oldest, err := d.askLetters(ctx, admin.Filter{Tenant: bucket.Tenant, Queue: bucket.Queue}, 1)
		if err != nil {
			return w, err
		}
		w.Letters = append(w.Letters, oldest.Letters...)
	}
	w.cleared, err = d.askCleared(ctx, w.Total.Dead)
	return w, err
}

// cleared returns that part of the last answer, without asking.
func (d *Dashboard) cleared() []string {
	latest, _ := d.webhooks.peek()
	return cmp.Or(latest.Current(), new(webhooks)).cleared
}

func (d *Dashboard) askStranded(ctx context.Context) (buckets []admin.Bucket, err error) {
	err = d.ifAllowed(ctx, "$JS.API.STREAM.NAMES", func(ctx context.Context, _ *nats.Conn) (err error) {
		buckets, err = outbound.Waiting(ctx, d.js)
		return err
	})
	return buckets, err
}

// askCleared returns webhooks.cleared. While there are any dead letters, it asks about the most
// urgent alerts only.
func (d *Dashboard) askCleared(ctx context.Context, allDead int64) (cleared []string, err error) {
	alerts := d.alerts.read(ctx).Data
	if alerts == nil {
		return nil, nil
	}
	asked := 0
	for _, alert := range alerts.Firing {
		if alert.Name != admin.DeadLettersAlert || len(alert.Group) > 0 || asked == webhookRows {
			continue
		}
		var left admin.DeadLetters
		if allDead > 0 {
			asked++
			left, err = d.askLetters(ctx, admin.Filter{Tenant: alert.Subject}, 1)
			if err != nil {
				return nil, err
			}
		}
		if len(left.Letters) == 0 && left.Next == "" {
			cleared = append(cleared, alert.Subject)
		}
	}
	return cleared, nil
}

// askLetters returns the first page of dead letters that is not empty.
func (d *Dashboard) askLetters(ctx context.Context, filter admin.Filter, limit int) (page admin.DeadLetters, err error) {
	pages := 0
	for page, err = range admin.ListDead.Pages(ctx, d.ifAllowed, admin.DeadRequest{Selection: admin.Selection{Filter: filter}, Limit: limit}) {
		if pages++; len(page.Letters) > 0 || pages == maxLetterPages {
			break
		}
	}
	return page, err
}

// tenantWebhooks is one tenant's backlogs and its oldest dead letters.
type tenantWebhooks struct {
	admin.Queues
	Letters []admin.DeadLetter `json:"letters,omitempty"`
	// Replay is the command that sends the dead letters again.
	Replay string `json:"replay,omitempty"`
	// Stuck says that no outbound role answers, so the backlogs were counted in JetStream.
	Stuck bool `json:"stuck,omitempty"`
}

func (d *Dashboard) askTenantWebhooks(ctx context.Context, tenant string) (tenantWebhooks, error) {
	filter := admin.Filter{Tenant: tenant}
	queues, err := admin.ListQueues.Call(ctx, d.ifAllowed, admin.QueuesRequest{Filter: filter})
	if errors.Is(err, nats.ErrNoResponders) || errors.Is(err, context.DeadlineExceeded) {
		for _, bucket := range *cmp.Or(d.stranded.read(ctx).Current(), new([]admin.Bucket)) {
			if bucket.Paused = true; bucket.Tenant == tenant {
				queues.Buckets, queues.Total, err = append(queues.Buckets, bucket), queues.Total.Plus(bucket.Counts), nil
			}
		}
		return tenantWebhooks{Queues: queues, Stuck: true}, err
	} else if err != nil {
		return tenantWebhooks{}, err
	}
	dead, err := d.askLetters(ctx, filter, webhookRows)
	return tenantWebhooks{Queues: queues, Letters: dead.Letters, Replay: "weir webhook replay " + admin.Flag("--tenant", tenant)}, err
}

// webhookStatuses is the webhooks that have one id. Others lists further tenants that have used it,
// and Omitted counts yet more.
type webhookStatuses struct {
	Webhooks []webhookStatus `json:"webhooks"`
	Others   []string        `json:"others,omitempty"`
	Omitted  int             `json:"omitted,omitempty"`
}

// webhookStatus has either a status, or the outbound role's reason for giving none.
type webhookStatus struct {
	Tenant  string                  `json:"tenant"`
	Status  *subjects.WebhookStatus `json:"status,omitempty"`
	Message string                  `json:"message,omitempty"`
	// Backlog is the one in which it waits, if it does. Redeliver is the command that sends a dead one again.
	Backlog   *admin.Bucket `json:"backlog,omitempty"`
	Redeliver string        `json:"redeliver,omitempty"`
}

// askWebhookStatuses looks among all tenants if the reference names none.
func (d *Dashboard) askWebhookStatuses(ctx context.Context, ref subjects.WebhookRef) (found webhookStatuses, err error) {
	found.Webhooks = []webhookStatus{}
	users := admin.Tenants{Tenants: []string{ref.Tenant}}
	if ref.Tenant == "" {
		users, err = admin.FindWebhook.Call(ctx, d.ifAllowed, admin.FindRequest{ID: ref.ID})
		if refusal, ok := errors.AsType[*subjects.Error](err); ok && refusal.Code != subjects.Unavailable {
			return found, nil // No webhook can have this id.
		} else if err != nil {
			return found, err
		}
		slices.Sort(users.Tenants)
	}
	shown := first(users.Tenants, maxSameID)
	found.Others, found.Omitted = users.Tenants[len(shown):], users.Omitted
	for _, ref.Tenant = range shown {
		own, err := d.askInEachQueue(ctx, ref)
		if err != nil {
			return found, err
		}
		found.Webhooks = append(found.Webhooks, own...)
	}
	return found, nil
}

// askInEachQueue returns a tenant's webhooks of one id. Each queue can have one, unless the reference names the queue.
func (d *Dashboard) askInEachQueue(ctx context.Context, ref subjects.WebhookRef) (own []webhookStatus, err error) {
	queues := []string{ref.Queue} // Without a name, the outbound role picks the latest.
	if ref.Queue == "" {
		queues = append(queues, first(d.queueNames(ctx), maxQueues)...)
	}
	var refusal *subjects.Error
	for _, ref.Queue = range queues {
		if slices.ContainsFunc(own, func(one webhookStatus) bool { return one.Status.Queue == ref.Queue }) {
			continue
		}
		status, err := admin.ShowWebhook.Call(ctx, d.ifAllowed, ref)
		if coded, ok := errors.AsType[*subjects.Error](err); ok {
			refusal = cmp.Or(refusal, coded)
			continue
		} else if err != nil {
			return nil, err
		}
		own = append(own, d.withNextStep(ctx, ref, status))
	}
	if own == nil {
		return []webhookStatus{{Tenant: ref.Tenant, Message: refusal.Message}}, nil
	}
	return own, nil
}

func (d *Dashboard) withNextStep(ctx context.Context, ref subjects.WebhookRef, status subjects.WebhookStatus) webhookStatus {
	one := webhookStatus{Tenant: ref.Tenant, Status: &status}
	switch status.State {
	case subjects.WebhookDead:
		one.Redeliver = "weir webhook redeliver " + admin.Flag("--tenant", ref.Tenant) + " " + admin.Flag("--queue", status.Queue) + " " + admin.Argument(ref.ID)
	case subjects.WebhookPending, subjects.WebhookRetrying:
		for _, bucket := range cmp.Or(d.tenantWebhooks.read(ctx, ref.Tenant).Current(), new(tenantWebhooks)).Buckets {
			if bucket.Queue == status.Queue {
				one.Backlog = &bucket
			}
		}
	}
	return one
}

func (d *Dashboard) queueNames(ctx context.Context) []string {
	return slices.Sorted(maps.Keys(cmp.Or(d.policyDocument(ctx), new(policy.Document)).Outbound.Queues))
}
