package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/weir/weir/internal/limiteradmin"
	"github.com/weir/weir/internal/policy"
)

type statusCommand struct {
	remote `embed:""`
	Wait   time.Duration `default:"500ms" help:"How long to wait for replicas to answer."`
}

func (c *statusCommand) Run(ctx context.Context, term terminal) error {
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	ctx, cancel := context.WithTimeout(ctx, c.Wait)
	defer cancel()
	statuses, err := limiteradmin.Statuses(ctx, nc)
	if err != nil {
		return err
	}
	if len(statuses) == 0 {
		return errors.New("NATS is up, but no limiter answers")
	}
	return c.print(term, statuses, func() {
		rows := [][]string{{"REPLICA", "UP FOR", "POLICY", "ALLOWED", "REFUSED", "DEGRADED", "STORE"}}
		for _, s := range statuses {
			var all limiteradmin.Tally
			for _, service := range s.Services {
				all.Allowed, all.Refused, all.Degraded = all.Allowed+service.Allowed, all.Refused+service.Refused, all.Degraded+service.Degraded
			}
			store := s.Store.Kind + " up"
			if !s.Store.Up {
				store = fmt.Sprintf("%s down for %s: %s", s.Store.Kind, ago(s.Store.Since), s.Store.Error)
			}
			rows = append(rows, []string{
				s.Replica, ago(s.Started), s.Policy,
				strconv.FormatInt(all.Allowed, 10), strconv.FormatInt(all.Refused, 10), strconv.FormatInt(all.Degraded, 10), store,
			})
		}
		term.table(rows)
	})
}

func ago(moment time.Time) string {
	return policy.FormatDuration(time.Since(moment).Round(time.Second))
}
