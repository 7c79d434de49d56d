package redisstore

import (
	"context"
	_ "embed"
	"math"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

//go:embed leases.lua
var leasesSource string

var leasesScript = redis.NewScript(leasesSource)

// applyLeases runs operations on leases in one script.
func (s *sender) applyLeases(ctx context.Context, client redis.Scripter, at time.Time, ops []store.Op) ([]store.Result, error) {
	const figuresPerGate = 3
	s.keys.reset()
	batch, figures := s.argument[:0].number(6, unixMillis(at)), 1
	for i := range ops {
		op := &ops[i]
		batch = append(batch, byte(op.Kind)).number(2, int64(len(op.Gates))).number(1, int64(len(op.ID)))
		batch = append(batch, op.ID...)
		for _, gate := range op.Gates {
			batch = batch.number(3, int64(s.keys.indexOf(gate.Key))).flag(gate.Shadow).number(6, gate.Capacity).number(6, gate.WindowMS)
			figures += figuresPerGate
		}
	}
	reply, err := runScript(ctx, client, leasesScript, s.keys.names, []byte(batch)).Int64Slice()
	if err != nil {
		return nil, err
	}
	if len(reply) != figures {
		return nil, errBadReply
	}

	now, reply := reply[0], reply[1:]
	results := make([]store.Result, len(ops))
	for i := range ops {
		sets := make([]store.LeaseSetState, len(ops[i].Gates))
		for j := range sets {
			sets[j] = store.LeaseSetState{Held: reply[0] == 1, Count: reply[1], FirstExpiry: reply[2]}
			reply = reply[figuresPerGate:]
		}
		results[i] = store.JudgeLease(&ops[i], sets, now)
	}
	return results, nil
}

// drainScript removes up to 2,000 leases from a set, and returns how many are left.
var drainScript = redis.NewScript(`
if type(redis.pcall('ZREMRANGEBYRANK', KEYS[1], 0, 1999)) == 'table' then return 0 end -- It is no set.
return redis.call('ZCARD', KEYS[1])`)

// drainLeasesToReset empties, a piece at a time, each set of leases that the operations will reset.
// Deleting a large set in one command would stall Redis.
func (p *partition) drainLeasesToReset(ctx context.Context, ops []store.Op) error {
	for i := range ops {
		if ops[i].Kind != store.Reset {
			continue
		}
		for _, gate := range ops[i].Gates {
			if gate.Algorithm != store.Leases {
				continue
			}
			if err := p.drain(ctx, p.key(gate.Key)); err != nil {
				return err
			}
		}
	}
	return nil
}

// drain stops once the set is empty, or once new leases come as fast as it removes them.
func (p *partition) drain(ctx context.Context, key string) error {
	for before := math.MaxInt; ; {
		var left int
		err := p.roundTrip(ctx, func(ctx context.Context) (err error) {
			left, err = runScript(ctx, p.client, drainScript, []string{key}).Int()
			return err
		})
		if err != nil || left == 0 || left >= before {
			return err
		}
		before = left
	}
}
