package dashboard_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// await repeats a request until its reply has all the pieces, and returns that reply.
func await(t testing.TB, handler http.Handler, route string, pieces ...string) (reply string) {
	t.Helper()
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		_, reply = send(handler, route, "")
		if !slices.ContainsFunc(pieces, func(piece string) bool { return !strings.Contains(reply, piece) }) {
			return reply
		}
	}
	t.Fatalf("%s never had all of %q: %.4000s", route, pieces, reply)
	return ""
}

func TestAnHourOfTrafficWrapsRound(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve("rules: []", "--roles=limiter")
	var minutes atomic.Int64
	start := time.Now().UTC()
	now := func() time.Time { return start.Add(time.Duration(minutes.Load()) * time.Minute) }
	board, mux := dashboard.New(t.Context(), dashboard.Config{NATS: d.Conn, Loopback: true}), http.NewServeMux()
	board.SetClock(now)
	board.Mount(mux)

	// Each stretch of 40 minutes has its own rate. The hour holds the latest, and half of the one before.
	for i, step := range []struct{ checks, wantInHour int }{{0, 0}, {200, 200}, {40, 140}, {0, 20}, {6, 6}} {
		d.Check(step.checks, subjects.Check{Resource: "a", Service: "api"})
		minutes.Store(int64(40 * i))
		reply := await(t, mux, "GET /api/state?span=1h", `"until":"`+now().Format(time.RFC3339Nano))
		var state struct {
			Traffic struct {
				Services []struct {
					Total   struct{ Allowed float64 }
					Allowed []float64
				}
			}
		}
		testenv.Must(t, json.Unmarshal([]byte(reply), &state))
		total, points := 0.0, 0
		for _, service := range state.Traffic.Services {
			total, points = service.Total.Allowed, len(service.Allowed)
		}
		if int(math.Round(total)) != step.wantInHour || points != min(100*i, 150) {
			t.Errorf("after %d minutes: %v checks in %d points, want %d", 40*i, total, points, step.wantInHour)
		}
	}
}

func TestAnyOfTenThousandTenantsIsFoundAndRepliesStaySmall(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	var policy strings.Builder
	policy.WriteString("tiers: {pro: {multiplier: 2}}\nrules: [{name: calls, per: [tenant], limit: 10/day}]\ntenants:\n")
	for i := range 10_000 {
		fmt.Fprintf(&policy, "  t%d: {tier: pro}\n", i)
	}
	d.Serve(policy.String(), "--roles=limiter")
	const changes = 320 // They take three pages.
	for i := range changes {
		dashboardtest.Call[overrides.Change](d, admin.SetTier.Subject, overrides.Setting{Tenant: fmt.Sprint("t", i), Tier: "default"})
	}
	handler := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true})
	for route, pieces := range map[string][]string{
		"GET /api/state":        {fmt.Sprint(`"total":`, changes)},
		"GET /api/policy":       {`"tenant_count":10000`},
		"GET /api/find?q=t9999": {`"plan":{"tier":"pro"}`, `"limit":20`},
		"GET /api/find?q=t0":    {`"tenant":"t0","tier":"default"`, `"limit":10`},
	} {
		if reply := await(t, handler, route, pieces...); len(reply) > 20_000 {
			t.Errorf("%s has %d bytes", route, len(reply))
		}
	}
}

func TestADeniedRequestIsNamedAndNotRepeated(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t, func(options *server.Options) {
		options.NoAuthUser = "roles"
		options.Users = []*server.User{{Username: "roles"}, {Username: "dashboard", Password: "x", Permissions: &server.Permissions{
			Publish: &server.SubjectPermission{Allow: []string{
				"ratelimit.v1.admin.status", "ratelimit.v1.admin.policy", "ratelimit.v1.admin.explain", "ratelimit.v1.admin.*.list",
				"ratelimit.v1.admin.alerts.status", "ratelimit.v1.admin.webhook.queues", "ratelimit.v1.admin.webhook.dead",
			}},
		}}}
	})
	d.Serve("extends: platform")
	var logged atomic.Int64
	nc, err := nats.Connect(d.NATS.URL, nats.UserInfo("dashboard", "x"), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) { logged.Add(1) }))
	testenv.Must(t, err)
	t.Cleanup(nc.Close)
	handler := mount(t, dashboard.Config{NATS: nc, Loopback: true})

	if state := await(t, handler, "GET /api/state", `"role":"limiter"`, `"letters":[]`, `"firing":[]`); strings.Contains(state, "not_allowed") || logged.Load() > 0 {
		t.Errorf("the front page was denied something: %s", state)
	}
	const denied = ` could not be searched: NATS does not let this process publish on ratelimit.v1.`
	for _, name := range []string{"a", "b", "c"} {
		await(t, handler, "GET /api/find?q="+name, `Recent hits`+denied+"admin.audit.search", `Webhook ids`+denied+"admin.webhook.find")
	}
	// A denial ends its request first, and is logged after that.
	testenv.Eventually(t, "the denials in the log", func() bool { return logged.Load() >= 2 })
	if logged.Load() != 2 {
		t.Errorf("two subjects were denied, and %d errors logged", logged.Load())
	}
}

func TestADashboardThatNobodyHasOpenedLogsNoDenial(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t, func(options *server.Options) {
		options.NoAuthUser = "audit"
		options.Users = []*server.User{{Username: "audit", Permissions: &server.Permissions{Publish: &server.SubjectPermission{Deny: []string{">"}}}}}
	})
	for eager, wantSent := range map[bool]uint64{false: 0, true: 1} {
		var logged atomic.Int64
		nc, err := nats.Connect(d.NATS.URL, nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) { logged.Add(1) }))
		testenv.Must(t, err)
		t.Cleanup(nc.Close)
		board, mux := dashboard.New(t.Context(), dashboard.Config{NATS: nc, Loopback: true}), http.NewServeMux()
		board.Mount(mux)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		board.Record(ctx, eager)
		if cancel(); logged.Load() > 0 || nc.Stats().OutMsgs != wantSent {
			t.Errorf("eager %v: it sent %d requests, and logged %d errors", eager, nc.Stats().OutMsgs, logged.Load())
		}
		await(t, mux, "GET /api/state", `"name":"not_allowed"`)
	}
}

func TestATenantsWaitInASharedQueueIncludesThoseAheadOfIt(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve("outbound: {allow_networks: [127.0.0.1], queues: {shared: {rate: 1/hour, per: []}}}", "--roles=outbound")
	receiver := d.Receiver(http.StatusOK, "")
	backlog := func(tenant string) admin.Queues {
		return dashboardtest.Call[admin.Queues](d, admin.ListQueues.Subject, admin.QueuesRequest{Filter: admin.Filter{Tenant: tenant}})
	}
	d.Send(19, subjects.Webhook{Tenant: "big", Queue: "shared", URL: receiver})
	testenv.Eventually(t, "the first to leave", func() bool { return backlog("big").Total.Pending == 18 })
	d.Send(1, subjects.Webhook{Tenant: "small", Queue: "shared", URL: receiver})
	d.Send(5, subjects.Webhook{Tenant: "later", Queue: "shared", URL: receiver})
	if got := backlog("small").Buckets[0]; got.Ahead != 18 || got.DrainMS != (19*time.Hour).Milliseconds() {
		t.Errorf("got %+v", got)
	}
}
