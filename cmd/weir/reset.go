package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/weir/weir/internal/limiteradmin"
)

type resetCommand struct {
	Rule     string `help:"Only this rule's counter."`
	Resource string `help:"Resource, for rules that count per resource."`
	caller   `embed:""`
	operator `embed:""`
}

func (c *resetCommand) Run(ctx context.Context, term terminal) error {
	request := limiteradmin.Reset{Rule: c.Rule, By: c.name(), Check: c.check()}
	request.Check.Resource = c.Resource
	done, err := ask[limiteradmin.ResetDone](ctx, &c.remote, limiteradmin.ResetSubject, request)
	if err != nil {
		return err
	}
	return c.print(term, done, func() { fmt.Fprintln(term.out, "Reset under:", strings.Join(done.Rules, ", ")) })
}
