package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/simulate"
)

type recordCommand struct {
	For    time.Duration `placeholder:"TIME" help:"How long to record, such as 10m. The default is until you press Ctrl-C."`
	remote `embed:""`
}

func (c *recordCommand) Run(ctx context.Context, term terminal) error {
	if c.For < 0 {
		return errors.New("--for must not be negative")
	}
	nc, err := c.connect()
	if err != nil {
		return err
	}
	defer nc.Close()
	recorded, err := simulate.Record(ctx, simulate.RecordConfig{
		NATS: nc, For: c.For, Out: bufio.NewWriter(term.out), Timeout: admin.ReplyTimeout,
		Started: func() { fmt.Fprintln(term.err, "Recording. Press Ctrl-C to stop.") },
	})
	if err != nil {
		return admin.WithAdvice(nc, admin.RecordCalls.Subject, err)
	}
	losses := "and dropped " + grouped(recorded.Dropped)
	if len(recorded.Gaps) > 0 {
		losses = "dropped " + grouped(recorded.Dropped) + ", and may have missed others"
	}
	fmt.Fprintf(term.err, "Recorded %s, %s.\n", counted(recorded.Calls, "call"), losses)
	for _, gap := range recorded.Gaps {
		fmt.Fprintln(term.err, "warning:", harmless(gap))
	}
	return nil
}
