package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
)

// rosterTimeout is short, so that `weir status` is quick even if every process that could answer is frozen.
const rosterTimeout = 3 * time.Second

type rosterCommands struct {
	Replicas replicasCommand `cmd:"" help:"List the replicas of every role. Exits 1 if one is missing or cannot work."`
	Dismiss  dismissCommand  `cmd:"" help:"Forget a process or a role that is gone on purpose."`
}

type replicasCommand struct {
	remote `embed:""`
}

func (c *replicasCommand) Run(ctx context.Context, term terminal) error {
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	roster, err := askRoster(ctx, nc)
	if err != nil {
		return err
	}
	err = c.print(term, roster, func() {
		rows := [][]string{{"ROLE", "PROCESS", "STATE"}}
		for _, replica := range roster.Replicas {
			since := replica.LastHeard
			if replica.State == admin.Running {
				since = replica.Started
			}
			rows = append(rows, []string{replica.Role, replica.Process, fmt.Sprintf("%s for %s", replica.State, ago(since))})
		}
		term.table(rows)
		printProblems(term.out, roster)
	})
	failing := slices.ContainsFunc(roster.Replicas, func(replica admin.Replica) bool { return replica.Problem != "" })
	if err == nil && (failing || len(roster.Problems) > 0) {
		return errRefused
	}
	return err
}

func askRoster(ctx context.Context, nc *nats.Conn) (admin.Roster, error) {
	ctx, cancel := context.WithTimeout(ctx, rosterTimeout)
	defer cancel()
	return admin.ListReplicas.Call(ctx, admin.Over(nc), struct{}{})
}

func printProblems(out io.Writer, roster admin.Roster) {
	for _, problem := range roster.Problems {
		fmt.Fprintf(out, "\nProblem: %s\nIf it is gone on purpose: %s\n", harmless(problem.Summary), harmless(problem.Dismiss))
	}
	for _, replica := range roster.Replicas {
		if replica.Problem != "" {
			fmt.Fprintf(out, "\nProblem: %s in process %s cannot work: %s\n", harmless(replica.Role), harmless(replica.Process), harmless(replica.Problem))
		}
	}
	if roster.NotStored != "" {
		fmt.Fprintln(out, "\nThe list of replicas is not being stored, so it may lack a missing one:", harmless(roster.NotStored))
	}
}

type dismissCommand struct {
	Name     string `arg:"" help:"A process as HOST:PID, or a role. Replicas that are running are left alone."`
	operator `embed:""`
}

func (c *dismissCommand) Run(ctx context.Context, term terminal) error {
	request := admin.DismissRequest{Name: c.Name, By: c.name(), Reason: c.Reason}
	dismissed, err := ask(ctx, &c.remote, admin.DismissReplicas, request)
	if err != nil {
		return err
	}
	return c.print(term, dismissed, func() {
		var names []string
		for _, replica := range dismissed.Replicas {
			names = append(names, harmless(replica.Role+" in "+replica.Process))
		}
		fmt.Fprintln(term.out, "Dismissed:", strings.Join(names, ", "))
	})
}
