package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/weir/weir/cmd/dev/soak/internal/checker"
	"github.com/weir/weir/cmd/dev/soak/internal/load"
	"github.com/weir/weir/cmd/dev/soak/internal/rig"
)

var errViolated = errors.New("a guarantee was violated")

type runCommand struct {
	Seed     uint64        `default:"1" help:"The first seed. A seed decides the faults and the load."`
	Seeds    int           `xor:"length" placeholder:"N" help:"How many seeds to run. The default is one."`
	For      time.Duration `xor:"length" placeholder:"TIME" help:"Start further seeds until this much time has passed."`
	Duration time.Duration `default:"1m" help:"How long each seed's load and faults last."`
	Patience time.Duration `default:"2m" help:"How long each step of starting and of recovering may take."`
	Weir     string        `default:"bin/weir" type:"path" help:"The weir program to test."`
	Keep     bool          `help:"Keep the history and the logs of seeds that pass, too."`
}

func (c *runCommand) Validate() error {
	if c.Duration < 5*time.Second || c.Duration > 20*time.Minute {
		// Much longer, and a broadcast that is sent again could outlive the hour for which it is remembered.
		return errors.New("--duration: must be from 5s to 20m")
	}
	return nil
}

func (c *runCommand) Run(ctx context.Context) error {
	for _, program := range []string{c.Weir, "redis-server"} {
		if _, err := exec.LookPath(program); err != nil {
			return err
		}
	}
	logging.Disable() // The Redis client would log each dial to a server that the schedule has killed.
	var total []checker.Result
	var failed []uint64
	ran := 0
	for began := time.Now(); ctx.Err() == nil && (ran < max(c.Seeds, 1) || time.Since(began) < c.For); ran++ {
		seed := c.Seed + uint64(ran)
		results, err := c.runSeed(ctx, seed)
		if err != nil {
			fmt.Printf("seed %d: %v\n", seed, err)
			failed = append(failed, seed)
		}
		total = addFigures(total, results)
	}
	if ran > 1 {
		fmt.Printf("all %d seeds:\n", ran)
		printResults(total)
	}
	if len(failed) > 0 {
		return fmt.Errorf("these seeds did not pass: %v", failed)
	}
	return ctx.Err()
}

// runSeed runs and checks one seed. It keeps the seed's folder if there is something to read in it.
func (c *runCommand) runSeed(ctx context.Context, seed uint64) ([]checker.Result, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", fmt.Sprintf("weir-soak-%d-", seed))
	if err != nil {
		return nil, err
	}
	began := time.Now()
	cluster := rig.New(rig.Config{Dir: dir, Weir: c.Weir, NATS: []string{self, "nats"}, Policy: load.Policy(), Patience: c.Patience})
	h, err := record(ctx, cluster, seed, c.Duration)
	cpuTime := cluster.Stop()
	if ctx.Err() != nil {
		return nil, errors.Join(errors.New("interrupted"), os.RemoveAll(dir))
	}
	if err != nil {
		return nil, fmt.Errorf("%w; the logs are in %s", err, dir)
	}

	results := checker.Check(h)
	fmt.Printf("seed %d took %v, and its servers %v of processor time:\n", seed, time.Since(began).Round(time.Second), cpuTime.Round(time.Second))
	printResults(results)
	if !violated(results) && !c.Keep {
		return results, os.RemoveAll(dir)
	}
	fmt.Println("  The history and the logs are in", dir)
	err = h.Save(filepath.Join(dir, "history.json"))
	if violated(results) {
		err = errors.Join(errViolated, err)
	}
	return results, err
}
