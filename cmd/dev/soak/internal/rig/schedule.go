package rig

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/retry"
)

// restBetweenFaults is the least time between two faults of the same part.
const restBetweenFaults = 2 * time.Second

// Schedule returns a seed's faults in the order of their start. They all end within the duration. Every
// twelve in a row, counted from the first, try to kill, freeze and cut off each kind of part once.
func Schedule(seed uint64, duration time.Duration) []history.Fault {
	random := rand.New(rand.NewPCG(seed, 0))
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(random.Int64N(int64(most-least)))).Round(time.Millisecond)
	}
	groups := [][]string{weirNames, natsNames, redisNames, sentinelNames}
	kinds := []history.FaultKind{history.Kill, history.Freeze, history.Stall}

	var faults []history.Fault
	var undrawn []int
	freeAt := map[string]time.Duration{}
	for at := 2 * time.Second; at < duration-time.Second; at += between(200*time.Millisecond, 6*time.Second) {
		if len(undrawn) == 0 {
			undrawn = random.Perm(len(groups) * len(kinds))
		}
		group, kind := groups[undrawn[0]/len(kinds)], kinds[undrawn[0]%len(kinds)]
		undrawn = undrawn[1:]
		free := slices.DeleteFunc(slices.Clone(group), func(part string) bool { return freeAt[part] > at })
		if len(free) == 0 {
			continue
		}
		if kind == history.Stall && random.IntN(2) == 0 {
			kind = history.Sever
		}
		length := between(500*time.Millisecond, 8*time.Second)
		if random.IntN(6) == 0 {
			length = between(16*time.Second, 22*time.Second) // This outlasts the lease of a webhook shard.
		}
		fault := history.Fault{Span: history.Span{From: at, To: min(at+length, duration)}, Kind: kind, Part: free[random.IntN(len(free))]}
		freeAt[fault.Part] = fault.To + restBetweenFaults
		faults = append(faults, fault)
	}
	return faults
}

// Inflict carries out a schedule, and returns its faults with the times at which they really held.
func (r *Rig) Inflict(ctx context.Context, clock history.Clock, schedule []history.Fault) ([]history.Fault, error) {
	faults := slices.Clone(schedule)
	group, ctx := errgroup.WithContext(ctx)
	for name, part := range r.parts {
		group.Go(func() error {
			for i := range faults {
				if schedule[i].Part != name {
					continue
				}
				if err := r.inflict(ctx, clock, part, &faults[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return faults, group.Wait()
}

func (r *Rig) inflict(ctx context.Context, clock history.Clock, part *process, fault *history.Fault) error {
	if err := retry.Sleep(ctx, fault.From-clock.Now()); err != nil {
		return err
	}
	switch fault.Kind {
	case history.Kill:
		part.kill()
	case history.Freeze:
		part.freeze()
	case history.Stall, history.Sever:
		r.network.cutOff(fault.Part)
	}
	fault.From = clock.Now()
	if err := retry.Sleep(ctx, fault.To-clock.Now()); err != nil {
		return err
	}
	fault.To = clock.Now()
	switch fault.Kind {
	case history.Kill:
		return part.start()
	case history.Freeze:
		part.thaw()
	case history.Sever:
		r.network.closeConnections(fault.Part)
		r.network.rejoin(fault.Part)
	case history.Stall:
		r.network.rejoin(fault.Part)
	}
	return nil
}
