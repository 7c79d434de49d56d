// Package docker_test checks as much of this folder as can be checked without a container engine.
package docker_test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func run(t *testing.T, program string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	command := exec.Command(program, args...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", program, args, err, output, &stderr)
	}
	return output
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	testenv.Must(t, err)
	return text
}

type container struct {
	Command     []string
	Environment map[string]*string
	Volumes     []struct{ Type, Source string }
}

// compose resolves compose.yaml with fresh secrets and any other lines of .env, in a copy of this folder.
func compose(t *testing.T, env ...string) map[string]container {
	t.Helper()
	program, dir := testenv.Program(t, "docker-compose"), t.TempDir()
	testenv.Must(t, os.CopyFS(dir, os.DirFS(".")))
	testenv.Must(t, os.WriteFile(filepath.Join(dir, ".env"), []byte(strings.Join(env, "\n")), 0o600))
	run(t, filepath.Join(dir, "make-env"))
	var project struct{ Services map[string]container }
	resolved := run(t, program, "--file", filepath.Join(dir, "compose.yaml"), "--profile", "commands", "config", "--format", "json")
	testenv.Must(t, json.Unmarshal(resolved, &project))
	return project.Services
}

func TestComposeMountsWhatExistsAndPrometheusScrapesEveryWeir(t *testing.T) {
	scraped := string(read(t, "prometheus/prometheus.yml"))
	for name, service := range compose(t) {
		for _, volume := range service.Volumes {
			if _, err := os.Stat(volume.Source); volume.Type == "bind" && err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
		if roles := service.Environment["WEIR_ROLES"]; roles != nil && !strings.Contains(scraped, `"`+name+`:8480"`) {
			t.Errorf("%s is not scraped", name)
		}
	}
}

func TestComposeRunsTheProxyForOneAppOrForTheRoutesOwn(t *testing.T) {
	for env, want := range map[string]string{"": "", "WEIR_UPSTREAM=app:3000": "0.0.0.0:8472", "WEIR_PROXY=:8472": ":8472"} {
		if got := *compose(t, env)["gateway"].Environment["WEIR_PROXY"]; got != want {
			t.Errorf("with %q, the proxy is on %q", env, got)
		}
	}
}

func TestMakeEnvAddsOnlyTheSecretsThatAreMissing(t *testing.T) {
	dir := t.TempDir()
	testenv.Must(t, os.CopyFS(dir, os.DirFS(".")))
	testenv.Must(t, os.WriteFile(filepath.Join(dir, ".env"), []byte("REDIS_PASSWORD=kept"), 0o600))
	run(t, filepath.Join(dir, "make-env"))
	env := string(read(t, filepath.Join(dir, ".env")))
	if !strings.HasPrefix(env, "REDIS_PASSWORD=kept\n") || strings.Count(env, "REDIS_PASSWORD") != 1 || !strings.Contains(env, "\nGATEWAY_TOKEN=w") {
		t.Errorf(".env is:\n%s", env)
	}
}

func TestPrometheusFiles(t *testing.T) {
	promtool := testenv.Program(t, "promtool")
	run(t, promtool, "check", "config", "prometheus/prometheus.yml")
	run(t, promtool, "test", "rules", "prometheus/rules_test.yml")
}

func grafanaQueries(t *testing.T) []string {
	t.Helper()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	testenv.Must(t, json.Unmarshal(read(t, "grafana/dashboards/weir.json"), &dashboard))
	var queries []string
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	if len(queries) == 0 || slices.Contains(queries, "") {
		t.Fatalf("the dashboard's queries are %q", queries)
	}
	return queries
}

func TestGrafanaQueriesArePromQL(t *testing.T) {
	var rules []map[string]string
	for _, query := range grafanaQueries(t) {
		rules = append(rules, map[string]string{"record": "panel", "expr": query})
	}
	text, err := json.Marshal(map[string]any{"groups": []any{map[string]any{"name": "grafana", "rules": rules}}})
	testenv.Must(t, err)
	file := filepath.Join(t.TempDir(), "rules.json")
	testenv.Must(t, os.WriteFile(file, text, 0o600))
	run(t, testenv.Program(t, "promtool"), "check", "rules", "--lint=none", file)
}
