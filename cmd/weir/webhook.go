package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/webhookadmin"
)

type outboundCommands struct {
	Webhook struct {
		Send   webhookSendCommand   `cmd:"" help:"Queue a webhook."`
		Queues webhookQueuesCommand `cmd:"" help:"Show each tenant's backlog and its time to drain."`
		Dead   webhookDeadCommand   `cmd:"" help:"List the webhooks that were given up."`
		Replay webhookReplayCommand `cmd:"" help:"Put dead letters back in their queues."`
		Purge  webhookPurgeCommand  `cmd:"" help:"Delete a backlog or dead letters for good."`
		Secret webhookSecretCommand `cmd:"" help:"Show or rotate a tenant's signing secret."`
	} `cmd:"" help:"Run the outbound queue."`
}

// webhookFilter is the flags that narrow a command.
type webhookFilter struct {
	Tenant string `help:"Only this tenant."`
	Queue  string `help:"Only this queue."`
}

type webhookQueuesCommand struct {
	remote        `embed:""`
	webhookFilter `embed:""`

	Limit int `default:"100" help:"Most buckets to show, up to 500."`
}

func (c *webhookQueuesCommand) Run(ctx context.Context, term terminal) error {
	reply, err := ask[webhookadmin.Queues](ctx, &c.remote, webhookadmin.QueuesSubject,
		webhookadmin.QueuesRequest{Filter: webhookadmin.Filter(c.webhookFilter), Limit: c.Limit})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() {
		if len(reply.Buckets) == 0 {
			fmt.Fprintln(term.out, "No webhooks are waiting.")
			return
		}
		rows := [][]string{{"QUEUE", "TENANT", "PENDING", "RETRYING", "DEAD", "RATE", "OLDEST", "DRAINS IN"}}
		for _, bucket := range reply.Buckets {
			rows = append(rows, webhookBucketRow(bucket))
		}
		if term.table(rows); reply.Omitted > 0 {
			fmt.Fprintf(term.out, "… and %d more. In all: %s.\n", reply.Omitted, reply.Total)
		}
	})
}

func webhookBucketRow(b webhookadmin.Bucket) []string {
	seconds := func(length time.Duration) string { return policy.FormatDuration(max(length, 0).Truncate(time.Second)) }
	oldest, drain := "-", seconds(time.Duration(min(b.DrainMS, 1e12)+999)*time.Millisecond)
	if !b.Oldest.IsZero() {
		oldest = seconds(time.Since(b.Oldest))
	}
	if b.Paused {
		drain = "paused"
	}
	return []string{
		b.Queue, cmp.Or(b.Tenant, "(all)"), strconv.FormatInt(b.Pending, 10), strconv.FormatInt(b.Retrying, 10),
		strconv.FormatInt(b.Dead, 10), cmp.Or(b.Rate, "not in the policy"), oldest, drain,
	}
}

type webhookPurgeCommand struct {
	operator      `embed:""`
	webhookFilter `embed:""`

	All     bool `help:"Every tenant in every queue."`
	Backlog bool `help:"Delete the webhooks that are still to be delivered."`
	Dead    bool `help:"Delete the dead letters."`
}

func (c *webhookPurgeCommand) Run(ctx context.Context, term terminal) error {
	switch {
	case !c.Backlog && !c.Dead:
		return errors.New("say what to delete: --backlog, --dead or both")
	case c.webhookFilter == webhookFilter{} && !c.All:
		return errors.New("say whose: --tenant, --queue or --all")
	}
	reply, err := ask[webhookadmin.Purged](ctx, &c.remote, webhookadmin.PurgeSubject, webhookadmin.PurgeRequest{
		Filter: webhookadmin.Filter(c.webhookFilter), All: c.All, Backlog: c.Backlog, Dead: c.Dead, By: c.name(),
	})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() { fmt.Fprintf(term.out, "Deleted %s.\n", reply.Purged) })
}

type webhookSecretCommand struct {
	operator `embed:""`

	Tenant string `arg:"" help:"The tenant."`
	Rotate bool   `xor:"change" help:"Replace the secret by a new one."`
	Set    string `xor:"change" placeholder:"SECRET" help:"Replace the secret by this one, such as one that receivers have already."`
	Grace  string `placeholder:"24h" help:"How long the replaced secret also signs. 0 revokes it at once."`
}

// Run prints the secret alone on standard output, for scripts.
func (c *webhookSecretCommand) Run(ctx context.Context, term terminal) error {
	reply, err := ask[webhookadmin.Secret](ctx, &c.remote, webhookadmin.SecretSubject, webhookadmin.SecretRequest{
		Tenant: c.Tenant, Rotate: c.Rotate, Set: c.Set, Grace: c.Grace, By: c.name(),
	})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() {
		if fmt.Fprintln(term.out, reply.Secret); !reply.GraceUntil.IsZero() {
			fmt.Fprintln(term.err, "The previous secret also signs until", reply.GraceUntil.Format(time.RFC3339)+".")
		}
	})
}
