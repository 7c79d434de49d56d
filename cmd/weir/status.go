package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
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
	waiting, cancel := context.WithTimeout(ctx, c.Wait)
	defer cancel()
	statuses, err := admin.ShowLimiters.Gather(waiting, admin.Over(nc))
	if err != nil {
		return err
	}
	if len(statuses) == 0 {
		err = errors.New("NATS is up, but no limiter answers")
	} else {
		err = c.printLimiters(term, statuses)
	}
	c.printOtherRoles(ctx, term, nc)
	for _, status := range statuses {
		if cause := status.Store.Split.String(); cause != "" {
			return fmt.Errorf("the limiters do not work as one: %s", cause)
		}
	}
	return err
}

// printOtherRoles prints what is wrong with any role. With --json it writes to standard error, since
// programs read the output as a list of limiters.
func (c *statusCommand) printOtherRoles(ctx context.Context, term terminal, nc *nats.Conn) {
	roster, err := askRoster(ctx, nc)
	switch {
	case err != nil:
		fmt.Fprintln(term.err, "Missing processes are not shown:", err)
	case c.JSON:
		printProblems(term.err, roster)
	default:
		printProblems(term.out, roster)
	}
}

func (c *statusCommand) printLimiters(term terminal, statuses []admin.LimiterStatus) error {
	return c.print(term, statuses, func() {
		rows := [][]string{{"REPLICA", "UP FOR", "POLICY", "ALLOWED", "REFUSED", "DEGRADED", "STORE"}}
		for _, s := range statuses {
			var all admin.Tally
			for _, service := range s.Services {
				all.Allowed += service.Allowed
				all.Refused += service.Refused
				all.Degraded += service.Degraded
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
