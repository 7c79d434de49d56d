package main

import (
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

var (
	// consoleStep matches a command, the variable that takes its output if there is one, and what it prints.
	consoleStep = regexp.MustCompile("(?m)^\\$ (?:(\\w+)=\\$\\((.+)\\)|(.+))\n((?:[^$`].*\n)*)")
	randomParts = regexp.MustCompile(`\b[0-9a-f]{16}\b|weir_sk_\w+`)
)

// sellersGuide returns the two parts of the guide to selling an API, each of which has a policy of its own.
func sellersGuide(t *testing.T) (keys, overage string) {
	t.Helper()
	page, err := os.ReadFile("../../docs/guides/sell-an-api.md")
	testenv.Must(t, err)
	keys, overage, found := strings.Cut(string(page), "## Add overage")
	if !found {
		t.Fatal("the guide has no section on overage")
	}
	return keys, overage
}

// withoutChance hides the ids of keys and their first characters, and the order that follows from them.
func withoutChance(output string) []string {
	return slices.Sorted(strings.Lines(randomParts.ReplaceAllString(output, "RANDOM")))
}

func TestTheGuideSellsAnUnchangedAppOnIssuedKeys(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "curl")
	page, _ := sellersGuide(t)
	dir, appAddress, proxy := t.TempDir(), testenv.FreeAddress(t), testenv.FreeAddress(t)
	_, appPort, _ := net.SplitHostPort(appAddress)
	guide := strings.NewReplacer(
		"127.0.0.1:3000", appAddress, ", 3000)", ", "+appPort+")", "127.0.0.1:8080", proxy, " :8080", " "+proxy,
		"127.0.0.1:8470", testenv.FreeAddress(t), "--policy ", "--policy "+dir+"/",
	).Replace(page)
	for _, file := range regexp.MustCompile("(?s)```\\w+\n# (\\S+)\n(.*?)```").FindAllStringSubmatch(guide, -1) {
		testenv.Must(t, os.WriteFile(filepath.Join(dir, file[1]), []byte(file[2]), 0o600))
	}
	testenv.Start(t, "python3", filepath.Join(dir, "app.py")).AwaitListening(t, appAddress)
	variables := map[string]string{"ADMIN_TOKEN": "a-long-and-random-token", "PATH": os.Getenv("PATH")}
	words := func(command string) []string {
		return strings.Fields(os.Expand(strings.ReplaceAll(command, `"`, ""), func(name string) string { return variables[name] }))
	}
	flags := words(regexp.MustCompile(`(?m)^weir serve (.*)`).FindStringSubmatch(guide)[1])
	url := serve(t, app.Host{Now: new(testenv.Clock).Now, Tick: 100 * time.Millisecond}, flags...).NATS

	run := func(command string) outcome {
		if strings.HasPrefix(command, "weir ") {
			return weir(t, append(words(command)[1:], "--nats", url)...)
		}
		shell := exec.CommandContext(t.Context(), "sh", "-c", command)
		for name, value := range variables { // No proxy of this machine's is to be used.
			shell.Env = append(shell.Env, name+"="+value)
		}
		out, err := shell.CombinedOutput()
		testenv.Must(t, err)
		return outcome{out: string(out)}
	}
	steps := consoleStep.FindAllStringSubmatch(guide, -1)
	for _, step := range steps {
		variable, command, want := step[1], step[2]+step[3], withoutChance(step[4])
		got := run(command)
		for begun := time.Now(); strings.Contains(command, "report") && !slices.Equal(withoutChance(got.out), want) && time.Since(begun) < testenv.Patience; {
			time.Sleep(50 * time.Millisecond)
			got = run(command)
		}
		if variable != "" {
			variables[variable], got.out = strings.TrimSpace(got.out), ""
		}
		if got.code != 0 || !slices.Equal(withoutChance(got.err+got.out), want) {
			t.Fatalf("%s printed:\n%s%s", command, got.err, got.out)
		}
	}
	if len(steps) < 15 {
		t.Fatalf("only %d commands were found", len(steps))
	}
	id := check.Fingerprint(check.KeyDigest(variables["KEY"]))
	testenv.Eventually(t, "the audit log to name the key", func() bool {
		log := weir(t, "audit", "--principal", "api_key:"+id, "--nats", url).out
		return strings.Count(log, "key=production") == 3 && strings.Contains(log, "key.create") && strings.Contains(log, "reason=leaked")
	})
}

func TestAKeyIsRegisteredListedAndUsedByCommand(t *testing.T) {
	t.Parallel()
	url := serve(t, app.Host{Now: new(testenv.Clock).Now}, "--roles=limiter,broadcast").NATS
	hash := check.KeyDigest("an old key")
	weir(t, "key", "create", "--nats", url).expect(t, exitError, "needs a tenant or a user")
	weir(t, "key", "create", "--tenant=acme", "--tier=premium", "--scopes=a,b", "--sha256", hash, "--nats", url).expect(t, 0, check.Fingerprint(hash))
	var listed admin.Keys
	testenv.Must(t, json.Unmarshal([]byte(weir(t, "key", "list", "--json", "--nats", url).out), &listed))
	if len(listed.Keys) != 1 || listed.Keys[0].Tier != "premium" || !slices.Equal(listed.Keys[0].Scopes, []string{"a", "b"}) {
		t.Errorf("listed %+v", listed)
	}
	weir(t, "check", "x", "--api-key=an old key", "--nats", url).expect(t, 0, "tenant-total")

	publisher, err := client.New(testenv.Connect(t, url), client.Config{})
	testenv.Must(t, err)
	broadcast := subjects.Broadcast{Check: subjects.Check{APIKey: hash}, Recipients: []string{"ada"}, Payload: []byte(`{}`)}
	if decision, err := publisher.Broadcast(t.Context(), broadcast); err != nil || decision.Recipients != 1 {
		t.Errorf("a broadcast with only the key got %+v, %v", decision, err)
	}
	weir(t, "key", "revoke", listed.Keys[0].ID, "--nats", url).expect(t, 0)
	weir(t, "check", "x", "--api-key=an old key", "--nats", url).expect(t, exitRefused, "invalid_key")
	for name, ask := range map[string]func() (subjects.Decision, error){
		"a broadcast": func() (subjects.Decision, error) { return publisher.Broadcast(t.Context(), broadcast) },
		"a wait": func() (subjects.Decision, error) {
			return publisher.Wait(t.Context(), subjects.Check{Resource: "x", APIKey: hash})
		},
	} {
		if decision, err := ask(); err != nil || decision.Reason != subjects.InvalidKey {
			t.Errorf("%s with a revoked key got %+v, %v", name, decision, err)
		}
	}
}
