package main

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func TestDoctorExitsOneOnlyForAFailureAndServeLogsTheSame(t *testing.T) {
	redis := testenv.StartRedis(t)
	data := filepath.Join(t.TempDir(), "data")
	weir(t, "doctor", "--redis", redis.URL, "--data", data, "--log-level=warn").expect(t, 0, "warning      Redis persistence", "To mend: set appendonly yes")
	if _, err := os.Stat(data); err == nil {
		t.Error("the doctor made the data folder")
	}
	weir(t, "doctor", "--policy", secretFile(t, "rules: [{name: a, limt: 1/day}]")).expect(t, exitRefused, "failure      Policy", "limt")
	weir(t, "doctor", "--nats", testenv.FreeAddress(t), "--json").expect(t, exitRefused, `"failure"`, "connect to NATS")
	weir(t, "doctor", "--tls-cert=missing", "--tls-key=missing").expect(t, exitRefused, "TLS certificate")
	weir(t, "doctor", "--roles=limitr").expect(t, exitError, "limiter")

	testenv.Must(t, redis.Client.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
	weir(t, "doctor", "--redis", redis.URL).expect(t, exitRefused, "failure      Redis eviction")
	weir(t, "doctor", "--redis", redis.URL, "--roles=audit").expect(t, 0)
	core, logs := observer.New(zap.ErrorLevel)
	serve(t, app.Host{Logger: zap.New(core)}, "--redis", redis.URL, "--roles=limiter")
	testenv.Eventually(t, "the finding in the log", func() bool { return logs.FilterMessageSnippet("Redis eviction").Len() == 1 })
}

func TestDoctorTriesTheSecretsKey(t *testing.T) {
	t.Parallel()
	const right, wrong = "the right key for tests", "the wrong key for tests"
	// The doctor waits for two pings.
	url := testenv.StartNATS(t, func(o *server.Options) { o.PingInterval, o.MaxPingsOut = 100*time.Millisecond, 1000 }).URL
	doctor := func(flags ...string) outcome {
		return weir(t, append([]string{"doctor", "--nats", url, "--roles=outbound"}, flags...)...)
	}
	doctor("--secrets-key", wrong).expect(t, 0, "Signing secrets: none is stored yet")

	serve(t, app.Host{}, "--nats", url, "--roles=outbound", "--secrets-key", right)
	weir(t, "webhook", "secret", "slovan", "--nats", url).expect(t, 0)
	doctor("--secrets-key", wrong).expect(t, exitRefused, "failure      Signing secrets", "is not their key")
	doctor().expect(t, exitRefused, "--secrets-key is missing")
	doctor("--secrets-key", right).expect(t, 0, "Signing secrets: can be read")

	weir(t, "doctor", "--secrets-key=short").expect(t, exitRefused, "at least 16 characters")
	weir(t, "doctor", "--secrets-key", right).expect(t, 0, "not checked  Signing secrets")
}
