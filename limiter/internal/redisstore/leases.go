package redisstore

import (
	"context"
	_ "embed"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/limiter/internal/store"
)

//go:embed leases.lua
var leasesSource string

var leasesScript = redis.NewScript(leasesSource)

// applyLeases runs operations on leases in one script.
func (l *lane) applyLeases(ctx context.Context, client redis.Scripter, at time.Time, ops []store.Op) ([]store.Result, error) {
	const figuresPerGate = 3
	l.keys.reset()
	batch, figures := l.head[:0].number(6, millis(at)), 1
	for i := range ops {
		op := &ops[i]
		batch = append(batch, byte(op.Kind)).number(2, int64(len(op.Gates))).number(1, int64(len(op.ID)))
		batch = append(batch, op.ID...)
		for _, gate := range op.Gates {
			batch = batch.number(3, int64(l.keys.place(gate.Key))).flag(gate.Shadow).number(6, gate.Capacity).number(6, gate.Window)
			figures += figuresPerGate
		}
	}
	reply, err := send(ctx, client, leasesScript, l.keys.names, []byte(batch)).Int64Slice()
	if err != nil {
		return nil, err
	}
	if len(reply) != figures {
		return nil, errBadReply
	}

	now, reply := reply[0], reply[1:]
	results := make([]store.Result, len(ops))
	for i := range ops {
		holdings := make([]store.Holding, len(ops[i].Gates))
		for j := range holdings {
			holdings[j] = store.Holding{Held: reply[0] == 1, Count: reply[1], FirstExpiry: reply[2]}
			reply = reply[figuresPerGate:]
		}
		results[i] = store.JudgeLease(&ops[i], holdings, now)
	}
	return results, nil
}
