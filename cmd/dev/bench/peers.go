package main

import (
	"context"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/gubernator-io/gubernator/v2"
	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/subjects"
)

// perMinute is too high for the workload to be refused.
const perMinute = 100_000_000

// viaGubernator asks for all three gates in one call.
func viaGubernator(client gubernator.V1Client) loadgen.Target {
	gate := func(name, key string) *gubernator.RateLimitReq {
		return &gubernator.RateLimitReq{Name: name, UniqueKey: key, Hits: 1, Limit: perMinute, Duration: time.Minute.Milliseconds()}
	}
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		reply, err := client.GetRateLimits(ctx, &gubernator.GetRateLimitsReq{
			Requests: []*gubernator.RateLimitReq{gate("ip", c.IP), gate("principal", c.User), gate("tenant", c.Tenant)},
		})
		if err != nil {
			return loadgen.Failed
		}
		for _, answer := range reply.GetResponses() {
			if answer.GetError() != "" {
				return loadgen.Failed
			}
			if answer.GetStatus() != gubernator.Status_UNDER_LIMIT {
				return loadgen.Refused
			}
		}
		return loadgen.Allowed
	}
}

// viaRedisRate makes one call per gate, from the caller's own process, which is how the library is used.
func viaRedisRate(client *redis.Client) loadgen.Target {
	limiter, limit := redis_rate.NewLimiter(client), redis_rate.PerMinute(perMinute)
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		for _, key := range [...]string{"ip:" + c.IP, "principal:" + c.User, "tenant:" + c.Tenant} {
			result, err := limiter.Allow(ctx, key, limit)
			if err != nil {
				return loadgen.Failed
			}
			if result.Allowed == 0 {
				return loadgen.Refused
			}
		}
		return loadgen.Allowed
	}
}
