package main

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/cmd/internal/doctor"
)

type doctorCommand struct {
	output `embed:""`
	// Serve holds every flag of serve, so that a command line can be checked by changing one word.
	Serve serveCommand `embed:""`
}

func (c *doctorCommand) Run(ctx context.Context, term terminal) error {
	quietRedis()
	findings, err := app.Diagnose(ctx, c.Serve.Config)
	if err != nil {
		return err
	}
	failed := slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure })
	err = c.print(term, map[string][]doctor.Finding{"findings": findings}, func() {
		for _, f := range findings {
			fmt.Fprintf(term.out, "%-12s %s: %s\n", f.Level, f.Check, f.Found)
			if f.Mend != "" {
				fmt.Fprintf(term.out, "%-12s To mend: %s\n", "", f.Mend)
			}
		}
	})
	if err == nil && failed {
		return errRefused
	}
	return err
}

// quietRedis keeps the Redis client from logging a failure that a finding reports.
var quietRedis = sync.OnceFunc(func() { redis.SetLogger(redisLog{zap.NewNop().Sugar()}) })
