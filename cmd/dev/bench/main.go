// Command weir-peerbench measures Weir beside a NATS echo, Gubernator and redis_rate, on real servers on
// loopback. It is a module of its own, so that the peers stay out of Weir's dependencies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// options holds the flags that say what to measure.
type options struct {
	rounds, identities int
	duration           time.Duration
	// paths holds the keys of the limiter's paths.
	paths []string
	// program and against are absolute paths, or empty.
	program, against string
}

func (o *options) choosePaths(list string) error {
	o.paths = strings.Split(strings.ReplaceAll(strings.ToLower(list), " ", ""), ",")
	for _, key := range o.paths {
		if !slices.Contains(pathKeys(), key) {
			return fmt.Errorf("no path is named %q", key)
		}
	}
	return nil
}

// programFlag makes its path absolute, because the servers run in a folder of their own.
func programFlag(into *string, name, usage string) {
	flag.Func(name, usage, func(program string) (err error) {
		if program, err = exec.LookPath(program); err == nil {
			*into, err = filepath.Abs(program)
		}
		return err
	})
}

func main() {
	o := options{paths: pathKeys()}
	flag.IntVar(&o.rounds, "rounds", 5, "runs of each path, taken in turn")
	flag.DurationVar(&o.duration, "duration", 3*time.Second, "length of each run")
	flag.IntVar(&o.identities, "identities", 1_000_000, "identities of the large run")
	flag.Func("paths", "measure only this `list` of the limiter's paths: "+strings.Join(pathKeys(), ","), o.choosePaths)
	programFlag(&o.program, "program", "measure this weir `program` instead of building one")
	programFlag(&o.against, "against", "run each of the limiter's paths on this weir `program` too, and print the ratios")
	only := flag.String("only", "", `measure only the "limiter" or only the "gateway"`)
	helper := flag.String("serve", "", "run one helper process (used by peerbench itself)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch {
	case *helper != "":
		err = serve(ctx, *helper, flag.Args())
	case o.rounds < 1 || o.duration <= 0 || o.identities < 1:
		err = errors.New("-rounds, -duration and -identities must be above zero")
	case *only == "limiter", *only == "" && len(o.paths) < len(pathSpecs):
		err = compare(ctx, o)
	case *only == "gateway":
		err = compareGateway(ctx, o)
	case *only != "":
		err = errors.New(`-only is "limiter" or "gateway"`)
	default:
		err = compare(ctx, o)
		fmt.Println()
		err = errors.Join(err, compareGateway(ctx, o))
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "peerbench:", err)
		os.Exit(1)
	}
}
