package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/gubernator-io/gubernator/v2"
	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/subjects"
)

// perMinute is too high for the workload to be refused.
const perMinute = 100_000_000

func (c *comparison) echo() (loadgen.Target, servers) {
	var s stack
	c.startNATS(&s)
	s.servers.service = c.startHelper("echo", s.url)
	target := loadgen.Request(s.nc, echoSubject)
	c.awaitAnswer("the echo", target)
	return target, s.servers
}

func (c *comparison) gubernator() (loadgen.Target, servers) {
	address := c.freeAddress()
	pid := c.startHelper("gubernator", address, c.freeAddress())
	c.awaitListening("Gubernator", address)
	conn, err := gubernator.DialV1Server(address, nil)
	c.fail(err)
	c.awaitAnswer("Gubernator", viaGubernator(conn))
	return viaGubernator(conn), servers{service: pid}
}

func (c *comparison) redisRate() (loadgen.Target, servers) {
	counters, pid := c.startRedis()
	return viaRedisRate(counters), servers{redis: pid}
}

// traefikRoutes takes the address of the app, and that of Redis. The pool has a connection for each caller.
const traefikRoutes = `http:
  routers: {app: {rule: "PathPrefix(` + "`/`" + `)", service: app, middlewares: [limit]}}
  services: {app: {loadBalancer: {servers: [{url: "http://%s"}]}}}
  middlewares:
    limit:
      rateLimit:
        average: 100000000
        burst: 100000000
        period: 1m
        sourceCriterion: {requestHeaderName: X-API-Key}
        redis: {endpoints: ["%s"], poolSize: 256}`

// traefik starts Traefik with its own rate limit on Redis, in front of the same app as Weir's proxy.
func (c *comparison) traefik() (loadgen.Target, servers) {
	counters, redisPID := c.startRedis()
	address, routes := c.freeAddress(), c.newName()+".yaml"
	c.write(routes, fmt.Sprintf(traefikRoutes, c.app().address, counters.Options().Addr))
	pid := c.start("traefik", "--entryPoints.web.address="+address, "--providers.file.filename="+routes,
		"--serversTransport.maxIdleConnsPerHost=1024", "--global.checkNewVersion=false", "--global.sendAnonymousUsage=false")
	target := withAPIKey(address)
	c.awaitAnswer("Traefik", target)
	if c.err == nil && counters.DBSize(c.ctx).Val() == 0 {
		c.fail(errors.New("this Traefik does not count in Redis; it must be 3.4 or later"))
	}
	return target, servers{service: pid, redis: redisPID}
}

func (c *comparison) bareAPI() (loadgen.Target, servers) {
	return viaAPI(c.app().address), c.app().servers
}

func (c *comparison) bareForwardAuth() (loadgen.Target, servers) {
	return viaForwardAuth(c.app().address, c.tokens()), c.app().servers
}

func (c *comparison) bareEnvoyProtocol() (loadgen.Target, servers) {
	server := c.startBare("grpc")
	return c.viaEnvoyProtocol(server.address), server.servers
}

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
