package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/problems"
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
	ctx, cancel := context.WithTimeout(ctx, c.Wait+rosterTimeout)
	defer cancel()
	facts := dashboard.New(ctx, dashboard.Config{NATS: nc, Domain: c.Access.Domain, ReplicaWait: c.Wait}).Survey(ctx)
	statuses := facts.Limiters.Current()
	switch {
	case statuses != nil:
		err = c.printLimiters(term, *statuses)
		for _, status := range *statuses {
			if cause := status.Store.Split.String(); cause != "" {
				err = fmt.Errorf("the limiters do not work as one: %s", cause)
			}
		}
	case facts.Limiters.Trouble == problems.Denied || facts.Limiters.Trouble == problems.NoNATS:
		err = errors.New(facts.Limiters.Error)
	default:
		err = errors.New("NATS is up, but no limiter answers")
	}
	out := term.out
	if c.JSON {
		out = term.err // Programs read the output as a list of limiters.
	}
	for _, problem := range problems.List(facts) {
		printProblem(out, problem)
	}
	if !facts.Complete() {
		fmt.Fprintln(out, "\nNot every role has answered in time, so there may be more.")
	}
	return err
}

func printProblem(out io.Writer, p problems.Problem) {
	heading := []string{string(p.Severity), p.Name}
	if p.Subject != "" {
		heading = append(heading, quoteIfAmbiguous(p.Subject))
	}
	if !p.SilencedUntil.IsZero() {
		heading = append(heading, "(silenced)")
	}
	fmt.Fprintf(out, "\n%s\n  %s. %s\n", strings.Join(heading, "  "), harmless(p.Title), harmless(strings.TrimSpace(p.Text+" "+p.DealtWith+p.Command)))
	if len(p.About) > 0 && p.Subject == "" {
		fmt.Fprintln(out, "  It concerns", harmless(strings.Join(p.About, ", ")))
	}
}

func (c *statusCommand) printLimiters(term terminal, statuses []admin.LimiterStatus) error {
	return c.print(term, statuses, func() {
		rows := [][]string{{"PROCESS", "REPLICA", "UP FOR", "POLICY", "ALLOWED", "REFUSED", "DEGRADED", "STORE"}}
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
				s.Process, s.Replica, ago(s.Started), s.Policy,
				strconv.FormatInt(all.Allowed, 10), strconv.FormatInt(all.Refused, 10), strconv.FormatInt(all.Degraded, 10), store,
			})
		}
		term.table(rows)
	})
}

func ago(moment time.Time) string {
	return policy.FormatDuration(time.Since(moment).Round(time.Second))
}
