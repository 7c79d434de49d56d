package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gubernator-io/gubernator/v2"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// The paths that are measured, by the names that -paths takes.
const (
	echo            = "echo"
	plain           = "plain"
	batched         = "client"
	guber           = "gubernator"
	redisRate       = "redis_rate"
	flood           = "flood"
	manyRules       = "rules"
	manyUsers       = "identities"
	metered         = "metered"
	platformPlain   = "platform"
	platformBatched = "platform-client"
	loneEcho        = "lone-echo"
	loneCheck       = "lone"
)

// pathSpec says how to measure one path.
type pathSpec struct {
	key, name string
	// stack names the Weir that answers. It is empty for the echo and the peers.
	stack    string
	workload loadgen.Workload
	inFlight int
}

// pathSpecs is in the order of a round, which keeps the paths that are compared close together.
var pathSpecs = []pathSpec{
	{flood, "Weir, flood on refused keys", "standard", loadgen.Flood, loadgen.InFlight},
	{manyRules, "Weir, 1,000 rules", "rules", loadgen.Standard, loadgen.InFlight},
	{manyUsers, "Weir, many identities", "crowd", loadgen.Standard, loadgen.InFlight},
	{metered, "Weir, metered", "metered", loadgen.Standard, loadgen.InFlight},
	{plain, "Weir, request-reply", "standard", loadgen.Standard, loadgen.InFlight},
	{echo, "NATS echo", "", loadgen.Standard, loadgen.InFlight},
	{batched, "Weir, Go client", "standard", loadgen.Standard, loadgen.InFlight},
	{guber, "Gubernator", "", loadgen.Standard, loadgen.InFlight},
	{redisRate, "redis_rate", "", loadgen.Standard, loadgen.InFlight},
	{platformPlain, "Weir, platform, request-reply", "platform", loadgen.Platform, loadgen.InFlight},
	{platformBatched, "Weir, platform, Go client", "platform", loadgen.Platform, loadgen.InFlight},
	{loneEcho, "NATS echo, one at a time", "", loadgen.Standard, 1},
	{loneCheck, "Weir, one at a time", "standard", loadgen.Standard, 1},
}

func pathKeys() (keys []string) {
	for _, spec := range pathSpecs {
		keys = append(keys, spec.key)
	}
	return keys
}

// policies holds the policy of each stack.
var policies = map[string]string{
	"standard": "extends: bench", "platform": "extends: platform", "rules": rulesPolicy(), "crowd": hourlyPolicy, "metered": meteredPolicy,
}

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

func (s stack) plain() loadgen.Target { return loadgen.Request(s.nc, subjects.CheckSubject) }

// rulesPolicy fills the bench preset up with rules for other tools, services and tenants.
func rulesPolicy() string {
	const totalRules, inPreset = 1000, 4
	var policy strings.Builder
	policy.WriteString("extends: bench\nrules:\n")
	matches := []string{"resource: bench.tool%d", `resource: "bench.family%d.*"`, "service: s%d, operation: write", "resource: bench.call, tenant: other%d"}
	for i := range totalRules - inPreset {
		fmt.Fprintf(&policy, "  - {name: r%d, per: principal, limit: 60/minute, match: {"+matches[i%len(matches)]+"}}\n", i, i)
	}
	return policy.String()
}

// hourlyPolicy keeps every identity's counters in Redis for the whole comparison.
const hourlyPolicy = `extends: bench
rules:
  - {name: ip, per: ip, limit: 1000M/hour}
  - {name: principal, per: principal, limit: 1000M/hour}`

// meteredPolicy keeps the history of every check twice: for its principal and for its tenant.
const meteredPolicy = `extends: bench
rules:
  - {name: principal, per: principal, limit: 1000M/minute, meter: true}
  - {name: tenant-total, per: tenant, limit: 1000M/minute, meter: true}`

// comparison starts the servers that the chosen paths need, each of them once.
type comparison struct {
	*lab
	options
	// stacks holds the stacks of the program being measured, and otherStacks those of the one it is held against.
	stacks, otherStacks map[string]stack
	// echo is nil until the echo has been started.
	echo *stack
	// footprint is nil unless the path with many identities was chosen.
	footprint *footprint
}

func compare(ctx context.Context, o options) error {
	c := &comparison{lab: newLab(ctx, o.program), options: o, stacks: map[string]stack{}, otherStacks: map[string]stack{}}
	defer c.close()
	var paths []*path
	for _, spec := range pathSpecs {
		if !slices.Contains(o.paths, spec.key) {
			continue
		}
		if spec.stack == "" {
			paths = append(paths, c.peerPath(spec))
			continue
		}
		p := c.weirPath(spec, c.weir, c.stacks)
		paths = append(paths, p)
		if o.against != "" && spec.key != metered { // The last release cannot meter.
			p.against = c.weirPath(spec, o.against, c.otherStacks)
			p.against.key, p.against.name = "", p.name+" (-against)"
			paths = append(paths, p.against)
		}
	}
	if c.err != nil {
		return c.err
	}
	if err := measure(ctx, paths, o.rounds); err != nil {
		return err
	}
	return report(paths, c.footprint, c.stacks)
}

func (c *comparison) newPath(spec pathSpec) *path {
	return &path{key: spec.key, name: spec.name, run: loadgen.Run{Workload: spec.workload, InFlight: spec.inFlight, Duration: c.duration}}
}

func (c *comparison) weirPath(spec pathSpec, program string, started map[string]stack) *path {
	s, found := started[spec.stack]
	if !found {
		s = c.startStackOf(program, fmt.Sprint(spec.stack, len(c.running)), policies[spec.stack])
		started[spec.stack] = s
	}
	p := c.newPath(spec)
	if c.err != nil {
		return p
	}
	p.run.Target, p.servers = s.plain(), s.servers
	switch spec.key {
	case batched, platformBatched:
		p.run.Target = s.batched()
	case manyUsers:
		p.run.Workload.Identities = c.identities
		filled, err := s.fill(c.ctx, p.run.Workload)
		c.fail(err)
		c.footprint = cmp.Or(c.footprint, &filled)
	}
	return p
}

func (c *comparison) peerPath(spec pathSpec) *path {
	p := c.newPath(spec)
	switch spec.key {
	case guber:
		p.run.Target, p.servers.service = c.startGubernator()
	case redisRate:
		counters, pid := c.startRedis()
		p.run.Target, p.servers.redis = viaRedisRate(counters), pid
	default:
		if c.echo == nil {
			c.echo = new(c.startEcho())
		}
		p.run.Target, p.servers = loadgen.Request(c.echo.nc, echoSubject), c.echo.servers
	}
	return p
}

func (l *lab) startEcho() (s stack) {
	l.startNATS(&s, "echo")
	s.servers.service = l.startHelper("echo", s.url)
	l.awaitAnswer("the echo", loadgen.Request(s.nc, echoSubject))
	return s
}

func (s stack) batched() loadgen.Target {
	batching, _ := client.New(s.nc, client.Config{}) // The defaults are valid.
	return loadgen.Client(batching)
}

func (l *lab) startGubernator() (target loadgen.Target, pid int) {
	address := l.freeAddress()
	pid = l.startHelper("gubernator", address, l.freeAddress())
	l.awaitListening("Gubernator", address)
	conn, err := gubernator.DialV1Server(address, nil)
	l.fail(err)
	l.awaitAnswer("Gubernator", viaGubernator(conn))
	return viaGubernator(conn), pid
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

// footprint is what sliding counters take in Redis, in bytes each.
type footprint struct {
	counters int64
	// reported is Redis's MEMORY USAGE of the one with the longest name.
	reported int64
	// grown is the growth of used_memory, which adds the expiry table and the tables' spare room.
	grown float64
}

// fill sends one check for each identity.
func (s stack) fill(ctx context.Context, workload loadgen.Workload) (f footprint, err error) {
	used := func() float64 {
		bytes, _ := strconv.ParseFloat(s.redis.InfoMap(ctx, "memory").Item("Memory", "used_memory"), 64)
		return bytes
	}
	before := used()
	workload.InOrder = true
	run := loadgen.Run{Target: s.batched(), Workload: workload, InFlight: loadgen.InFlight, Duration: time.Second}
	for run.First < workload.Identities && ctx.Err() == nil {
		fmt.Fprintf(progress, "\rfilling Redis: %d of %d identities", run.First, workload.Identities)
		run.First += run.Measure(ctx).Checks
	}
	if f.counters, err = s.redis.DBSize(ctx).Result(); err != nil {
		return f, err
	}
	f.grown = (used() - before) / float64(f.counters)
	keys := s.redis.Scan(ctx, 0, "counter:rate_limit:tenant-total:*", 10_000).Iterator()
	for key := range keys.Vals(ctx) {
		f.reported, err = s.redis.MemoryUsage(ctx, key).Result()
		return f, err
	}
	return f, errors.Join(errors.New("no tenant has a counter"), keys.Err())
}
