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

func (s webhookSelection) after(cursor string) admin.Selection {
	return admin.Selection{Filter: admin.Filter(s.webhookFilter), ID: s.ID, After: cursor}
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
	all := admin.DeadLetters{Letters: []admin.DeadLetter{}}
	for more := true; more; more = all.Next != "" && len(all.Letters) < c.Limit {
		page, err := ask[admin.DeadLetters](ctx, &c.remote, admin.DeadSubject,
			admin.DeadRequest{Selection: c.after(all.Next), Limit: min(c.Limit-len(all.Letters), admin.MaxWebhooksListed)})
		if err != nil {
			return err
		}
		all.Letters, all.Next = append(all.Letters, page.Letters...), page.Next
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
	var total admin.Replayed
	for more := true; more; more = total.Next != "" {
		page, err := ask[admin.Replayed](ctx, &c.remote, admin.ReplaySubject,
			admin.ReplayRequest{Selection: c.after(total.Next), All: c.All, By: c.name(), Reason: c.Reason})
		if err != nil {
			return err
		}
		total = admin.Replayed{Replayed: total.Replayed + page.Replayed, Skipped: total.Skipped + page.Skipped, Next: page.Next}
	}
	err := c.print(term, total, func() { fmt.Fprintf(term.out, "Replayed %d.\n", total.Replayed) })
	switch {
	case total.Skipped > 0:
		return fmt.Errorf("%d stay dead, because their queue is full or no longer in the policy", total.Skipped)
	case total.Replayed == 0 && c.ID != "":
		return fmt.Errorf("no dead letter has the id %q", c.ID)
	}
	return err
}
