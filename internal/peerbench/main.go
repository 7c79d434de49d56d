// Command peerbench measures Weir beside a NATS echo, Gubernator and redis_rate, on real servers on
// loopback. It is a module of its own, so that the peers stay out of Weir's dependencies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	rounds := flag.Int("rounds", 5, "runs of each path, taken in turn")
	duration := flag.Duration("duration", 3*time.Second, "length of each run")
	identities := flag.Int("identities", 1_000_000, "identities of the large run")
	helper := flag.String("serve", "", "run one helper process (used by peerbench itself)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch {
	case *helper != "":
		err = serve(ctx, *helper, flag.Args())
	case *rounds < 1 || *duration <= 0 || *identities < 1:
		err = errors.New("-rounds, -duration and -identities must be above zero")
	default:
		err = compare(ctx, *rounds, *duration, *identities)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "peerbench:", err)
		os.Exit(1)
	}
}
