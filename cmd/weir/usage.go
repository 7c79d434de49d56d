package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

type usageCommands struct {
	Now    usageNowCommand    `cmd:"" default:"withargs" help:"Show what a tenant or a caller has used, and when it resets."`
	Report usageReportCommand `cmd:"" help:"Show what metered rules admitted in the past, to bill from."`
}

type usageNowCommand struct {
	caller `embed:""`
	Tier   string `group:"Caller" help:"Caller's own tier."`
	remote `embed:""`
}

func (c *usageNowCommand) Run(ctx context.Context, term terminal) error {
	identity := c.check()
	identity.Tier = c.Tier
	if c.Tenant+c.User+c.Token+c.APIKey+c.IP+c.Account+c.Node == "" && len(c.Attrs) == 0 {
		return errors.New("say whose usage to show, such as --tenant acme or --user ada")
	}
	ids := c.keyIDs(ctx, c.APIKey)
	if identity.APIKey = ids[0]; len(ids) > 1 {
		fmt.Fprintf(term.err, "weir: this is the key's use in programs' checks; for its use through the gateway, give --api-key %s\n", ids[1])
	}
	reply, err := askAsCaller[subjects.UsageReply](ctx, &c.remote, subjects.UsageSubject, identity)
	if err != nil {
		return err
	}
	return c.print(term, reply, func() {
		rows := [][]string{{"RULE", "USED", "LIMIT", "LEFT", "RESETS"}}
		for _, usage := range reply.Usage {
			rows = append(rows, usageRow(usage))
		}
		if len(reply.Usage) == 0 {
			rows = [][]string{{"No rule counts by these fields alone."}}
		}
		term.table(rows)
	})
}

func usageRow(u subjects.RuleUsage) []string {
	limit, left, resets := "unlimited", "-", "-"
	amount := func(n int64) string { return subjects.FormatAmount(n, u.Unit) }
	switch {
	case u.NotInPlan:
		limit = "not in plan"
	case u.Limit != nil && u.Remaining != nil:
		limit, left = amount(*u.Limit), amount(*u.Remaining)
	}
	if u.Reset != 0 {
		resets = formatReset(u.Reset)
	}
	var notes []string
	if u.Granted > 0 {
		notes = append(notes, amount(u.Granted)+" granted")
	}
	if u.Included != nil {
		notes = append(notes, amount(*u.Included)+" included")
	}
	if u.Waiting > 0 {
		notes = append(notes, fmt.Sprintf("%d waiting", u.Waiting))
	}
	if u.Factor > 0 {
		notes = append(notes, fmt.Sprintf("lowered to %.0f%% while a service is under load", 100*u.Factor))
	}
	if u.Shadow {
		notes = append(notes, "shadow")
	}
	if len(notes) > 0 {
		limit += " (" + strings.Join(notes, ", ") + ")"
	}
	return []string{u.Rule, subjects.FormatWithUnit(u.Used, u.Unit), limit, left, resets}
}

func formatReset(unixSeconds int64) string {
	return time.Unix(unixSeconds, 0).UTC().Format(time.RFC3339)
}

type grantCommand struct {
	Tenant   string `arg:"" help:"Tenant's id."`
	Rule     string `arg:"" help:"A fixed_window rule that counts per tenant."`
	Amount   string `arg:"" help:"How much to add, such as 5000, 10k or '$20'."`
	ID       string `name:"id" help:"Makes the grant safe to send again, such as an order's number."`
	operator `embed:""`
}

func (c *grantCommand) Run(ctx context.Context, term terminal) error {
	amount, err := policy.ParseLimit(c.Amount)
	if err == nil && amount.Window != 0 {
		err = errors.New("give a number without a window, since a grant lasts until the rule's period ends")
	}
	if err != nil {
		return fmt.Errorf("amount: %w", err)
	}
	request := overrides.GrantRequest{Tenant: c.Tenant, Rule: c.Rule, ID: c.ID, By: c.name(), Reason: c.Reason}
	request.Amount = policy.Amount{Count: amount.Count, Dollars: amount.Dollars}
	granted, err := ask(ctx, &c.remote, admin.Grant, request)
	if err != nil {
		return err
	}
	if granted.Unit == subjects.MicroUSD && !amount.Dollars {
		warnOfBareMoney(term, c.Amount)
	}
	return c.print(term, granted, func() {
		done := "Granted"
		if granted.Duplicate {
			done = "Already granted"
		}
		fmt.Fprintf(term.out, "%s: tenant %s has %s more under %s until %s\n",
			done, harmless(granted.Tenant), subjects.FormatAmount(granted.Granted, granted.Unit), granted.Rule, formatReset(granted.Until.Unix()))
	})
}

// warnOfBareMoney is for an amount of money without a dollar sign, which is what a shell leaves of $25 outside quotes.
func warnOfBareMoney(term terminal, amount string) {
	fmt.Fprintf(term.err, "weir: %q was read as millionths of a dollar; put dollars in single quotes, as in '$20'\n", amount)
}
