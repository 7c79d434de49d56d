package redisstore

import (
	"context"
	_ "embed"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/retry"
)

//go:embed sweep.lua
var sweepSource string

var sweepScript = redis.NewScript(sweepSource)

const (
	sweepInterval = time.Second
	// A sweep looks at firstSweepStep fields, and goes on in growing steps while at least one in sweepWhileOneIn
	// had expired. So its cost follows what there is to remove. The largest step takes Redis a millisecond or two.
	firstSweepStep, largestSweepStep = 128, 1024
	sweepWhileOneIn                  = 3

	// maxFieldsInCluster bounds each hash, because moving one to another node stalls both nodes, and Redis moves
	// none of over 512 MB.
	maxFieldsInCluster = 1_000_000
)

// fieldBound is the size from which a hash takes no new fields, or 0 if there is none. A flood of new callers can add
// fields faster than a sweep removes them, so while one is behind, new values take keys of their own.
func (p *partition) fieldBound() int64 {
	if p.sweepsBehind.Load() > 0 {
		return 1
	}
	return p.maxFields
}

// keepSweeping removes a hash's expired fields, since in Redis 7.0 a field has no TTL. It also runs during an
// outage, which may be that of a Redis that is full.
func (p *partition) keepSweeping(ctx context.Context, hash string) {
	for cursor := "0"; retry.Sleep(ctx, sweepInterval) == nil; {
		cursor = p.sweep(ctx, hash, cursor)
	}
}

// sweep returns where the next is to go on from. It leaves the reporting of failures to the probe.
func (p *partition) sweep(ctx context.Context, hash, cursor string) string {
	behind := false
	for step := firstSweepStep; ; step = min(2*step, largestSweepStep) {
		var reply []string
		err := p.roundTrip(ctx, func(ctx context.Context) (err error) {
			reply, err = runScript(ctx, p.client, sweepScript, []string{p.key(hash)}, cursor, step).StringSlice()
			return err
		})
		if err != nil {
			return cursor
		}
		cursor = reply[0]
		seen, _ := strconv.Atoi(reply[1])
		removed, _ := strconv.Atoi(reply[2])
		// A hash that has just lost most of its fields has stretches with none.
		if removed*sweepWhileOneIn < seen || (seen == 0 && cursor == "0") {
			return cursor
		}
		if !behind && step == largestSweepStep && removed > seen*3/4 {
			behind = true
			p.sweepsBehind.Add(1)
			defer p.sweepsBehind.Add(-1)
		}
	}
}
