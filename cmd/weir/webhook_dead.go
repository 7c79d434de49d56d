package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
)

// webhookSelection is the flags that pick dead letters.
type webhookSelection struct {
	webhookFilter `embed:""`

	ID string `name:"id" help:"Only the webhook with this id."`
}

func (s webhookSelection) selection() admin.Selection {
	return admin.Selection{Filter: admin.Filter(s.webhookFilter), ID: s.ID}
}

type webhookDeadCommand struct {
	remote           `embed:""`
	webhookSelection `embed:""`

	Limit int `default:"100" help:"Most dead letters to show, oldest first."`
}

func (c *webhookDeadCommand) Run(ctx context.Context, term terminal) error {
	if c.Limit < 1 {
		return errors.New("--limit: must be at least 1")
	}
	all, err := c.collect(ctx)
	if err != nil {
		return err
	}
	return c.print(term, all, func() {
		if len(all.Letters) == 0 {
			fmt.Fprintln(term.out, "No dead letters.")
			return
		}
		rows := [][]string{{"DIED", "QUEUE", "TENANT", "ID", "HOST", "ATTEMPTS", "REASON", "LAST ERROR", "RESPONSE"}}
		for _, l := range all.Letters {
			rows = append(rows, []string{
				l.Died.Format(time.RFC3339), l.Queue, l.Tenant, l.ID, l.Host, strconv.Itoa(l.Attempts), l.Reason, l.Error, shortResponse(l.Response),
			})
		}
		term.table(rows)
		if all.Next != "" {
			fmt.Fprintln(term.out, "… and more; raise --limit to see them.")
		}
	})
}

// collect asks for no more letters than are still wanted, so that the last page's Next leads to the rest.
func (c *webhookDeadCommand) collect(ctx context.Context) (all admin.DeadLetters, err error) {
	nc, err := c.connect()
	if err != nil {
		return all, err
	}
	defer nc.Close()
	all.Letters = []admin.DeadLetter{}
	askForRest := func(ctx context.Context, request admin.DeadRequest) (admin.DeadLetters, error) {
		request.Limit = min(c.Limit-len(all.Letters), admin.MaxWebhooksListed)
		return admin.ListDead.Call(ctx, admin.Over(nc), request)
	}
	for page, err := range admin.ListDead.PagesFrom(ctx, admin.DeadRequest{Selection: c.selection()}, askForRest) {
		all.Letters, all.Next = append(all.Letters, page.Letters...), page.Next
		if err != nil || len(all.Letters) >= c.Limit {
			return all, err
		}
	}
	return all, nil
}

// shortResponse fits the start of a receiver's response into a table's cell.
func shortResponse(response string) string {
	const maxCharacters = 60
	line := []rune(strings.Join(strings.Fields(response), " "))
	if len(line) > maxCharacters {
		return string(line[:maxCharacters]) + "…"
	}
	return string(line)
}

type webhookReplayCommand struct {
	operator         `embed:""`
	webhookSelection `embed:""`

	All bool `help:"Every dead letter."`
}

func (c *webhookReplayCommand) Run(ctx context.Context, term terminal) error {
	if c.webhookSelection == (webhookSelection{}) && !c.All {
		return errors.New("say which: --tenant, --queue, --id or --all")
	}
	total, err := ask(ctx, &c.remote, admin.ReplayDead, admin.ReplayRequest{Selection: c.selection(), All: c.All, By: c.name(), Reason: c.Reason})
	if err != nil {
		return err
	}
	err = c.print(term, total, func() { fmt.Fprintf(term.out, "Replayed %d.\n", total.Replayed) })
	switch {
	case total.Skipped > 0:
		return fmt.Errorf("%d stay dead, because their queue is full or no longer in the policy", total.Skipped)
	case total.Replayed == 0 && c.ID != "":
		return fmt.Errorf("no dead letter has the id %q", c.ID)
	}
	return err
}
