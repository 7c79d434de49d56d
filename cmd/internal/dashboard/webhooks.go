package dashboard

import (
	"context"
	"errors"
	"slices"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/subjects"
)

const (
	// webhookRows is how many backlogs, and how many of a tenant's dead letters, are listed.
	webhookRows = 25
	// maxLetterPages is how many empty pages are skipped in a search for dead letters.
	maxLetterPages = 5
	// maxSameID is for how many tenants a webhook's status is shown, when several have used its id.
	maxSameID = 5
)

// webhooks is the largest backlogs, and the problems of all backlogs.
type webhooks struct {
	admin.Queues
	// Letters has the oldest dead letter of each bucket in Problems.Dead.
	Letters []admin.DeadLetter `json:"letters"`
	// Cleared lists the tenants for which dead_letters is firing, but which have none left.
	Cleared []string `json:"cleared,omitempty"`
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
	w.Cleared, err = d.askCleared(ctx, w.Total.Dead)
	return w, err
}

// askCleared returns [webhooks.Cleared]. While there are any dead letters, it asks about the most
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
}

func (d *Dashboard) askTenantWebhooks(ctx context.Context, tenant string) (tenantWebhooks, error) {
	filter := admin.Filter{Tenant: tenant}
	queues, err := admin.ListQueues.Call(ctx, d.ifAllowed, admin.QueuesRequest{Filter: filter})
	if err != nil {
		return tenantWebhooks{}, err
	}
	dead, err := d.askLetters(ctx, filter, webhookRows)
	return tenantWebhooks{queues, dead.Letters}, err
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
		status, err := admin.ShowWebhook.Call(ctx, d.ifAllowed, ref)
		one := webhookStatus{Tenant: ref.Tenant, Status: &status}
		if refusal, ok := errors.AsType[*subjects.Error](err); ok {
			one.Status, one.Message = nil, refusal.Message
		} else if err != nil {
			return found, err
		}
		found.Webhooks = append(found.Webhooks, one)
	}
	return found, nil
}
