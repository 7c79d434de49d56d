package main

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

// startRoles runs some roles on an outside NATS, and returns the function that stops them cleanly.
func startRoles(t *testing.T, natsURL, roles string) (stop func()) {
	t.Helper()
	var command serveCommand
	_, err := kong.Must(&command).Parse([]string{"--http=127.0.0.1:0", "--data", t.TempDir(), "--nats", natsURL, "--roles", roles})
	testenv.Must(t, err)
	return testenv.Run(t, func(ctx context.Context, ready func()) error {
		return app.Run(ctx, command.Config, app.Host{Logger: zap.NewNop(), Out: io.Discard, Ready: func(app.Addresses) { ready() }})
	})
}

func awaitOutput(t *testing.T, piece string, command func() outcome) (last outcome) {
	t.Helper()
	testenv.Eventually(t, piece, func() bool {
		last = command()
		return strings.Contains(last.out, piece)
	})
	return last
}

func TestADeadProcessIsMissedAcrossARestartWithNoAlertsRole(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", server.URL)...) }
	replicas := func() outcome { return on("replicas") }
	replicas().expect(t, exitError, "alerts or limiter role")
	stop := startRoles(t, server.URL, "limiter")
	// A killed process sends heartbeats, and then nothing.
	testenv.Must(t, server.Connect().Publish(role.HeartbeatSubject, []byte(`{"role":"outbound","replica":"web-2-x","process":"web-2:41"}`)))
	awaitOutput(t, "web-2:41", replicas)
	stop()

	startRoles(t, server.URL, "limiter,audit")
	awaitOutput(t, "Problem: Process web-2:41", replicas).expect(t, 1)
	on("status").expect(t, 0, "memory up", "high  replica_silent  web-2:41\n", "No other process runs outbound. Restart it on host web-2,", "weir dismiss web-2:41\n")
	if status := on("status", "--json"); strings.Count(status.out, "\n") != 1 || !strings.Contains(status.err, "web-2:41") {
		t.Errorf("got %+v", status)
	}
	on("dismiss", "limiter").expect(t, exitError, "no silent or stopped process or role")
	on("dismiss", "web-2:41", "--by=eva", "--reason=moved").expect(t, 0, "Dismissed: outbound in web-2:41")
	if after := replicas().out; strings.Contains(after, "web-2") {
		t.Errorf("after the dismissal:\n%s", after)
	}
	awaitOutput(t, `alerts.dismiss detail="web-2:41 (replicas: 1)" by=eva reason=moved`, func() outcome { return on("audit") })
}

func TestTheLimiterAndTheAlertsRoleEachTellOfTheOthersStop(t *testing.T) {
	t.Parallel()
	server := testenv.StartNATS(t)
	status := func() outcome { return weir(t, "status", "--wait=100ms", "--nats", server.URL) }
	stopLimiter := startRoles(t, server.URL, "limiter")
	startRoles(t, server.URL, "alerts")()
	awaitOutput(t, "which runs alerts, was stopped", status)

	startRoles(t, server.URL, "alerts")
	stopLimiter()
	got := awaitOutput(t, "which runs limiter, was stopped", status)
	got.expect(t, exitError, "no limiter answers", "No other process runs limiter.")
	if strings.Contains(got.out, "weir serve") {
		t.Errorf("a command is offered that would start another limiter:\n%s", got.out)
	}
}

func TestWhileLimitersDifferEachAnswerSaysWhoseItIs(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve("rules: []", "--roles=limiter")
	d.Serve("extends: simple", "--roles=limiter")
	for _, command := range [][]string{{"policy", "show", "--live"}, {"policy", "explain", "a", "--live", "--attrs", "model=a"}} {
		testenv.Eventually(t, "a warning", func() bool {
			return strings.Contains(weir(t, append(command, "--nats", d.NATS.URL)...).err, "Another is in force in")
		})
	}
	weir(t, "status", "--nats", d.NATS.URL).expect(t, 0, "medium  policies_differ", "critical  limiters_split")
}
