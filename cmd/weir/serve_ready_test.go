package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

// awaitReadiness waits until the URL answers with the status, and with every piece in its body.
func awaitReadiness(t *testing.T, url string, wantStatus int, pieces ...string) {
	t.Helper()
	var last string
	defer func() {
		if t.Failed() {
			t.Log("the last answer was: ", last)
		}
	}()
	testenv.Eventually(t, fmt.Sprint(url, " to answer ", wantStatus, pieces), func() bool {
		response, err := http.Get(url)
		if err != nil {
			return false
		}
		defer response.Body.Close()
		body, err := io.ReadAll(response.Body)
		last = string(body)
		lacks := func(piece string) bool { return !strings.Contains(last, piece) }
		return err == nil && response.StatusCode == wantStatus && !slices.ContainsFunc(pieces, lacks)
	})
}

// serveInBackground starts the service without waiting for its roles, and returns its HTTP URL.
func serveInBackground(t *testing.T, flags ...string) string {
	address := testenv.FreeAddress(t)
	var command serveCommand
	_, err := kong.Must(&command).Parse(append([]string{"--http", address}, flags...))
	testenv.Must(t, err)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		ready()
		return app.Run(ctx, command.Config, app.Host{Logger: zap.NewNop(), Out: io.Discard})
	})
	return "http://" + address
}

// startNATSWithAccount starts a server whose one account has these further settings, and returns the
// flags with which Weir uses it.
func startNATSWithAccount(t *testing.T, jetStream, permissions string) []string {
	file := filepath.Join(t.TempDir(), "nats.conf")
	text := fmt.Sprintf(`accounts: {weir: {jetstream: {%s}, users: [{user: weir, password: pw, permissions: {%s}}]}}`, jetStream, permissions)
	testenv.Must(t, os.WriteFile(file, []byte(text), 0o600))
	nats := testenv.StartNATS(t, func(o *server.Options) { testenv.Must(t, o.ProcessConfigFile(file)) })
	return []string{"--nats", nats.URL, "--nats-user=weir", "--nats-password=pw"}
}

func TestEveryRoleStartsInAnAccountThatRequiresBounds(t *testing.T) {
	t.Parallel()
	service := serve(t, app.Host{}, startNATSWithAccount(t, "max_bytes_required: true", "")...)
	awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
}

func TestReadyNamesWhatAStartingRoleWaitsFor(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ jetStream, permissions, want string }{
		"too little storage":       {"max_file: 1MB", "", " bytes ("},
		"too low a limit a stream": {"disk_max_stream_bytes: 1MB", "", " bytes ("},
		"a missing permission":     {"max_file: -1", `publish: {deny: "$JS.API.STREAM.CREATE.*"}`, `"$JS.API.STREAM.CREATE.`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			url := serveInBackground(t, append(startNATSWithAccount(t, c.jetStream, c.permissions), "--roles=limiter")...)
			awaitReadiness(t, url+"/ready", http.StatusServiceUnavailable, "limiter: starting: ", c.want)
			awaitReadiness(t, url+"/metrics", http.StatusOK, "weir_ready 0", `weir_role_ready{role="limiter"} 0`)
		})
	}
}

func TestReadyFollowsTheLinkToNATS(t *testing.T) {
	t.Parallel()
	link := testenv.StartLink(t, testenv.StartNATS(t).Address)
	service := serve(t, app.Host{}, "--nats", link.Address, "--roles=limiter")
	awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
	link.Stall()
	awaitReadiness(t, service.HTTP+"/ready", http.StatusServiceUnavailable, "limiter: NATS does not answer")
	awaitReadiness(t, service.HTTP+"/health", http.StatusOK)
	link.Resume()
	awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
}

func TestRolesAreNotReadyWhileAnOutsideJetStreamIsStopped(t *testing.T) {
	t.Parallel()
	nats := testenv.StartNATS(t)
	service := serve(t, app.Host{}, "--nats", nats.URL)
	nats.StopJetStream()
	awaitReadiness(t, service.HTTP+"/ready", http.StatusServiceUnavailable, "audit: ", "alerts: ", "outbound: ", "broadcast: ")
	awaitReadiness(t, service.HTTP+"/ready?role=limiter", http.StatusOK)
	nats.Stop()
	nats.Start()
	awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
}

func TestWithoutRedisTheServiceIsReadyAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	nats := testenv.StartNATS(t, func(o *server.Options) { o.Username, o.Password = "weir", "hunter/2" })
	var banner bytes.Buffer
	service := serve(t, app.Host{Out: &banner}, "--roles=limiter",
		"--nats", "nats://weir:hunter%2F2@"+nats.Address, "--redis", "redis://:hunter%2F3@"+testenv.FreeAddress(t))
	if text := banner.String(); strings.Contains(text, "hunter") || !strings.Contains(text, nats.URL) {
		t.Errorf("the banner is:\n%s", text)
	}
	testenv.Eventually(t, "Redis to be reported down", func() bool {
		weir(t, "check", "r", "--user=ada", "--nats", service.NATS).expect(t, 0, "allowed")
		metrics := fetch(t, service.HTTP+"/metrics")
		return strings.Contains(metrics, "\nweir_store_up 0")
	})
	awaitReadiness(t, service.HTTP+"/ready", http.StatusOK)
}
