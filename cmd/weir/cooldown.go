package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/weir/weir/internal/admin"
)

type cooldownCommands struct {
	List cooldownListCommand `cmd:"" help:"List the cooldowns in force."`
	Lift cooldownLiftCommand `cmd:"" help:"End a cooldown and forget its steps. What the caller has used stays."`
}

type cooldownListCommand struct {
	remote `embed:""`
}

func (c *cooldownListCommand) Run(ctx context.Context, term terminal) error {
	reply, err := ask(ctx, &c.remote, admin.ListCooldowns, admin.CooldownsRequest{})
	if err != nil {
		return err
	}
	cooldowns := append([]admin.Cooldown{}, reply.Cooldowns...)
	slices.SortFunc(cooldowns, func(a, b admin.Cooldown) int { return a.Since.Compare(b.Since) })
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

type cooldownLiftCommand struct {
	Counter  string `arg:"" help:"The counter, as weir cooldown list shows it."`
	operator `embed:""`
}

func (c *cooldownLiftCommand) Run(ctx context.Context, term terminal) error {
	request := admin.LiftRequest{Counter: c.Counter, By: c.name(), Reason: c.Reason}
	lifted, err := ask(ctx, &c.remote, admin.LiftCooldown, request)
	if err != nil {
		return err
	}
	return c.print(term, lifted, func() {
		fmt.Fprintf(term.out, "Lifted the cooldown of %s under %s\n", harmless(cmp.Or(lifted.Principal, lifted.IP, lifted.Counter)), lifted.Rule)
	})
}
