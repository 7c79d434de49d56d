package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/policy"
)

// operator holds the flags of a command that changes something. Its request must carry name() as
// by, and Reason as reason.
type operator struct {
	remote `embed:""`
	By     string `help:"Who is doing this, for the audit log. The default is the login name."`
	Reason string `placeholder:"TEXT" help:"Why, for the audit log and the lists."`
}

// name asks the system if USER is not set, as is usual in a container.
func (o *operator) name() string {
	if name := cmp.Or(o.By, os.Getenv("USER")); name != "" {
		return name
	}
	if current, err := user.Current(); err == nil {
		return current.Username
	}
	return ""
}

// change sends a set or an unset request, and prints the change after the word done, such as "Set".
func (o *operator) change(ctx context.Context, term terminal, done string, act admin.Request[overrides.Request, overrides.Change], request overrides.Request) error {
	request.By, request.Reason = o.name(), o.Reason
	change, err := ask(ctx, &o.remote, act, request)
	if err != nil {
		return err
	}
	if strings.HasPrefix(change.Limit, "$") && request.Limit != "" {
		if typed, _ := policy.ParseRuleLimit(request.Limit); !typed.Dollars { // The limiter has accepted it.
			warnOfBareMoney(term, request.Limit)
		}
	}
	return o.print(term, change, func() {
		fmt.Fprintln(term.out, done+":", harmless(strings.TrimSpace(describeChange(change)+" "+describeEnd(change))))
	})
}

func describeChange(c overrides.Change) string {
	switch c.Kind {
	case overrides.Tier:
		return describeTier(c)
	case overrides.Limit:
		return fmt.Sprintf("tenant %s has %s under %s", c.Tenant, c.Limit, c.Rule)
	}
	who := "tenant " + c.Tenant
	switch {
	case c.IP != "":
		who = c.IP
	case c.User != "":
		who = "user " + c.User
	case c.Fingerprint != "":
		who = "token " + c.Fingerprint
	}
	if c.Anonymous {
		return who + " is blocked, for anonymous traffic"
	}
	return who + " is blocked"
}

func describeTier(c overrides.Change) string {
	var has []string
	if c.Tier != "" { // A cycle day outlasts a temporary tier.
		has = append(has, "tier "+c.Tier)
	}
	if c.CycleDay != 0 {
		has = append(has, fmt.Sprintf("cycle day %d", c.CycleDay))
	}
	return "tenant " + c.Tenant + " has " + strings.Join(has, " and ")
}

func describeEnd(c overrides.Change) string {
	if c.Until.IsZero() {
		return ""
	}
	return "until " + c.Until.Format(time.RFC3339)
}

// listChangesCommand is `weir tier list`, `weir limit list` and `weir block list`.
type listChangesCommand struct {
	remote `embed:""`
}

func (c *listChangesCommand) Run(ctx context.Context, term terminal, commandLine *kong.Context) error {
	kind := overrides.Kind(commandLine.Selected().Parent.Name) // Each parent command is named after its kind.
	listing, err := ask(ctx, &c.remote, admin.ByKind[kind].List, overrides.ListRequest{})
	if err != nil {
		return err
	}
	changes := append([]overrides.Change{}, listing.Changes...)
	slices.SortFunc(changes, func(a, b overrides.Change) int { return a.Since.Compare(b.Since) })
	return c.print(term, changes, func() {
		rows := [][]string{{"CHANGE", "SINCE", "BY", "LASTS", "REASON"}}
		for _, c := range changes {
			rows = append(rows, []string{describeChange(c), c.Since.Format(time.RFC3339), c.By, cmp.Or(describeEnd(c), "until removed"), c.Reason})
		}
		if len(changes) == 0 {
			rows = [][]string{{fmt.Sprintf("No %s is set. See `weir %[1]s --help`.", kind)}}
		}
		term.table(rows)
	})
}

// forFlag is the flag that makes a change temporary.
type forFlag struct {
	For string `placeholder:"TIME" help:"How long it lasts, such as 2h. The default is until it is removed."`
}

type tierCommands struct {
	Set   tierSetCommand     `cmd:"" help:"Give a tenant a tier."`
	Unset tierUnsetCommand   `cmd:"" help:"Return a tenant to the policy's tier and cycle day."`
	List  listChangesCommand `cmd:"" help:"List the tiers that were set."`
}

type tierUnsetCommand struct {
	Tenant   string `arg:"" help:"Tenant's id."`
	operator `embed:""`
}

func (c *tierUnsetCommand) Run(ctx context.Context, term terminal) error {
	return c.change(ctx, term, "Removed", admin.UnsetTier, overrides.Request{Setting: overrides.Setting{Tenant: c.Tenant}})
}

type tierSetCommand struct {
	Tenant   string `arg:"" help:"Tenant's id."`
	Tier     string `arg:"" help:"A tier of the policy."`
	CycleDay *int   `placeholder:"DAY" help:"Day on which the tenant's months begin; 31 means the last. The default keeps its day."`
	forFlag  `embed:""`
	operator `embed:""`
}

func (c *tierSetCommand) Run(ctx context.Context, term terminal) error {
	setting := overrides.Setting{Tenant: c.Tenant, Tier: c.Tier}
	return c.change(ctx, term, "Set", admin.SetTier, overrides.Request{Setting: setting, For: c.For, CycleDay: c.CycleDay})
}

type limitCommands struct {
	Set   limitSetCommand    `cmd:"" help:"Give a tenant a limit of its own, which its tier does not scale."`
	Unset limitUnsetCommand  `cmd:"" help:"Return a tenant to the policy's limit."`
	List  listChangesCommand `cmd:"" help:"List the limits that were set."`
}

type limitTarget struct {
	Tenant string `arg:"" help:"Tenant's id."`
	Rule   string `arg:"" help:"A rule or a webhook queue."`
}

type limitSetCommand struct {
	limitTarget `embed:""`
	Limit       []string `arg:"" sep:"none" help:"Such as 4000/minute, '$20/month', unlimited or none."`
	forFlag     `embed:""`
	operator    `embed:""`
}

func (c *limitSetCommand) Run(ctx context.Context, term terminal) error {
	setting := overrides.Setting{Tenant: c.Tenant, Rule: c.Rule, Limit: strings.Join(c.Limit, " ")}
	return c.change(ctx, term, "Set", admin.SetLimit, overrides.Request{Setting: setting, For: c.For})
}

type limitUnsetCommand struct {
	limitTarget `embed:""`
	operator    `embed:""`
}

func (c *limitUnsetCommand) Run(ctx context.Context, term terminal) error {
	setting := overrides.Setting{Tenant: c.Tenant, Rule: c.Rule}
	return c.change(ctx, term, "Removed", admin.UnsetLimit, overrides.Request{Setting: setting})
}

type blockCommands struct {
	Add    blockAddCommand    `cmd:"" default:"withargs" aliases:"set" help:"Refuse every check from an address, user, tenant or token."`
	Remove blockRemoveCommand `cmd:"" aliases:"unset" help:"Lift a block."`
	List   listChangesCommand `cmd:"" help:"List the blocks."`
}

// blockTarget holds the ways to say whom a block is on.
type blockTarget struct {
	Who         string `arg:"" optional:"" help:"An address or CIDR, tenant:ID, or a principal as alerts show it: user:ID, token:FINGERPRINT."`
	IP          string `name:"ip" help:"An address or a CIDR."`
	User        string `help:"User's id."`
	Tenant      string `help:"Tenant's id."`
	Token       string `aliases:"api-key" help:"A token's id, or an API key as the customer has it."`
	Fingerprint string `help:"Fingerprint of a token or an API key."`
	Anonymous   bool   `help:"Only checks without a user, token or API key."`
}

func (b blockTarget) request() (overrides.Request, error) {
	if b.Who != "" && b.IP+b.User+b.Tenant+b.Token+b.Fingerprint != "" {
		return overrides.Request{}, errors.New("name whom to block once: as an argument or with a flag")
	}
	switch kind, id, _ := strings.Cut(b.Who, ":"); check.Name(kind) {
	case "tenant":
		b.Tenant = id
	case check.User:
		b.User = id
	case check.Token, check.APIKey:
		b.Fingerprint = id
	default:
		b.IP = cmp.Or(b.Who, b.IP)
	}
	setting := overrides.Setting{IP: b.IP, User: b.User, Tenant: b.Tenant, Fingerprint: b.Fingerprint, Anonymous: b.Anonymous}
	return overrides.Request{Setting: setting, Token: b.Token}, nil
}

type blockAddCommand struct {
	blockTarget `embed:""`
	forFlag     `embed:""`
	operator    `embed:""`
}

func (c *blockAddCommand) Run(ctx context.Context, term terminal) error {
	request, err := c.request()
	if err != nil {
		return err
	}
	request.For = c.For
	err = c.change(ctx, term, "Set", admin.SetBlock, request)
	if err == nil && request.Tenant != "" {
		noteWebhooksGoOn(term, request.Tenant)
	}
	return err
}

type blockRemoveCommand struct {
	blockTarget `embed:""`
	operator    `embed:""`
}

func (c *blockRemoveCommand) Run(ctx context.Context, term terminal) error {
	request, err := c.request()
	if err != nil {
		return err
	}
	return c.change(ctx, term, "Removed", admin.UnsetBlock, request)
}
