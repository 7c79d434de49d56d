package release

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/testenv"
)

// released returns the path of the file in SHA256SUMS whose name has the ending, and checks its sum.
func released(t *testing.T, ending string) string {
	folder := os.Getenv("WEIR_TEST_DIST")
	if folder == "" {
		t.Skip("run make test-dist")
	}
	for line := range strings.Lines(read(t, filepath.Join(folder, "SHA256SUMS"))) {
		if sum, name, _ := strings.Cut(strings.TrimSpace(line), "  "); strings.HasSuffix(name, ending) {
			path := filepath.Join(folder, name)
			if actual := fmt.Sprintf("%x", sha256.Sum256([]byte(read(t, path)))); actual != sum {
				t.Fatalf("%s has the sum %s, not %s", name, actual, sum)
			}
			return path
		}
	}
	t.Fatalf("SHA256SUMS lists no *%s", ending)
	return ""
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	testenv.Must(t, err)
	return string(text)
}

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	command := exec.CommandContext(t.Context(), program, args...)
	command.Dir = dir
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, args, err, output)
	}
	return string(output)
}

func TestTheArchivePassesTheDoctorAndServesOverTLSWithSecretsFromFiles(t *testing.T) {
	platform := "-" + runtime.GOOS + "-" + runtime.GOARCH
	archive, dir := released(t, platform+".tar.gz"), t.TempDir()
	run(t, dir, "tar", "-x", "-z", "-f", archive)
	name := strings.TrimSuffix(filepath.Base(archive), ".tar.gz")
	program := filepath.Join(dir, name, "weir")
	version := strings.TrimSuffix(strings.TrimPrefix(name, "weir-"), platform)
	if printed := run(t, dir, program, "version"); !strings.HasPrefix(printed, "weir "+version+",") {
		t.Errorf("%s says that it is %s", name, printed)
	}

	nats := testenv.StartNATS(t, func(o *server.Options) {
		o.Username, o.Password, o.PingInterval, o.JetStreamMaxStore = "weir", "hunter2-nats", broker.PingInterval, 2<<30
	})
	redis := testenv.StartRedis(t, "--requirepass", "hunter2-redis", "--appendonly", "yes")
	certificate, dashboard, gateway := testenv.NewCertificate(t), testenv.FreeAddress(t), testenv.FreeAddress(t)
	environment := []string{"-i"}
	for flag, secret := range map[string]string{
		"NATS_PASSWORD": "hunter2-nats", "REDIS": "redis://:hunter2-redis@" + redis.Address, "GATEWAY_TOKEN": "hunter2-gateway",
		"DASHBOARD_TOKEN": "hunter2-dashboard", "JWT_SECRET": strings.Repeat("hunter2", 6), "SECRETS_KEY": strings.Repeat("hunter2", 6) + "A=",
	} {
		file := filepath.Join(dir, flag)
		testenv.Must(t, os.WriteFile(file, []byte(secret+"\n"), 0o600))
		environment = append(environment, "WEIR_"+flag+"_FILE="+file)
	}
	command := func(name string) []string {
		return slices.Concat(environment, []string{
			program, name, "--nats", nats.URL, "--nats-user=weir", "--storage=2GiB", "--store-timeout=30s", "--http", dashboard,
			"--gateway", gateway, "--tls-cert", certificate.File, "--tls-key", certificate.KeyFile,
		})
	}

	findings := run(t, dir, "env", command("doctor")...)
	t.Log("the doctor says:\n" + findings)
	if regexp.MustCompile(`(?m)^(warning|failure)`).MatchString(findings) {
		t.Error("the doctor is not content")
	}
	weir := testenv.Start(t, "env", command("serve")...)
	testenv.Eventually(t, "Weir to start", func() bool { return strings.Contains(weir.Output(), "Weir is running") })

	client := http.Client{Transport: &http.Transport{TLSClientConfig: certificate.TLS}}
	const check = `{"resource": "mcp.tool.send_message", "user": "ada", "tenant": "slovan", "cost": 60}`
	for _, step := range []struct {
		method, url, token string
		status             int
		reply              string
	}{
		{http.MethodPost, gateway + "/v1/check", "wrong", http.StatusUnauthorized, ""},
		{http.MethodPost, gateway + "/v1/check", "hunter2-gateway", http.StatusOK, `"allowed":true`},
		{http.MethodPost, gateway + "/v1/check", "hunter2-gateway", http.StatusOK, `"allowed":false`},
		{http.MethodGet, dashboard + "/api/state", "wrong", http.StatusUnauthorized, ""},
		{http.MethodGet, dashboard + "/api/state", "hunter2-dashboard", http.StatusOK, ""},
	} {
		request, err := http.NewRequestWithContext(t.Context(), step.method, "https://"+step.url, strings.NewReader(check))
		testenv.Must(t, err)
		request.Header.Set("Authorization", "Bearer "+step.token)
		response, err := client.Do(request)
		testenv.Must(t, err)
		reply, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if response.StatusCode != step.status || !strings.Contains(string(reply), step.reply) || strings.Contains(string(reply), `"degraded":true`) {
			t.Errorf("%+v got %s %s", step, response.Status, reply)
		}
	}
	if strings.Contains(findings+weir.Output(), "hunter2") {
		t.Error("a secret was printed")
	}
}

func TestTheManualsInstallLineForTypeScriptGivesNoWarning(t *testing.T) {
	tarball, dir := released(t, ".tgz"), t.TempDir()
	line := regexp.MustCompile(`(?m)^npm install .*`).FindString(read(t, "../../../docs/clients.md"))
	words := strings.Fields(strings.Replace(line, "path/to/"+filepath.Base(tarball), tarball, 1))
	testenv.Must(t, os.WriteFile(filepath.Join(dir, "package.json"), []byte("{}"), 0o600))
	output := run(t, dir, words[0], append(words[1:], "--no-audit")...)
	output += run(t, dir, "node", "--input-type=module", "--eval", `import "weir-client"; import "@nats-io/transport-node";`)
	if strings.Contains(strings.ToLower(output), "warn") {
		t.Errorf("%s:\n%s", line, output)
	}
}
