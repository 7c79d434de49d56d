package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestTheFlagsOfACallReachItsRules(t *testing.T) {
	t.Parallel()
	run := startLimiter(t, "--policy", policyFile(t, `
tiers: {pro: {multiplier: 5}}
rules:
  - {name: place, match: {intent: tidy}, per: [node, service, resource], limit: 20/day}
  - {name: caller, per: [principal], limit: 100/day}
  - {name: open, per: [node], algorithm: concurrency, limit: 3}`))
	const place = " --node n1 --service files"
	run("check upload --cost 20 --intent tidy"+place).expect(t, 0, "0 of 20 left under place")
	run("check upload"+place).expect(t, 0, "no rule counts it")
	run("reset --rule place --resource other"+place).expect(t, 0)
	run("check upload --intent tidy"+place).expect(t, exitRefused)
	run("reset --rule place --resource upload"+place).expect(t, 0)
	run("check upload --intent tidy"+place).expect(t, 0, "19 of 20 left")
	run("policy explain upload --live --lease --node n1").expect(t, 0, "open  3  per [node]")

	digest := check.KeyDigest("an existing key")
	run("key create --user ada --name laptop --tier pro --sha256 "+digest).expect(t, 0, "Registered")
	run("key list").expect(t, 0, "laptop")
	run("check upload --api-key "+digest).expect(t, 0, "499 of 500 left under caller")
}

func TestASimulationIsComparedAgainstAPolicy(t *testing.T) {
	t.Parallel()
	traffic := saveFile(t, t.TempDir(), "traffic.jsonl", strings.Repeat(`{"time":"2027-01-04T09:30:00Z","check":{"resource":"r","user":"ada"}}`+"\n", 30))
	limitOf := func(limit int) string {
		return policyFile(t, fmt.Sprintf("rules: [{name: a, per: [user], limit: %d/day}]", limit))
	}
	weir(t, "simulate", traffic, "--policy", limitOf(20), "--against", limitOf(27)).
		expect(t, 0, "The current policy refuses 3. The draft newly refuses 7 calls of 1 caller")
}

func TestRedisIsReachedWithTheCertificatesThatAreNamed(t *testing.T) {
	t.Parallel()
	cert, port := testenv.NewCertificate(t), testenv.FreePort(t)
	redis := testenv.StartRedis(t, cert.RedisSettings(port)...)
	run := startLimiter(t, "--redis=rediss://127.0.0.1:"+port, "--store-timeout=30s", "--redis-ca", cert.File, "--redis-cert", cert.File, "--redis-key", cert.KeyFile)
	run("check r --tenant acme").expect(t, 0, "left under tenant-total")
	if len(redis.Lifetimes("[a-z]*")) == 0 {
		t.Error("Redis holds no counter")
	}
}

func TestEachTargetHasItsOwnLeastSeverityAndAlertsLinkToTheDashboard(t *testing.T) {
	t.Parallel()
	receiver := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(receiver.Close)
	service := serve(t, app.Host{}, "--roles=limiter,alerts", "--dashboard-url=https://ops.example/weir",
		"--policy", policyFile(t, "rules: [{name: closed, per: [], limit: 0/hour}]\nalerts: {token_hits: {above: 0}}"),
		"--pagerduty-key=key", "--pagerduty-url", receiver.URL, "--pagerduty-min-severity=low",
		"--slack-webhook", receiver.URL, "--slack-min-severity=medium", "--alertmanager", receiver.URL, "--alertmanager-min-severity=high")
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", service.NATS)...) }
	alertmanager := strings.TrimPrefix(receiver.URL, "http://") + `","outcome":"skipped"`
	on("alerts", "test", "--severity=low", "--json").expect(t, 0, `"pagerduty","outcome":"delivered"`, `"slack","outcome":"skipped"`, alertmanager)
	on("alerts", "test", "--severity=medium", "--json").expect(t, 0, `"slack","outcome":"delivered"`, alertmanager)

	alerts, err := testenv.Connect(t, service.NATS).SubscribeSync(subjects.Prefix + "alert.>")
	testenv.Must(t, err)
	on("check", "r", "--user=ada")
	var alert admin.Alert
	for alert.Subject != "user:ada" {
		msg, err := alerts.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		testenv.Must(t, json.Unmarshal(msg.Data, &alert))
	}
	if link := alert.Link; !strings.HasPrefix(link, "https://ops.example/weir/#/find/user") {
		t.Errorf("the alert links to %q", link)
	}
}

func TestAuditFilesAreKeptForTheDaysThatAreGiven(t *testing.T) {
	t.Parallel()
	data := t.TempDir()
	folder := filepath.Join(data, "audit")
	testenv.Must(t, os.Mkdir(folder, 0o700))
	old, recent := saveFile(t, folder, "2027-01-01.jsonl", ""), saveFile(t, folder, "2027-01-02.jsonl", "")
	run := func(service app.Addresses, args ...string) outcome {
		return weir(t, append(args, "--nats", service.NATS)...)
	}
	service := serve(t, app.Host{Now: new(testenv.Clock).Now}, "--roles=limiter,audit", "--data", data, "--audit-retention-days=2", "--sync-always")
	run(service, "block", "add", "--user=ada").expect(t, 0)
	testenv.Eventually(t, "the old file to go", func() bool { _, err := os.Stat(old); return err != nil })
	_, err := os.Stat(recent)
	testenv.Must(t, err)
}

func TestTheLogIsJSONOrText(t *testing.T) {
	t.Parallel()
	for flag, wantJSON := range map[string]bool{"--log-format=json": true, "--log-format=text": false} {
		var command serveCommand
		_, err := kong.Must(&command).Parse([]string{flag})
		testenv.Must(t, err)
		var log strings.Builder
		command.logger(terminal{err: &log}).Info("started")
		if !strings.Contains(log.String(), "started") || json.Valid([]byte(log.String())) != wantJSON {
			t.Errorf("%s logs %q", flag, &log)
		}
	}
}
