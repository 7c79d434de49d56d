package docker_test

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/subjects"
)

const adaptingPolicy = `
rules: [{name: r, per: [user], limit: 2/hour, algorithm: sliding_log, cooldown: {after: 1, for: 1d}}]
adaptive: [{name: a, service: s, rules: [r], errors: 5%}]`

func TestCooldownsAndLoadReportsAreWithinThePermissions(t *testing.T) {
	for name, mayStore := range map[string]bool{"as shipped": true, "without the stream of cooldowns": false} {
		t.Run(name, func(t *testing.T) {
			connect := startWithPermissions(t, mayStore)
			var clock testenv.Clock
			startLimiter := func() (stop func()) {
				nc := connect("limiter", "_WEIR.limiter")
				return testenv.Run(t, func(ctx context.Context, ready func()) error {
					return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: nc, Policy: []byte(adaptingPolicy), Now: clock.Now, Ready: ready}})
				})
			}
			stop, caller := startLimiter(), connect("caller", "_INBOX")
			await := func(what string, holds func(subjects.Decision) bool) {
				testenv.Eventually(t, what, func() bool {
					testenv.Must(t, caller.Publish(subjects.LoadSubject, []byte(`{"service":"s","calls":10,"failed":10}`)))
					clock.Advance(time.Second)
					d, err := rpc.Call[subjects.Decision](t.Context(), caller, subjects.CheckSubject, subjects.Check{Resource: "r", User: "bot"})
					return err == nil && holds(d)
				})
			}
			await("a cooldown and a lowered limit", func(d subjects.Decision) bool { return d.Reason == subjects.Blocked && d.Adapted })
			if !mayStore {
				return
			}
			stop()
			startLimiter()
			d, err := rpc.Call[subjects.Decision](t.Context(), caller, subjects.CheckSubject, subjects.Check{Resource: "r", User: "bot"})
			if err != nil || d.Reason != subjects.Blocked {
				t.Errorf("after a restart: %+v, %v", d, err)
			}
		})
	}
}

// startWithPermissions starts NATS with the users of nats.conf, and returns a function that connects as one.
func startWithPermissions(t *testing.T, mayStoreCooldowns bool) func(user, inbox string) *nats.Conn {
	shipped := natsOptions(t)
	for _, user := range shipped.Users {
		user.Permissions.Publish.Allow = slices.DeleteFunc(user.Permissions.Publish.Allow, func(subject string) bool {
			return !mayStoreCooldowns && strings.Contains(strings.ToLower(subject), "cooldown")
		})
	}
	url := testenv.StartNATS(t, func(o *server.Options) { o.Users = shipped.Users }).URL
	return func(user, inbox string) *nats.Conn {
		nc, err := nats.Connect(url, nats.UserInfo(user, shipped.Users[0].Password), nats.CustomInboxPrefix(inbox))
		testenv.Must(t, err)
		t.Cleanup(nc.Close)
		return nc
	}
}
