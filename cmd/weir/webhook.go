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
	"github.com/weir/weir/internal/policy"
)

type outboundCommands struct {
	Webhook struct {
		Send           webhookSendCommand      `cmd:"" help:"Queue a webhook."`
		Status         webhookStatusCommand    `cmd:"" help:"Show what happened to a webhook, with each attempt."`
		Cancel         webhookCancelCommand    `cmd:"" help:"Withdraw a webhook that is still to be delivered."`
		Redeliver      webhookRedeliverCommand `cmd:"" help:"Send a webhook again, to the same URL or another."`
		Queues         webhookQueuesCommand    `cmd:"" help:"Show each tenant's backlog and its time to drain."`
		Dead           webhookDeadCommand      `cmd:"" help:"List the webhooks that were given up."`
		Replay         webhookReplayCommand    `cmd:"" help:"Put dead letters back in their queues."`
		Purge          webhookPurgeCommand     `cmd:"" help:"Delete a backlog or dead letters for good."`
		Secret         webhookSecretCommand    `cmd:"" help:"Show or rotate a tenant's signing secret."`
		EncryptSecrets webhookEncryptCommand   `cmd:"" help:"Encrypt the stored secrets under the workers' first --secrets-key."`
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
	reply, err := ask(ctx, &c.remote, admin.ListQueues,
		admin.QueuesRequest{Filter: admin.Filter(c.webhookFilter), Limit: c.Limit})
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
		term.table(rows)
		if reply.Omitted > 0 {
			fmt.Fprintf(term.out, "… and %d more. In all: %s.\n", reply.Omitted, reply.Total)
		}
		printWebhookProblems(term, reply)
	})
}

// printWebhookProblems says why webhooks are parked. If the table left buckets out, it also names those
// that are paused or have dead letters.
func printWebhookProblems(term terminal, reply admin.Queues) {
	printEach := func(problem admin.WebhookProblem, kind string, describe func(admin.Bucket) string) {
		for _, b := range problem.Buckets {
			fmt.Fprintf(term.out, "%s of %s: %s\n", b.Queue, harmless(cmp.Or(b.Tenant, "all tenants")), harmless(describe(b)))
		}
		if more := problem.Count - len(problem.Buckets); more > 0 {
			fmt.Fprintf(term.out, "… and %d more with %s; --tenant shows one.\n", more, kind)
		}
	}
	printEach(reply.Problems.Parked, "parked webhooks", func(b admin.Bucket) string { return b.Parked.Describe() })
	if reply.Omitted > 0 {
		printEach(reply.Problems.Paused, "paused webhooks", func(b admin.Bucket) string { return fmt.Sprintf("%d paused.", b.Pending+b.Retrying) })
		printEach(reply.Problems.Dead, "dead letters", func(b admin.Bucket) string { return fmt.Sprintf("%d dead.", b.Dead) })
	}
}

func webhookBucketRow(b admin.Bucket) []string {
	seconds := func(length time.Duration) string { return policy.FormatDuration(max(length, 0).Truncate(time.Second)) }
	// The time to drain is rounded up to a whole second, and capped so that it fits in a Duration.
	oldest, drain := "-", seconds(time.Duration(min(b.DrainMS, 1e12)+999)*time.Millisecond)
	if !b.Oldest.IsZero() {
		oldest = seconds(time.Since(b.Oldest))
	}
	switch {
	case b.Paused:
		drain = "paused"
	case b.Parked.Webhooks > 0:
		drain = "parked"
	case b.DrainAtLeast:
		drain += " or more"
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
	reply, err := ask(ctx, &c.remote, admin.PurgeWebhooks, admin.PurgeRequest{
		Filter: admin.Filter(c.webhookFilter), All: c.All, Backlog: c.Backlog, Dead: c.Dead, By: c.name(), Reason: c.Reason,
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
	reply, err := ask(ctx, &c.remote, admin.ShowSecret, admin.SecretRequest{
		Tenant: c.Tenant, Rotate: c.Rotate, Set: c.Set, Grace: c.Grace, By: c.name(), Reason: c.Reason,
	})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() {
		fmt.Fprintln(term.out, reply.Secret)
		if !reply.GraceUntil.IsZero() {
			fmt.Fprintln(term.err, "The previous secret also signs until", reply.GraceUntil.Format(time.RFC3339)+".")
		}
	})
}

type webhookEncryptCommand struct {
	operator `embed:""`
}

func (c *webhookEncryptCommand) Run(ctx context.Context, term terminal) error {
	total, err := ask(ctx, &c.remote, admin.EncryptSecrets, admin.EncryptRequest{By: c.name(), Reason: c.Reason})
	if err != nil {
		return err
	}
	return c.print(term, total, func() {
		fmt.Fprintf(term.out, "Encrypted %d. Every secret is now under the first key.\n", total.Encrypted)
	})
}

// noteWebhooksGoOn is printed after a tenant is blocked, since a block refuses only checks.
func noteWebhooksGoOn(term terminal, tenant string) {
	// Single quotes keep a shell from acting on anything in the tenant's id.
	quoted := harmless("'" + strings.ReplaceAll(tenant, "'", `'\''`) + "'")
	if strings.HasPrefix(tenant, "-") {
		quoted = "-- " + quoted
	}
	fmt.Fprintf(term.err, "A block does not stop this tenant's webhooks. To pause them, run this, and the same for any other queue:\n"+
		"  weir limit set %s %s 0/minute\n", quoted, policy.DefaultQueue)
}
