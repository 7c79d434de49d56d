package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weir/weir/internal/admin"
)

type resetCommand struct {
	Rule      string `help:"Only this rule's counter."`
	Resource  string `help:"Resource, for rules that count per resource."`
	Service   string `help:"Service, for rules that count per service."`
	Operation string `help:"Operation, for rules that count per operation."`
	caller    `embed:""`
	operator  `embed:""`
}

func (c *resetCommand) Run(ctx context.Context, term terminal) error {
	request := admin.Reset{Rule: c.Rule, By: c.name(), Reason: c.Reason, Check: c.check()}
	request.Check.Resource, request.Check.Service, request.Check.Operation = c.Resource, c.Service, c.Operation
	var done admin.ResetDone
	for _, request.Check.APIKey = range c.keyIDs(ctx, c.APIKey) {
		var err error
		if done, err = ask(ctx, &c.remote, admin.ResetCounters, request); err != nil {
			return err
		}
	}
	return c.print(term, done, func() {
		fmt.Fprintln(term.out, "Reset under:", strings.Join(done.Rules, ", "))
		rulesByFlags := map[string][]string{}
		for _, skipped := range done.Skipped {
			flags := flagsFor(skipped.Needs)
			rulesByFlags[flags] = append(rulesByFlags[flags], skipped.Rule)
		}
		for _, flags := range slices.Sorted(maps.Keys(rulesByFlags)) {
			fmt.Fprintf(term.out, "Not reset without %s: %s\n", flags, strings.Join(rulesByFlags[flags], ", "))
		}
	})
}

// flagsFor says how to give the reset command some fields of a rule's per.
func flagsFor(fields []string) string {
	var flags []string
	for _, field := range fields {
		attribute, isAttribute := strings.CutPrefix(field, "attrs.")
		switch {
		case isAttribute:
			flags = append(flags, "--attrs "+attribute+"=VALUE")
		case field == "principal":
			flags = append(flags, "--user, --token or --api-key")
		case field == "subnet":
			flags = append(flags, "--ip")
		case slices.Contains([]string{"user", "token", "api_key", "tenant", "ip", "account", "node", "resource", "service", "operation"}, field):
			flags = append(flags, "--"+strings.ReplaceAll(field, "_", "-"))
		default:
			flags = append(flags, field+" (which only a request over NATS can give)")
		}
	}
	return strings.Join(slices.Compact(flags), " and ")
}
