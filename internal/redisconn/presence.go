package redisconn

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// Layout names the settings that decide where a count is kept. Limiters that differ in them count apart.
func Layout(keyPrefix string, partitions int, placement string) string {
	return fmt.Sprintf("--redis-prefix %s --redis-partitions %d --redis-placement %s", keyPrefix, partitions, cmp.Or(placement, "key"))
}

// Presence is a limiter that counts under a prefix.
type Presence struct {
	// NATS tells the JetStream that the limiter uses from any other. It has no space in it.
	NATS    string
	Replica string
}

// presenceKey follows the prefix. It is a sorted set of presences, by the time at which each lapses.
const presenceKey = "_limiters"

// listPresent first renews the presence ARGV[1], if there is one, for ARGV[2] milliseconds.
const listPresent = `
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if ARGV[1] then
  redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
  local lapsed = redis.call('ZCOUNT', KEYS[1], 0, now)
  if lapsed > 0 then redis.call('ZREMRANGEBYRANK', KEYS[1], 0, lapsed - 1) end
  redis.call('PEXPIRE', KEYS[1], 60000)
end
return redis.call('ZRANGE', KEYS[1], now + 1, '+inf', 'BYSCORE')`

// Present lists the limiters that count under a prefix, and changes nothing.
func Present(ctx context.Context, client redis.Cmdable, prefix string) ([]Presence, error) {
	return presences(client.Eval(ctx, listPresent, []string{prefix + presenceKey}))
}

// Renew lists the limiter for a time, or with 0 takes it off the list. It returns the list.
func (p Presence) Renew(ctx context.Context, client redis.Cmdable, prefix string, lifetime time.Duration) ([]Presence, error) {
	return presences(client.Eval(ctx, listPresent, []string{prefix + presenceKey}, p.NATS+" "+p.Replica, lifetime.Milliseconds()))
}

func presences(reply *redis.Cmd) (all []Presence, err error) {
	members, err := reply.StringSlice()
	for _, member := range members {
		nats, replica, _ := strings.Cut(member, " ")
		all = append(all, Presence{nats, replica})
	}
	return all, err
}
