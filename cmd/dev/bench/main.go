// Command bench measures Weir beside a NATS echo, bare servers, Gubernator, redis_rate and Traefik, on real
// servers on loopback. It is a module of its own, so that the peers stay out of Weir's dependencies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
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
	rounds   int
	duration time.Duration
	// paths holds the keys of the paths.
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

// trials are the measurements that are no rate of checks, by the names that -only takes.
var trials = map[string]func(*comparison) error{
	"streams":  (*comparison).reportStreams,
	"keys":     (*comparison).compareKeys,
	"turns":    (*comparison).measureTurns,
	"adaptive": (*comparison).compareAdaptive,
	"llm":      (*comparison).compareLLM,
}

func run(ctx context.Context, o options, measurement func(*comparison) error) error {
	c := newComparison(ctx, o)
	defer c.close()
	return measurement(c)
}

func main() {
	o := options{paths: pathKeys()}
	flag.IntVar(&o.rounds, "rounds", 5, "runs of each path, taken in turn")
	flag.DurationVar(&o.duration, "duration", 3*time.Second, "length of each run")
	flag.Func("paths", "measure only this `list` of the paths: "+strings.Join(pathKeys(), ","), o.choosePaths)
	programFlag(&o.program, "program", "measure this weir `program` instead of building one")
	programFlag(&o.against, "against", "run each of Weir's paths on this weir `program` too, and print the ratios")
	only := flag.String("only", "", "run one of these `trials` instead of the paths: "+strings.Join(slices.Sorted(maps.Keys(trials)), ", "))
	helper := flag.String("serve", "", "run one helper process (used by the benchmark itself)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch {
	case *helper != "":
		err = serve(ctx, *helper, flag.Args())
	case o.rounds < 1 || o.duration <= 0:
		err = errors.New("-rounds and -duration must be above zero")
	case *only == "":
		err = run(ctx, o, (*comparison).comparePaths)
	case trials[*only] != nil:
		err = run(ctx, o, trials[*only])
	default:
		err = fmt.Errorf("no trial is named %q", *only)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}
