package main

import (
	"fmt"
	"net/http/httptest"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// The backend waits instead of computing, so the benchmark needs little of the machine.
	workers  = 3
	workTime = 50 * time.Millisecond
	// capacity, offered and sparedRate are calls a second. The spared tier's are among those offered.
	capacity   = workers * float64(time.Second/workTime)
	offered    = 2 * capacity
	sparedRate = 3

	phaseLength   = 60 * time.Second
	latencyTarget = 300 * time.Millisecond
	jwtSecret     = "the secret of a benchmark on loopback"
)

// phase is a stretch of time with one capacity.
type phase struct {
	name    string
	workers int
}

var phases = []phase{{"overloaded", workers}, {"a third left", workers / 3}, {"recovered", workers}}

const gatewaySection = `
tiers: {premium: {}}
gateway: {jwt: {claims: {user: sub, tier: plan}}, report_load: backend}
`

// adaptivePolicy is told nothing of the capacity: its limit is above all that is offered.
var adaptivePolicy = fmt.Sprintf(gatewaySection+`
rules: [{name: all, per: [], limit: 150/second}]
adaptive: [{name: backend, service: backend, rules: [all], latency: %s, errors: 5%%, floor: 5%%, spare: [premium]}]
`, latencyTarget)

// fixedPolicy is the best that a fixed limit can do: with the spared tier, it admits 90% of the usual capacity.
var fixedPolicy = fmt.Sprintf(gatewaySection+`
rules: [{name: all, unless: {tier: premium}, per: [], limit: %.0f/second}]
`, 0.9*capacity-sparedRate)

// compareAdaptive measures an adaptive limit beside a fixed one. Each stands in Weir's proxy, in front of an HTTP
// backend of bounded capacity that is offered twice what it can serve. The capacity then falls to a third, and
// later returns. It fails if the adaptive limit misses a target.
func (c *comparison) compareAdaptive() error {
	fmt.Printf("Offering %.0f calls a second to a backend that serves %.0f, then %.0f, then %.0f, for %s each.\n\n",
		offered, capacity, capacity/3, capacity, phaseLength)
	var adaptive, fixed []call
	both, ctx := errgroup.WithContext(c.ctx)
	for policy, calls := range map[string]*[]call{adaptivePolicy: &adaptive, fixedPolicy: &fixed} {
		service, proxy := newBackend(), c.freeAddress()
		server := httptest.NewServer(service)
		defer server.Close()
		c.startStack(c.weir, policy, "--proxy", proxy, "--upstream", server.URL, "--jwt-secret", jwtSecret)
		if c.awaitListening("the proxy", proxy); c.err != nil {
			return c.err
		}
		both.Go(func() (err error) {
			*calls, err = offer(ctx, "http://"+proxy, service)
			return err
		})
	}
	if err := both.Wait(); err != nil {
		return err
	}
	printTrace(progress, adaptive)
	printResults(os.Stdout, adaptive, fixed)
	return checkTargets(adaptive)
}
