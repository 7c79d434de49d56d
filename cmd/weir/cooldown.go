package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin/limiteradmin"
	"github.com/weir/weir/internal/bus/rpc"
)

type cooldownCommands struct {
	List cooldownListCommand `cmd:"" help:"List the cooldowns in force."`
	Lift cooldownLiftCommand `cmd:"" help:"End a cooldown and forget its steps. What the caller has used stays."`
}

// callAboutCooldowns sends a request that limiters answer only if their policy has a cooldown.
func callAboutCooldowns[Reply any](ctx context.Context, nc *nats.Conn, subject string, request any) (Reply, error) {
	reply, err := rpc.Call[Reply](ctx, nc, subject, request)
	if errors.Is(err, nats.ErrNoResponders) {
		err = errors.New("NATS is up, but no limiter whose policy has a cooldown answers")
	}
	return reply, err
}

type cooldownListCommand struct {
	remote `embed:""`
}

func (c *cooldownListCommand) Run(ctx context.Context, term terminal) error {
	cooldowns, err := askInPages(ctx, &c.remote, limiteradmin.CooldownListSubject, collectCooldowns)
	if err != nil {
		return err
	}
	slices.SortFunc(cooldowns, func(a, b limiteradmin.Cooldown) int { return a.Since.Compare(b.Since) })
	return c.print(term, cooldowns, func() {
		rows := [][]string{{"COUNTER", "CALLER", "TENANT", "STEP", "UNTIL"}}
		for _, cooldown := range cooldowns {
			until := cooldown.Until.Format(time.RFC3339)
			if cooldown.Shadow {
				until += " (shadow)"
			}
			rows = append(rows, []string{cooldown.Counter, cmp.Or(cooldown.Principal, cooldown.IP), cooldown.Tenant, strconv.Itoa(cooldown.Step), until})
		}
		if len(cooldowns) == 0 {
			rows = [][]string{{"No cooldown is in force."}}
		}
		term.table(rows)
	})
}

func collectCooldowns(ctx context.Context, nc *nats.Conn) ([]limiteradmin.Cooldown, error) {
	all := []limiteradmin.Cooldown{}
	for after := ""; ; {
		page, err := callAboutCooldowns[limiteradmin.Cooldowns](ctx, nc, limiteradmin.CooldownListSubject, limiteradmin.ListCooldowns{After: after})
		all, after = append(all, page.Cooldowns...), page.Next
		if err != nil || after == "" {
			return all, err
		}
	}
}

type cooldownLiftCommand struct {
	Counter  string `arg:"" help:"The counter, as weir cooldown list shows it."`
	operator `embed:""`
}

func (c *cooldownLiftCommand) Run(ctx context.Context, term terminal) error {
	const subject = limiteradmin.CooldownLiftSubject
	request := limiteradmin.LiftCooldown{Counter: c.Counter, By: c.name(), Reason: c.Reason}
	lifted, err := askInPages(ctx, &c.remote, subject, func(ctx context.Context, nc *nats.Conn) (limiteradmin.Cooldown, error) {
		return callAboutCooldowns[limiteradmin.Cooldown](ctx, nc, subject, request)
	})
	if err != nil {
		return err
	}
	return c.print(term, lifted, func() {
		fmt.Fprintf(term.out, "Lifted the cooldown of %s under %s\n", harmless(cmp.Or(lifted.Principal, lifted.IP, lifted.Counter)), lifted.Rule)
	})
}
