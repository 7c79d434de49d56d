package main

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
)

type keyCommands struct {
	Create keyCreateCommand `cmd:"" help:"Issue an API key, which is shown this once, or register one by its SHA-256."`
	List   keyListCommand   `cmd:"" help:"List the issued keys."`
	Revoke keyRevokeCommand `cmd:"" help:"Have a key refused on every replica, for good."`
}

type keyCreateCommand struct {
	Tenant   string   `help:"The tenant whose key it is."`
	User     string   `help:"The user whose key it is. A key needs a tenant, a user or both."`
	Name     string   `help:"What reports and alerts call the key."`
	Tier     string   `help:"The key's own tier, for rules that do not count per tenant. To change a tenant's plan, use tier set."`
	Scopes   []string `aliases:"scope" help:"The key's scopes."`
	For      string   `placeholder:"TIME" help:"How long it lasts, such as 90d. The default is until it is revoked."`
	SHA256   string   `name:"sha256" placeholder:"HEX" help:"Register the key that has this SHA-256, instead of making one."`
	operator `embed:""`
}

func (c *keyCreateCommand) Run(ctx context.Context, term terminal) error {
	created, err := ask(ctx, &c.remote, admin.CreateKey, admin.CreateKeyRequest{
		Tenant: c.Tenant, User: c.User, Name: c.Name, Tier: c.Tier, Scopes: c.Scopes, For: c.For, SHA256: c.SHA256, By: c.name(), Reason: c.Reason,
	})
	if err != nil {
		return err
	}
	return c.print(term, created, func() {
		if created.Key == "" {
			fmt.Fprintln(term.out, "Registered the key", created.ID)
			return
		}
		// Only the key goes to standard output, so that a script can take it.
		fmt.Fprintf(term.err, "Issued the key %s. It is not stored, and cannot be shown again:\n", created.ID)
		fmt.Fprintln(term.out, created.Key)
	})
}

type keyListCommand struct {
	Tenant string `help:"Only this tenant's keys."`
	User   string `help:"Only this user's keys."`
	remote `embed:""`
}

func (c *keyListCommand) Run(ctx context.Context, term terminal) error {
	reply, err := ask(ctx, &c.remote, admin.ListKeys, admin.KeysRequest{Tenant: c.Tenant, User: c.User})
	if err != nil {
		return err
	}
	return c.print(term, reply, func() {
		if len(reply.Keys) == 0 {
			fmt.Fprintln(term.out, "No such key was issued. See `weir key create --help`.")
			return
		}
		rows := [][]string{{"ID", "TENANT", "USER", "NAME", "STARTS WITH", "TIER", "SCOPES", "CREATED", "STATE"}}
		for _, key := range reply.Keys {
			row := []string{key.ID, key.Tenant, key.User, key.Name, key.Start, key.Tier, strings.Join(key.Scopes, ","), key.Created.Format(time.RFC3339), stateOf(key)}
			for i := range row {
				row[i] = cmp.Or(row[i], "-")
			}
			rows = append(rows, row)
		}
		term.table(rows)
	})
}

func stateOf(key admin.Key) string {
	switch {
	case !key.Revoked.IsZero():
		return "revoked " + key.Revoked.Format(time.RFC3339)
	case key.Expires.IsZero():
		return "valid"
	case key.Expires.After(time.Now()):
		return "valid until " + key.Expires.Format(time.RFC3339)
	default:
		return "expired " + key.Expires.Format(time.RFC3339)
	}
}

type keyRevokeCommand struct {
	ID       string `arg:"" help:"The key's id, as weir key list shows it, or the key itself."`
	operator `embed:""`
}

func (c *keyRevokeCommand) Run(ctx context.Context, term terminal) error {
	id := strings.TrimSpace(c.ID)
	if !keyID.MatchString(id) { // Whoever finds a leaked key has no id. The key itself is not sent.
		id = check.Fingerprint(check.KeyDigest(id))
	}
	key, err := ask(ctx, &c.remote, admin.RevokeKey, admin.RevokeKeyRequest{ID: id, By: c.name(), Reason: c.Reason})
	if err != nil {
		return err
	}
	return c.print(term, key, func() {
		fmt.Fprintf(term.out, "Revoked the key %s of %s\n", harmless(strings.TrimSpace(key.ID+" "+key.Name)), harmless(cmp.Or(key.Tenant, key.User)))
	})
}

var keyID = regexp.MustCompile(`^(api_key:)?[[:xdigit:]]{16}$`)
