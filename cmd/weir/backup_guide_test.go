package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func TestTheBackupGuideRestoresAllThatWasStored(t *testing.T) {
	t.Parallel()
	guide, err := os.ReadFile("../../docs/guides/back-up.md")
	testenv.Must(t, err)
	commands := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(guide), -1)
	backUp, restore := commands[0][1], commands[1][1]

	for _, store := range []string{"memory", "a new Redis each time"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			dir, clock := t.TempDir(), new(testenv.Clock)
			policyFile := filepath.Join(dir, "policy.yaml")
			testenv.Must(t, os.WriteFile(policyFile, []byte(`
tiers: {pro: {}}
rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: {default: 10/month, pro: 100/month}, meter: true}]
outbound: {queues: {webhooks: {rate: 0/minute, per: [tenant]}}}`), 0o600))
			shell := func(command string) {
				sh := exec.CommandContext(t.Context(), "sh", "-c", command)
				sh.Dir = dir
				if output, err := sh.CombinedOutput(); err != nil {
					t.Fatalf("%s: %v\n%s", command, err, output)
				}
			}
			// Weir runs for as long as the subtest does.
			running := func(name string, use func(t *testing.T, ask func(string) outcome)) {
				t.Run(name, func(t *testing.T) {
					flags := []string{"--policy", policyFile, "--data", filepath.Join(dir, "weir-data"), "--secrets-key", "a key that is only for tests"}
					if store != "memory" {
						flags = append(flags, "--redis", testenv.StartRedis(t).URL, "--store-timeout=10s")
					}
					url := serve(t, app.Host{Now: clock.Now}, flags...).NATS
					use(t, func(command string) outcome { return weir(t, append(strings.Fields(command), "--nats", url)...) })
				})
			}

			var secret string
			running("before the backup", func(t *testing.T, ask func(string) outcome) {
				ask("tier set acme pro").expect(t, 0)
				ask("check search --tenant acme --cost 60").expect(t, 0, "40 of 100")
				ask("webhook send https://hooks.example/in --tenant acme --id waiting --body x").expect(t, 0)
				secret = regexp.MustCompile(`whsec_\S{20,}`).FindString(ask("webhook secret acme").out)
			})
			shell(backUp)
			running("after the backup", func(t *testing.T, ask func(string) outcome) {
				ask("block --tenant acme").expect(t, 0)
			})
			shell(restore)
			running("restored", func(t *testing.T, ask func(string) outcome) {
				for command, want := range map[string]string{
					"check search --tenant acme --cost 0": "40 of 100", "usage report --month " + clock.Now().Format("2006-01"): " 60\n",
					"webhook status waiting": "pending", "audit --action admin": "tier.set",
				} {
					testenv.Eventually(t, command+" to print "+want, func() bool { return strings.Contains(ask(command).out, want) })
				}
				if got := ask("webhook secret acme").out; secret == "" || !strings.Contains(got, secret) {
					t.Errorf("the secret was %q, and is %q", secret, got)
				}
			})
		})
	}
}
