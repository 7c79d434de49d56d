package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"text/tabwriter"
	"time"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/keys"
	"github.com/weir/weir/subjects"
)

const issuedKeys = 1_000_000

// compareKeys measures a limiter that has a million issued keys beside one that has none. Both get the standard
// workload, with an API key for each user. The one looks up the user and the tenant, and the other is told them.
func (c *comparison) compareKeys() error {
	workload, hashes := loadgen.Standard, map[string]string{}
	workload.InOrder = true
	const oneIn = issuedKeys / 10_000 // The keys in use lie all over the table.
	entryOf := func(n int) keys.Entry {
		owner := workload.Check(n / oneIn)
		return keys.Entry{
			SHA256: check.KeyDigest(strconv.Itoa(n)), At: time.Now().UnixMilli(), Tenant: owner.Tenant, User: owner.User,
			Name: "production server", Start: keys.Prefix + "abcd",
		}
	}
	for n := 0; n < issuedKeys; n += oneIn {
		entry := entryOf(n)
		hashes[entry.User] = entry.SHA256
	}
	without, _ := c.startLimiter(0, entryOf)
	with, start := c.startLimiter(issuedKeys, entryOf)
	if c.err != nil {
		return c.err
	}
	var paths []*path
	for _, s := range []stack{without, with} {
		send := loadgen.Client(s.client)
		run := loadgen.Run{Workload: loadgen.Standard, InFlight: loadgen.InFlight, Duration: c.duration}
		run.Target = func(ctx context.Context, c subjects.Check) loadgen.Outcome {
			if c.APIKey = hashes[c.User]; s.nc == with.nc {
				c.User, c.Tenant = "", ""
			}
			return send(ctx, c)
		}
		paths = append(paths, &path{run: run, servers: s.servers})
	}
	paths[0].name, paths[1].name = "no issued keys", "a million issued keys"
	if err := measure(c.ctx, paths, c.rounds); err != nil {
		return err
	}
	// The last key in use must have been counted under its tenant, or the figures mean nothing.
	last := entryOf(issuedKeys - oneIn)
	decision, err := with.client.Peek(c.ctx, subjects.Check{Resource: workload.Resource, IP: "10.0.0.1", APIKey: last.SHA256, Detail: true})
	if err != nil || decision.Key == nil || len(decision.Gates) != 3 {
		return errors.Join(errors.New("the limiter does not know the keys"), err)
	}
	return reportKeys(paths, without, with, start)
}

// startCost is how long a limiter took to answer its first check, and the processor time that this took.
type startCost struct {
	took  time.Duration
	spent processorTime
}

// startLimiter stores so many keys in a new NATS, and then starts a limiter on it.
func (c *comparison) startLimiter(count int, entryOf func(int) keys.Entry) (s stack, start startCost) {
	s.redis, s.servers.redis = c.startRedis()
	if c.startNATS(&s); c.err != nil {
		return s, start
	}
	js := streams.New(s.nc, "", streams.Budget{})
	stream, err := streams.Ensure(c.ctx, js, keys.Stream(1))
	c.fail(err)
	for n := 0; n < count && c.err == nil; n++ {
		_, err := js.PublishAsync(keys.Subject, entryOf(n).Encode())
		if c.fail(errors.Join(err, c.ctx.Err())); n%2000 == 0 {
			fmt.Fprintf(progress, "\rstoring keys: %d of %d", n, count)
			<-js.PublishAsyncComplete()
		}
	}
	c.await("the stream of keys", func() bool {
		info, err := stream.Info(c.ctx)
		return err == nil && info.State.Msgs == uint64(count)
	})
	before, begun := s.servers.timeSoFar(), time.Now()
	c.serveOn(&s, c.weir, policies["standard"], "--roles", "limiter")
	start.took = time.Since(begun)
	start.spent.addDifference(before, s.servers.timeSoFar())
	return s, start
}

func reportKeys(paths []*path, without, with stack, start startCost) (invalid error) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	reportProcessorTime(table, paths)
	var whole, limiter [2]float64
	for i, p := range paths {
		summary := loadgen.Summarise(p.results)
		if summary.Refused+summary.Degraded+summary.Failed > 0 {
			invalid = errors.Join(invalid, fmt.Errorf("%s is not a valid measurement", p.name))
		}
		for _, spent := range p.spent {
			whole[i] += spent.Seconds() / float64(summary.Checks)
		}
		limiter[i] = p.spent[serviceProcess].Seconds() / float64(summary.Checks)
	}
	fmt.Fprintln(table, "\nWITH A MILLION KEYS\tMEASURED\tTARGET")
	fmt.Fprintf(table, "processor time of a check, to none\t%.2f\t%s\n", whole[1]/whole[0], target{most: 1.1}.judge(whole[1]/whole[0]))
	fmt.Fprintf(table, "the limiter's part of that, to none\t%.2f\t\n", limiter[1]/limiter[0])
	fmt.Fprintf(table, "until a limiter answers\t%.1f s\t%s\n", start.took.Seconds(), target{most: 10}.judge(start.took.Seconds()))
	fmt.Fprintf(table, "processor time of that start, in it and in NATS\t%.1f s and %.1f s\t\n", start.spent[serviceProcess].Seconds(), start.spent[natsProcess].Seconds())
	base, _ := without.peakMemory()
	if peak, known := with.peakMemory(); known {
		fmt.Fprintf(table, "added to the limiter's peak memory\t%.0f MB\t%s\n", peak-base, target{most: 300}.judge(peak-base))
	}
	return errors.Join(invalid, table.Flush())
}
