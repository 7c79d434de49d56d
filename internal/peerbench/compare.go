package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/gubernator-io/gubernator/v2"

	"github.com/weir/weir/internal/loadgen"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

// The paths that are measured.
const (
	echo       = "NATS echo"
	plain      = "Weir, request-reply"
	batched    = "Weir, Go client"
	guber      = "Gubernator"
	redisRate  = "redis_rate"
	flood      = "Weir, flood on refused keys"
	manyRules  = "Weir, 1,000 rules"
	manyUsers  = "Weir, many identities"
	loneEcho   = "NATS echo, one at a time"
	loneCheck  = "Weir, one at a time"
	totalRules = 1000
)

// path is one way of answering a workload, with its result in each round.
type path struct {
	name    string
	run     loadgen.Run
	results []loadgen.Result
}

func (s stack) plain() loadgen.Target { return loadgen.Request(s.nc, subjects.CheckSubject) }

// rulesPolicy fills the bench preset up with rules for other tools, services and tenants.
func rulesPolicy() string {
	const inPreset = 4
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

func compare(ctx context.Context, rounds int, duration time.Duration, identities int) error {
	l := newLab(ctx)
	defer l.close()
	standard, ruled, crowded := l.startStack("standard", "extends: bench"), l.startStack("rules", rulesPolicy()), l.startStack("crowd", hourlyPolicy)
	l.startHelper("echo", standard.url)
	toEcho, toRedisRate := loadgen.Request(standard.nc, echoSubject), viaRedisRate(l.startRedis())
	l.awaitAnswer("the echo", toEcho)
	toGubernator := l.startGubernator()
	if l.err != nil {
		return l.err
	}
	crowd := loadgen.Standard
	crowd.Identities = identities
	footprint, err := crowded.fill(ctx, crowd)
	if err != nil {
		return err
	}

	var paths []*path
	add := func(name string, target loadgen.Target, workload loadgen.Workload, inFlight int) {
		paths = append(paths, &path{name: name, run: loadgen.Run{Target: target, Workload: workload, InFlight: inFlight, Duration: duration}})
	}
	add(echo, toEcho, loadgen.Standard, loadgen.InFlight)
	add(flood, standard.plain(), loadgen.Flood, loadgen.InFlight)
	add(manyRules, ruled.plain(), loadgen.Standard, loadgen.InFlight)
	add(manyUsers, crowded.plain(), crowd, loadgen.InFlight)
	add(plain, standard.plain(), loadgen.Standard, loadgen.InFlight)
	add(guber, toGubernator, loadgen.Standard, loadgen.InFlight)
	add(redisRate, toRedisRate, loadgen.Standard, loadgen.InFlight)
	add(batched, standard.batched(), loadgen.Standard, loadgen.InFlight)
	add(loneEcho, toEcho, loadgen.Standard, 1)
	add(loneCheck, standard.plain(), loadgen.Standard, 1)
	if err := measure(ctx, paths, rounds); err != nil {
		return err
	}
	return report(paths, footprint, []stack{standard, ruled, crowded})
}

func (s stack) batched() loadgen.Target {
	batching, _ := client.New(s.nc, client.Config{}) // The defaults are valid.
	return loadgen.Client(batching)
}

func (l *lab) startGubernator() loadgen.Target {
	address := l.freeAddress()
	l.startHelper("gubernator", address, l.freeAddress())
	l.awaitListening("Gubernator", address)
	conn, err := gubernator.DialV1Server(address, nil)
	l.fail(err)
	l.awaitAnswer("Gubernator", viaGubernator(conn))
	return viaGubernator(conn)
}

// measure takes the paths in turn, so that a slow spell of the machine falls on all of them. A
// short first round warms caches and pools, and is not counted.
func measure(ctx context.Context, paths []*path, rounds int) error {
	defer fmt.Fprint(os.Stderr, "\r", strings.Repeat(" ", 70), "\r")
	for round := range rounds + 1 {
		for _, p := range paths {
			run := p.run
			run.Progress = func(rate float64) {
				fmt.Fprintf(os.Stderr, "\rround %d of %d: %-28s %7.0f a second", round, rounds, p.name, rate)
			}
			if round == 0 {
				run.Duration /= 3
			}
			result := run.Measure(ctx)
			if p.run.First += result.Checks; round > 0 {
				p.results = append(p.results, result)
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
	run := loadgen.Run{Target: s.batched(), Workload: workload, InFlight: loadgen.InFlight, Duration: time.Second}
	for run.First < workload.Identities && ctx.Err() == nil {
		fmt.Fprintf(os.Stderr, "\rfilling Redis: %d of %d identities", run.First, workload.Identities)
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
