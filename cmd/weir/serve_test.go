package main

import (
	"crypto/tls"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func fetch(t *testing.T, url string) string {
	t.Helper()
	response, err := http.Get(url)
	testenv.Must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	testenv.Must(t, err)
	return string(text)
}

func TestTheProgramAsAProcess(t *testing.T) {
	t.Parallel()
	program := testenv.BuildWeir(t)
	start := func(t *testing.T, flags ...string) (service *testenv.Process, suggested []string) {
		service = testenv.Start(t, program, append([]string{"serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"}, flags...)...)
		try := regexp.MustCompile(`Try:\n  weir (.*)\n`)
		testenv.Eventually(t, "start-up", func() bool { return try.MatchString(service.Output()) })
		return service, strings.Fields(try.FindStringSubmatch(service.Output())[1])
	}

	for name, flags := range map[string]func() []string{
		"embedded": func() []string { return nil },
		"on Redis": func() []string { return []string{"--redis", testenv.StartRedis(t).URL, "--store-timeout=30s"} },
	} {
		t.Run("the suggested command ends in a refusal, "+name, func(t *testing.T) {
			// The window is a day long, so that all the checks fall within it even on a slow machine.
			service, suggested := start(t, append(flags(), "--policy", policyFile(t,
				"extends: platform\nrules: [{name: message-send, per: principal, limit: 60/day, algorithm: sliding_log}]"))...)
			weir(t, suggested...).expect(t, exitRefused, "60  allowed", "61  refused")
			service.Signal(syscall.SIGHUP)
			testenv.Eventually(t, "the reload", func() bool { return strings.Contains(service.Output(), "policy reloaded") })
			service.Signal(syscall.SIGTERM)
			if code := service.Wait(); code != 0 {
				t.Errorf("exit code %d", code)
			}
		})
	}

	for preset, wantDoubts := range map[string]bool{"bench": false, "simple": true} {
		t.Run("bench against the preset "+preset, func(t *testing.T) {
			_, suggested := start(t, "--preset", preset, "--roles=limiter")
			flags := append([]string{"bench", "--json", "--rounds=1", "--duration=100ms", "--in-flight=4"}, suggested[slices.Index(suggested, "--nats"):]...)
			output, err := exec.Command(program, flags...).Output()
			var report benchReport
			testenv.Must(t, json.Unmarshal(output, &report))
			if (err != nil) != wantDoubts || (len(report.Doubts) > 0) != wantDoubts || report.Echo.Checks == 0 || report.Weir.Checks == 0 {
				t.Errorf("%s, %v", output, err)
			}
		})
	}

	t.Run("a flood through the client is refused", func(t *testing.T) {
		_, suggested := start(t, "--roles=limiter", "--policy", policyFile(t, "rules: [{name: a, per: [principal], limit: 1/day, algorithm: sliding_log}]"))
		flags := []string{"bench", "--json", "--rounds=1", "--duration=200ms", "--in-flight=4", "--flood", "--client", "--identities=2"}
		output, _ := exec.Command(program, append(flags, suggested[slices.Index(suggested, "--nats"):]...)...).Output() // A slow machine has doubts.
		var report benchReport
		testenv.Must(t, json.Unmarshal(output, &report))
		if admitted := float64(report.Weir.Checks) * (1 - report.Weir.Refused - report.Weir.Degraded); report.Weir.Checks == 0 || admitted > 2.5 {
			t.Errorf("two identities got %s", output)
		}
	})
}

func TestAWrongReloadKeepsTheOldPolicy(t *testing.T) {
	t.Setenv("RATE_LIMIT_PER_MINUTE", "5")
	core, logs := observer.New(zap.WarnLevel)
	file := policyFile(t, "rules: [{name: a, per: [], limit: 20/hour}]")
	service := serve(t, app.Host{Logger: zap.New(core)}, "--policy", file, "--roles=limiter")
	limit := func() outcome { return weir(t, "check", "r", "--peek", "--nats", service.NATS) }
	if logs.FilterMessageSnippet("RATE_LIMIT_PER_MINUTE is set but unused").Len() != 1 {
		t.Error("no warning about the unused variable")
	}

	testenv.Must(t, os.WriteFile(file, []byte("rules: [{name: a, per: [], limit: 30/hours!}]"), 0o600))
	reloadErrors := func() *observer.ObservedLogs { return logs.FilterMessageSnippet("keeping the old policy") }
	testenv.Eventually(t, "the error to be logged", func() bool { return reloadErrors().Len() > 0 })
	limit().expect(t, 0, "of 20 left")
	if metrics := fetch(t, service.HTTP+"/metrics"); !strings.Contains(metrics, "weir_policy_valid 0") {
		t.Error("the metric does not show the wrong file")
	}

	testenv.Must(t, os.WriteFile(file, []byte("rules: [{name: a, per: [], limit: 40/hour}]"), 0o600))
	testenv.Eventually(t, "the new limit", func() bool { return strings.Contains(limit().out, "of 40 left") })
}

func TestWrongSettingsDoNotStartTheService(t *testing.T) {
	for want, flags := range map[string][]string{
		"line 2: rules: a":        {"--policy", policyFile(t, "rules:\n  - {name: a}")},
		`did you mean "simple"`:   {"--preset=simpel"},
		`did you mean "limiter"`:  {"--roles=limitr"},
		"do not go together":      {"--preset=simple", "--policy=x"},
		"needs a NATS cluster":    {"--replicas=3"},
		"none of single, cluster": {"--redis", testenv.FreeAddress(t), "--redis-mode=ring", "--roles=limiter"},
		"non-clustered":           {"--nats", testenv.StartNATS(t).URL, "--replicas=3", "--roles=limiter"},
	} {
		weir(t, append([]string{"serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir()}, flags...)...).expect(t, exitError, want)
	}
	weir(t, "serve", "--listen=:0", "--http=127.0.0.1:0", "--data", t.TempDir()).expect(t, exitError, "not a loopback address")
}

func TestAnOutsideNATSWithCredentials(t *testing.T) {
	t.Parallel()
	cert := testenv.NewCertificate(t)
	creds, operatorMode := testenv.NewCredentials(t)
	for name, c := range map[string]struct {
		configure func(*server.Options)
		flags     []string
	}{
		"token":    {func(o *server.Options) { o.Authorization = "secret" }, []string{"--nats-token=secret"}},
		"password": {func(o *server.Options) { o.Username, o.Password = "weir", "secret" }, []string{"--nats-user=weir", "--nats-password=secret"}},
		"creds":    {operatorMode, []string{"--nats-creds", creds}},
		"mutual TLS": {
			func(o *server.Options) {
				o.TLSConfig, o.TLSVerify, o.TLSTimeout = cert.TLS.Clone(), true, testenv.Patience.Seconds()
				o.TLSConfig.ClientAuth = tls.RequireAndVerifyClientCert
			},
			[]string{"--nats-ca", cert.File, "--nats-cert", cert.File, "--nats-key", cert.KeyFile},
		},
	} {
		t.Run(name, func(t *testing.T) {
			url := testenv.StartNATS(t, c.configure).URL
			serve(t, app.Host{}, append(c.flags, "--nats", url, "--roles=limiter")...)
			weir(t, append([]string{"check", "r", "--nats", url}, c.flags...)...).expect(t, 0, "allowed")
			weir(t, "check", "r", "--nats", url).expect(t, exitError, "connect to NATS")
		})
	}
}
