package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// path is one way of answering a workload, with its result in each round.
type path struct {
	key, name string
	run       loadgen.Run
	results   []loadgen.Result
	// servers are the processes that answer, and spent is what they and the caller took over those rounds.
	servers servers
	spent   processorTime
	// against is the same path on the program that -against names, if there is one.
	against *path
}

// comparison starts the servers that the chosen paths need, each of them once.
type comparison struct {
	*lab
	options
	// stacks holds the stacks of the program being measured, and otherStacks those of the one it is held
	// against, by their policy's name.
	stacks, otherStacks map[string]stack
	// app is the server that does no work, and tokens the Authorization header of each signed-in user.
	app    func() bareServer
	tokens func() map[string]string
	// counterBytes is 0 unless the path with a million identities was chosen.
	counterBytes float64
}

func newComparison(ctx context.Context, o options) *comparison {
	c := &comparison{lab: newLab(ctx, o.program), options: o, stacks: map[string]stack{}, otherStacks: map[string]stack{}}
	c.app = sync.OnceValue(func() bareServer { return c.startBare("http") })
	c.tokens = sync.OnceValue(c.signIn)
	return c
}

// comparePaths measures the chosen paths, and prints their figures.
func (c *comparison) comparePaths() error {
	var paths []*path
	for _, spec := range pathSpecs {
		if !slices.Contains(c.paths, spec.key) {
			continue
		}
		p := c.newPath(spec, c.weir, c.stacks)
		paths = append(paths, p)
		if c.against == "" || spec.peer != nil {
			continue
		}
		other := c.newPath(spec, c.against, c.otherStacks)
		if c.err == nil && spec.compact && !c.otherStacks[spec.policy].readsCompact() {
			fmt.Printf("%s is not run on -against, which does not read this client's batches.\n", p.name)
			continue
		}
		other.key, other.name = "", p.name+" (-against)"
		p.against, paths = other, append(paths, other)
	}
	if c.err != nil {
		return c.err
	}
	if err := measure(c.ctx, paths, c.rounds); err != nil {
		return err
	}
	invalid := c.report(paths)
	for _, s := range c.stacks {
		invalid = errors.Join(invalid, s.expectAllAllowed(c.ctx))
	}
	return errors.Join(invalid, c.err)
}

func (c *comparison) newPath(spec pathSpec, program string, started map[string]stack) *path {
	p := &path{key: spec.key, name: spec.name, run: loadgen.Run{Workload: spec.workload, InFlight: loadgen.InFlight, Duration: c.duration}}
	if spec.alone {
		p.run.InFlight = 1
	}
	if spec.peer != nil {
		p.run.Target, p.servers = spec.peer(c)
		return p
	}
	s, found := started[spec.policy]
	if !found {
		s = c.startWeir(program, policies[spec.policy])
		started[spec.policy] = s
	}
	if c.err != nil {
		return p
	}
	p.run.Target, p.servers = spec.door(c, s), s.servers
	if spec.workload == crowd {
		const countersEach = 2
		c.counterBytes = cmp.Or(c.counterBytes, c.visit(s, crowd, crowd.Identities)/countersEach)
	}
	return p
}

func (s stack) readsCompact() bool {
	reply, err := s.nc.Request(subjects.BatchSubject, compact.StartList(nil), 10*time.Second)
	return err == nil && compact.Is(reply.Data)
}

// startWeir opens the gateway's doors too, if the policy has a section for them.
func (c *comparison) startWeir(program, policy string) stack {
	if !strings.Contains(policy, "gateway:") {
		return c.startStack(program, policy)
	}
	c.tokens() // The policy may name their key set.
	api, envoy, proxy := c.freeAddress(), c.freeAddress(), c.freeAddress()
	s := c.startStack(program, policy, "--gateway", api, "--gateway-grpc", envoy, "--proxy", proxy, "--upstream", c.app().address)
	s.api, s.envoy, s.proxy = api, envoy, proxy
	c.awaitListening("the gateway", envoy)
	return s
}

// measure takes the paths in turn, so that a slow spell of the machine falls on all of them. A
// short first round warms caches and pools, and is not counted.
func measure(ctx context.Context, paths []*path, rounds int) error {
	defer fmt.Fprint(progress, "\r", strings.Repeat(" ", 70), "\r")
	for round := range rounds + 1 {
		for _, p := range paths {
			run := p.run
			run.Progress = func(rate float64) {
				fmt.Fprintf(progress, "\rround %d of %d: %-30s %7.0f a second", round, rounds, p.name, rate)
			}
			if round == 0 {
				run.Duration /= 3
			}
			before := p.servers.timeSoFar()
			result := run.Measure(ctx)
			if round > 0 {
				p.results = append(p.results, result)
				p.spent.addDifference(before, p.servers.timeSoFar())
			}
		}
	}
	return ctx.Err()
}

// expectAllAllowed fails if the gateway let anything pass uncounted, since its speed then means nothing.
func (s stack) expectAllAllowed(ctx context.Context) error {
	if s.proxy == "" {
		return nil
	}
	status, err := s.gatewayStatus(ctx)
	for entry, outcomes := range status.Requests {
		for outcome, count := range outcomes {
			if outcome != admin.Allowed && count > 0 {
				err = errors.Join(err, fmt.Errorf("the gateway's %s had %d requests %s", entry, count, outcome))
			}
		}
	}
	return err
}

func (s stack) gatewayStatus(ctx context.Context) (admin.GatewayStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	return admin.ShowGateways.Call(ctx, admin.Over(s.nc), struct{}{})
}
