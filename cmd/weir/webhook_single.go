package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/subjects"
)

// askAgain outlasts a running attempt, a change of workers, and the search of a long backlog.
var askAgain = retry.Policy{First: 100 * time.Millisecond, Longest: time.Second, GiveUpAfter: 30 * time.Second}

// askWhileUnavailable is [ask] for a request that is safe to repeat. It also repeats one whose reply is not final.
func askWhileUnavailable[In, Out any](ctx context.Context, r *remote, request admin.Request[In, Out], in In, notFinal func(Out) error) (reply Out, err error) {
	err = askAgain.Do(ctx, func() error {
		reply, err = ask(ctx, r, request, in)
		if answer, ok := errors.AsType[*subjects.Error](err); ok && answer.Code == subjects.Unavailable {
			return err
		} else if err != nil || notFinal == nil {
			return retry.Permanent(err)
		}
		return notFinal(reply)
	}, nil)
	return reply, err
}

type webhookStatusCommand struct {
	remote `embed:""`

	ID     string `arg:"" help:"The webhook's id."`
	Tenant string `help:"Whose webhook it is. Without this, Weir looks the id up in the history."`
	Queue  string `help:"Its queue, if the id was used in several."`
}

func (c *webhookStatusCommand) Run(ctx context.Context, term terminal) (err error) {
	if c.Tenant == "" {
		if c.Tenant, err = c.findTenant(ctx); err != nil {
			return err
		}
	}
	status, err := askWhileUnavailable(ctx, &c.remote, admin.ShowWebhook,
		subjects.WebhookRef{Tenant: c.Tenant, ID: c.ID, Queue: c.Queue}, nil)
	if err != nil {
		return err
	}
	return c.print(term, status, func() { c.printStatus(term, status) })
}

func (c *webhookStatusCommand) findTenant(ctx context.Context) (string, error) {
	found, err := ask(ctx, &c.remote, admin.FindWebhook, admin.FindRequest{ID: c.ID})
	switch {
	case err != nil:
		return "", err
	case len(found.Tenants) == 0:
		return "", fmt.Errorf("the history has no webhook with the id %q; give --tenant to search that tenant's queues too", c.ID)
	case len(found.Tenants) > 1:
		return "", fmt.Errorf("%d tenants have used the id %q; choose one with --tenant: %s",
			len(found.Tenants)+found.Omitted, c.ID, harmless(strings.Join(found.Tenants, ", ")))
	}
	return found.Tenants[0], nil
}

func (c *webhookStatusCommand) printStatus(term terminal, status subjects.WebhookStatus) {
	state := string(status.State)
	if status.Reason != "" {
		state += " (" + status.Reason + ")"
	}
	facts := [][]string{{"State:", state}, {"Tenant:", c.Tenant}, {"Queue:", status.Queue}, {"Host:", status.Host}, {"Accepted:", status.Accepted.Format(time.RFC3339)}}
	if status.Priority != "" {
		facts = append(facts, []string{"Priority:", status.Priority})
	}
	if !status.NextAttempt.IsZero() {
		facts = append(facts, []string{"Next attempt:", status.NextAttempt.Format(time.RFC3339)})
	}
	if status.LastError != "" {
		facts = append(facts, []string{"Last error:", status.LastError})
	}
	term.table(facts)
	if len(status.Attempts) > 0 {
		rows := [][]string{{"ATTEMPT", "TOOK", "RESULT", "RESPONSE"}}
		for _, a := range status.Attempts {
			result := cmp.Or(a.Error, "HTTP "+strconv.Itoa(a.HTTPStatus))
			rows = append(rows, []string{a.Time.Format(time.RFC3339), fmt.Sprint(a.MS, "ms"), result, strings.TrimSpace(a.Response)})
		}
		fmt.Fprintln(term.out)
		term.table(rows)
	}
	if status.HistoryIncomplete {
		fmt.Fprintln(term.out, "\nThere is no history of some or all of this webhook: an earlier release handled it, or the history has expired or was not stored.")
	}
}

// webhookChange is the flags of a command that changes one webhook.
type webhookChange struct {
	operator `embed:""`

	ID     string `arg:"" help:"The webhook's id."`
	Tenant string `required:"" help:"Whose webhook it is."`
	Queue  string `help:"Its queue, if the id was used in several."`
}

func (c *webhookChange) request() admin.ChangeRequest {
	return admin.ChangeRequest{WebhookRef: subjects.WebhookRef{Tenant: c.Tenant, ID: c.ID, Queue: c.Queue}, By: c.name(), Reason: c.Reason}
}

type webhookCancelCommand struct {
	webhookChange `embed:""`
}

func (c *webhookCancelCommand) Run(ctx context.Context, term terminal) error {
	reply, err := askWhileUnavailable(ctx, &c.remote, admin.CancelWebhook, c.request(), func(reply subjects.Cancelled) error {
		if reply.InFlight {
			return errors.New("not cancelled: an attempt at it is still running")
		}
		return nil
	})
	if err != nil {
		return err
	}
	err = c.print(term, reply, func() {
		if reply.Cancelled {
			fmt.Fprintln(term.out, "cancelled", harmless(c.ID))
		}
	})
	if err == nil && !reply.Cancelled {
		fmt.Fprintln(term.err, "not cancelled: it is already", reply.State)
		return errRefused
	}
	return err
}

type webhookRedeliverCommand struct {
	webhookChange `embed:""`

	URL string `name:"url" help:"Send it here instead."`
}

// Run does not repeat its request, since a webhook that was delivered meanwhile would then be sent twice.
func (c *webhookRedeliverCommand) Run(ctx context.Context, term terminal) error {
	reply, err := ask(ctx, &c.remote, admin.RedeliverWebhook, admin.RedeliverRequest{ChangeRequest: c.request(), URL: c.URL})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() { fmt.Fprintln(term.out, "queued", harmless(c.ID)) })
}
