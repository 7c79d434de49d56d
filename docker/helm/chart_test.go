// Package helm_test checks as much of the chart as can be checked without a cluster.
package helm_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

// object holds the parts of a manifest that these tests read.
type object struct {
	Kind     string
	Metadata struct{ Name string }
	Data     map[string]string
	Spec     struct {
		Template struct{ Spec pod }
		Groups   json.RawMessage
	}
}

type pod struct {
	Containers []struct {
		Args                          []string
		Env                           []struct{ Name, Value string }
		VolumeMounts                  []struct{ Name, MountPath string }
		LivenessProbe, ReadinessProbe probe
		Ports                         []port
		Lifecycle                     struct {
			PreStop struct{ Sleep struct{ Seconds int } }
		}
	}
	Volumes []volume

	TerminationGracePeriodSeconds int
}

type port struct {
	Name          string
	ContainerPort int
}

type probe struct {
	HTTPGet   *struct{ Path, Port, Scheme string }
	TCPSocket *struct{ Port string }
}

type volume struct {
	Name      string
	ConfigMap struct{ Name string }
	Secret    struct{ SecretName string }
	Projected struct {
		Sources []struct {
			Secret struct {
				Name  string
				Items []struct{ Key, Path string }
			}
		}
	}
}

func run(t *testing.T, input []byte, program string, args ...string) []byte {
	t.Helper()
	var stderr strings.Builder
	command := exec.Command(program, args...)
	command.Stdin, command.Stderr = bytes.NewReader(input), &stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s%s", program, args, err, output, &stderr)
	}
	return output
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	testenv.Must(t, err)
	return string(text)
}

func write(t *testing.T, path, text string) string {
	t.Helper()
	testenv.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// render lints the chart, renders it and decodes it strictly. It returns the objects by kind and name.
func render(t *testing.T, values ...string) map[string]object {
	t.Helper()
	helm := testenv.Program(t, "helm")
	run(t, nil, helm, append([]string{"lint", "--strict", "weir"}, values...)...)
	manifests := run(t, nil, helm, append([]string{"template", "weir", "./weir"}, values...)...)
	var objects []object
	testenv.Must(t, json.Unmarshal(run(t, manifests, "go", "run", "-C", "strict", "."), &objects))
	named := map[string]object{}
	for _, o := range objects {
		named[o.Kind+"/"+o.Metadata.Name] = o
	}
	return named
}

var addresses = []string{"--set", "nats.url=nats://nats:4222,redis.url=redis://redis:6379"}

func TestValuesChooseTheObjects(t *testing.T) {
	plain := render(t, addresses...)
	changed := render(t, append(addresses, "--values", write(t, filepath.Join(t.TempDir(), "values.yaml"), `
settings: {memory-counters: 1000000}
roles:
  broadcast: {replicas: 0}
  audit: {replicas: 2, secrets: {audit-mongo: {name: mongo, key: uri}, nats-creds: {name: nats, key: audit.creds}}}
`))...)
	for name, want := range map[string][2]bool{
		"Deployment/weir-broadcast":        {true, false},
		"Deployment/weir-gateway":          {false, false},
		"PersistentVolumeClaim/weir-audit": {true, false},
		"PodDisruptionBudget/weir-audit":   {false, true},
		"PodDisruptionBudget/weir-limiter": {true, true},
		"ServiceMonitor/weir":              {false, false},
	} {
		if got := [2]bool{plain[name].Kind != "", changed[name].Kind != ""}; got != want {
			t.Errorf("%s is there by default and after the changes: %v, want %v", name, got, want)
		}
	}
	env := changed["Deployment/weir-audit"].Spec.Template.Spec.Containers[0].Env
	for _, want := range []struct{ Name, Value string }{
		{"WEIR_MEMORY_COUNTERS", "1000000"}, {"WEIR_AUDIT_MONGO_FILE", "/secrets/audit-mongo"}, {"WEIR_NATS_CREDS", "/secrets/nats-creds"},
	} {
		if !slices.Contains(env, want) {
			t.Errorf("%v lacks %v", env, want)
		}
	}
}

func TestTheProxyRunsOnceItHasAnApp(t *testing.T) {
	for values, want := range map[string]bool{
		`settings: {upstream: "app:3000"}`:                                         true,
		`secrets: {upstream: {name: app, key: url}}`:                               true,
		`policy: "gateway: {routes: [{path: /a, upstream: app}, {path: /other}]}"`: true,
		`policy: "gateway: {routes: [{path: /a}]}"`:                                false,
		`policy: "gateway: {routes: }"`:                                            false,
	} {
		file := write(t, filepath.Join(t.TempDir(), "values.yaml"), values+"\nroles: {gateway: {replicas: 1}}")
		gateway := render(t, append(addresses, "--values", file)...)["Deployment/weir-gateway"].Spec.Template.Spec.Containers[0]
		listens := slices.Contains(gateway.Env, struct{ Name, Value string }{"WEIR_PROXY", ":8472"})
		if hasPort := slices.Contains(gateway.Ports, port{"proxy", 8472}); listens != want || hasPort != want {
			t.Errorf("%s: the proxy listens: %v, and has a port: %v", values, listens, hasPort)
		}
	}
}

func TestAStoppingGatewayServesUntilNothingIsSentToIt(t *testing.T) {
	const drainSeconds = 10
	gateway := render(t, "--values", "values.example.yaml")["Deployment/weir-gateway"].Spec.Template.Spec
	if wait := gateway.Containers[0].Lifecycle.PreStop.Sleep.Seconds; wait < 5 || gateway.TerminationGracePeriodSeconds <= wait+drainSeconds {
		t.Errorf("it is stopped after %d s, and killed after %d s", wait, gateway.TerminationGracePeriodSeconds)
	}
}

func TestWrongValuesAreRefused(t *testing.T) {
	helm := testenv.Program(t, "helm")
	for value, want := range map[string]string{
		"nats.url=":               "set nats.url",
		"redis.url=":              "set redis.url",
		"roles.audit.replicas=2":  "audit-mongo",
		"roles.limitr.replicas=2": "limitr",
		"secrets.redis.name=weir": "key",
	} {
		output, err := exec.Command(helm, slices.Concat([]string{"template", "./weir"}, addresses, []string{"--set", value})...).CombinedOutput()
		if err == nil || !strings.Contains(string(output), want) {
			t.Errorf("%s: %v, %.300s", value, err, output)
		}
	}
}

func TestTheStrictDecoderRefusesAMisspeltField(t *testing.T) {
	testenv.Program(t, "helm") // Without Helm, no other test would pay for compiling the decoder.
	command := exec.Command("go", "run", "-C", "strict", ".")
	command.Stdin = strings.NewReader("apiVersion: apps/v1\nkind: Deployment\nspec: {Replicas: 1}\n")
	if output, err := command.CombinedOutput(); err == nil || !strings.Contains(string(output), `unknown field "spec.Replicas"`) {
		t.Errorf("%v: %s", err, output)
	}
}

func TestTheRulesAreThoseOfTheComposeStack(t *testing.T) {
	if read(t, "weir/files/rules.yml") != read(t, "../prometheus/rules.yml") {
		t.Error("copy docker/prometheus/rules.yml to docker/helm/weir/files: a chart cannot read a file outside its folder")
	}
	groups := render(t, "--values", "values.example.yaml")["PrometheusRule/weir"].Spec.Groups
	file := write(t, filepath.Join(t.TempDir(), "rules.json"), `{"groups": `+string(groups)+`}`)
	run(t, nil, testenv.Program(t, "promtool"), "check", "rules", "--lint=none", file)
}
