package main

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func TestACooldownIsListedExplainedAuditedAndLifted(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "policy.yaml")
	const policy = "rules: [{name: search, per: [principal], limit: 1/minute, algorithm: fixed_window, cooldown: {after: 2, for: 5m}}]"
	testenv.Must(t, os.WriteFile(file, []byte(policy), 0o600))
	var clock testenv.Clock
	nats := "--nats=" + serve(t, app.Host{Now: clock.Now}, "--policy", file, "--roles=limiter,audit").NATS
	weir(t, "cooldown", "list", nats).expect(t, 0, "No cooldown is in force.")
	for range 4 {
		weir(t, "check", "search", "--user=bot", nats)
		clock.Advance(time.Second)
	}
	listed := weir(t, "cooldown", "list", nats)
	listed.expect(t, 0, "user:bot")
	weir(t, "policy", "explain", "search", "--user=bot", "--live", nats).expect(t, 0, "in a cooldown until")
	counter := regexp.MustCompile(`search:\S+`).FindString(listed.out)
	weir(t, "cooldown", "lift", counter, "--reason=mended", nats).expect(t, 0, "Lifted the cooldown of user:bot under search")
	weir(t, "cooldown", "lift", counter, nats).expect(t, exitError, "no cooldown is in force")
	testenv.Eventually(t, "the audit record", func() bool {
		found := weir(t, "audit", "--action=cooldown", "--since", testenv.Epoch.Format(time.DateOnly), "--until", clock.Now().Format(time.RFC3339), nats)
		return regexp.MustCompile(`step 1, for 5m`).MatchString(found.out)
	})
}
