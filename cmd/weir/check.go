package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// caller holds the flags that say who makes a call.
type caller struct {
	User    string            `group:"Caller" help:"User's id."`
	Token   string            `group:"Caller" help:"Token's id."`
	APIKey  string            `group:"Caller" name:"api-key" help:"API key as the customer has it, or the id that your checks send for it."`
	Tenant  string            `group:"Caller" help:"Tenant's id."`
	IP      string            `group:"Caller" name:"ip" help:"Client address."`
	Account string            `group:"Caller" help:"Login name or e-mail."`
	Node    string            `group:"Caller" help:"Server that holds the connection."`
	Attrs   map[string]string `group:"Caller" aliases:"attr" mapsep:"," placeholder:"NAME=VALUE" help:"The policy's own dimensions."`
}

func (c caller) check() subjects.Check {
	return subjects.Check{
		User: c.User, Token: c.Token, APIKey: c.APIKey, Tenant: c.Tenant, IP: c.IP, Account: c.Account, Node: c.Node, Attrs: c.Attrs,
	}
}

// checkFlags holds the arguments that describe a check.
type checkFlags struct {
	Resource  string                   `arg:"" help:"What is being done, such as mcp.tool.send_message."`
	Service   string                   `group:"Call" help:"Service that is asking."`
	Operation string                   `group:"Call" help:"read, search, write, mutate or bulk."`
	Cost      int64                    `group:"Call" default:"1" help:"How many requests this counts as."`
	Units     map[string]policy.Amount `group:"Call" aliases:"unit" mapsep:"," placeholder:"NAME=N" help:"Other amounts, such as tokens=4000 or 'microusd=$0.50'."`
	Intent    string                   `group:"Call" help:"What an AI agent says it is doing."`
	ID        string                   `group:"Call" name:"id" help:"Makes the check safe to send again."`

	Caller caller   `embed:""`
	Scopes []string `group:"Caller" aliases:"scope" help:"Token's scopes."`
	Tier   string   `group:"Caller" help:"Caller's own tier."`
}

// wireCheck can carry a cost of zero, which [subjects.Check] leaves out, and dollars.
type wireCheck struct {
	subjects.Check
	Cost  int64                    `json:"cost"`
	Units map[string]policy.Amount `json:"units,omitempty"`
}

func (f *checkFlags) check() wireCheck {
	c := f.Caller.check()
	c.Resource, c.Service, c.Operation = f.Resource, f.Service, f.Operation
	c.Intent, c.ID, c.Scopes, c.Tier = f.Intent, f.ID, f.Scopes, f.Tier
	return wireCheck{c, f.Cost, f.Units}
}

type checkCommand struct {
	checkFlags `embed:""`
	remote     `embed:""`

	Count   int  `short:"n" default:"1" help:"How many times to send it. The exit code is that of the last."`
	Peek    bool `help:"Ask without being charged."`
	Detail  bool `help:"Show every rule that applied."`
	Headers bool `help:"Show the HTTP headers."`
}

func (c *checkCommand) Run(ctx context.Context, term terminal) error {
	if c.Count < 1 {
		return errors.New("-n: must be at least 1")
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	subject, request := subjects.CheckSubject, c.check()
	request.APIKey = c.keyIDs(ctx, request.APIKey)[0]
	// The gates say which unit the decision is in.
	request.Detail, request.Headers = c.Detail || (len(c.Units) > 0 && !c.JSON), c.Headers
	if c.Peek {
		subject = subjects.PeekSubject
	}

	var decision subjects.Decision
	for i := range c.Count {
		if decision, err = call[subjects.Decision](ctx, nc, subject, request); err != nil {
			return err
		}
		err = c.print(term, decision, func() {
			if c.Count > 1 {
				fmt.Fprintf(term.out, "%*d  ", len(strconv.Itoa(c.Count)), i+1)
			}
			if c.Detail {
				printDecision(term, &decision)
			} else {
				fmt.Fprintln(term.out, describe(&decision))
				printHeaders(term, &decision)
			}
		})
		if err != nil {
			return err
		}
	}
	if !decision.Allowed {
		return errRefused
	}
	return nil
}

func printDecision(term terminal, d *subjects.Decision) {
	fmt.Fprintln(term.out, describe(d))
	var rows [][]string
	for _, gate := range d.Gates {
		left := describeLeft(gate.Remaining, gate.Limit, gate.Unit)
		if gate.Unlimited {
			left = subjects.FormatAmount(gate.Used, gate.Unit) + " used, unlimited"
		}
		if gate.Waiting > 0 {
			left += fmt.Sprintf(", %d waiting", gate.Waiting)
		}
		rows = append(rows, []string{"", gate.Rule, verdict(gate.Allowed), left, "resets " + formatReset(gate.Reset)})
	}
	term.table(rows)
	printHeaders(term, d)
}

func describeLeft(remaining, limit int64, unit string) string {
	return subjects.FormatAmount(remaining, unit) + " of " + subjects.FormatAmount(limit, unit) + " left"
}

func printHeaders(term terminal, d *subjects.Decision) {
	for _, name := range slices.Sorted(maps.Keys(d.Headers)) {
		fmt.Fprintf(term.out, "  %s: %s\n", name, d.Headers[name])
	}
}

func verdict(allowed bool) string {
	if allowed {
		return "allowed"
	}
	return "refused"
}

// describe puts a decision in one line, such as "refused  limited by login (limit 5); retry in 30s".
func describe(d *subjects.Decision) string {
	var parts []string
	if cause := describeCause(d); cause != "" {
		parts = append(parts, cause)
	}
	addIf := func(applies bool, format string, args ...any) {
		if applies {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	// A wait of a second or more is rounded up to whole seconds.
	wait := func(ms int64) string {
		if ms >= 1000 {
			ms = (ms + 999) / 1000 * 1000
		}
		return policy.FormatDuration(time.Duration(ms) * time.Millisecond)
	}
	addIf(d.RetryAfterMS > 0, "retry in %s", wait(d.RetryAfterMS))
	addIf(d.DelayMS > 0, "go ahead in %s", wait(d.DelayMS))
	addIf(d.Action != "", "action: %s", d.Action)
	addIf(d.Duplicate, "a duplicate, not charged")
	addIf(d.Adapted, "the limit is lowered while a service is under load")
	addIf(d.Degraded, "decided without the store")
	addIf(len(d.Shadow) > 0, "shadow rules would refuse: %s", strings.Join(d.Shadow, ", "))
	addIf(d.Allowed && d.Reset != 0, "resets %s", formatReset(d.Reset))
	return verdict(d.Allowed) + "  " + strings.Join(parts, "; ")
}

// describeCause says why a check was allowed or refused.
func describeCause(d *subjects.Decision) string {
	counted, unit := d.Reset != 0, ""
	if at := slices.IndexFunc(d.Gates, func(gate subjects.Gate) bool { return gate.Rule == d.Rule }); at >= 0 {
		unit = d.Gates[at].Unit
	}
	switch {
	case d.Bypass != "":
		return "bypassed by " + d.Bypass
	case d.Allowed && counted:
		return describeLeft(d.Remaining, d.Limit, unit) + " under " + d.Rule
	case d.Allowed && d.Rule != "":
		return "unlimited under " + d.Rule
	case d.Allowed && d.Degraded:
		return "" // A rule may apply that could not be counted.
	case d.Allowed:
		return "no rule counts it"
	case d.Reason == subjects.Blocked && d.Rule == "":
		return "blocked by an operator"
	case d.Message != "":
		return fmt.Sprintf("%s by %s: %s", d.Reason, d.Rule, harmless(d.Message))
	case counted:
		return fmt.Sprintf("%s by %s (limit %s)", d.Reason, d.Rule, subjects.FormatAmount(d.Limit, unit))
	default:
		return strings.TrimSuffix(string(d.Reason)+" by "+d.Rule, " by ")
	}
}
