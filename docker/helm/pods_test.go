package helm_test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weir/weir/internal/testenv"
)

// cluster does for a pod what Kubernetes would, except that its ports and folders are others.
type cluster struct {
	t       *testing.T
	program string
	objects map[string]object
	secrets map[string]map[string]string
	client  *http.Client
}

type runningPod struct {
	*testenv.Process
	spec pod
	// addresses holds the host and port that stands for each of the pod's named ports.
	addresses map[string]string
}

func (c *cluster) start(spec pod) runningPod {
	container, addresses := spec.Containers[0], map[string]string{}
	replacements := map[string]string{}
	for _, port := range container.Ports {
		addresses[port.Name] = testenv.FreeAddress(c.t)
		replacements[fmt.Sprint(":", port.ContainerPort)] = addresses[port.Name]
	}
	root := c.t.TempDir()
	for _, mount := range container.VolumeMounts {
		c.fill(filepath.Join(root, mount.MountPath), spec.Volumes[slices.IndexFunc(spec.Volumes, func(v volume) bool { return v.Name == mount.Name })])
	}
	command := []string{"-i"}
	for _, variable := range container.Env {
		value := variable.Value
		if address, isPort := replacements[value]; isPort {
			value = address
		} else if filepath.IsAbs(value) {
			value = filepath.Join(root, value)
		}
		command = append(command, variable.Name+"="+value)
	}
	process := testenv.Start(c.t, "env", slices.Concat(command, []string{c.program}, container.Args)...)
	c.t.Cleanup(func() {
		if made, _ := os.ReadDir(root); len(made) != len(container.VolumeMounts) {
			c.t.Errorf("a pod wrote outside its volumes: %v", made)
		}
	})
	return runningPod{process, spec, addresses}
}

func (c *cluster) fill(dir string, v volume) {
	testenv.Must(c.t, os.MkdirAll(dir, 0o700))
	for _, files := range []map[string]string{c.objects["ConfigMap/"+v.ConfigMap.Name].Data, c.secrets[v.Secret.SecretName]} {
		for name, text := range files {
			write(c.t, filepath.Join(dir, name), text)
		}
	}
	for _, source := range v.Projected.Sources {
		for _, item := range source.Secret.Items {
			write(c.t, filepath.Join(dir, item.Path), c.secrets[source.Secret.Name][item.Key])
		}
	}
}

func (c *cluster) passes(p runningPod, probe probe) bool {
	if probe.TCPSocket != nil {
		conn, err := net.Dial("tcp", p.addresses[probe.TCPSocket.Port])
		return err == nil && conn.Close() == nil
	}
	status, _ := c.request(http.MethodGet, strings.ToLower(probe.HTTPGet.Scheme)+"://"+p.addresses[probe.HTTPGet.Port]+probe.HTTPGet.Path, "")
	return status == http.StatusOK
}

func (c *cluster) request(method, url, body string) (status int, reply string) {
	request, err := http.NewRequestWithContext(c.t.Context(), method, url, strings.NewReader(body))
	testenv.Must(c.t, err)
	request.Header.Set("Authorization", "Bearer token")
	response, err := c.client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func TestEveryRoleRunsFromItsRenderedSettings(t *testing.T) {
	testenv.Program(t, "helm")
	configuration := regexp.MustCompile(`\$NATS_(\w+)_PASSWORD`).ReplaceAllStringFunc(read(t, "../nats.conf"), func(variable string) string {
		return "of-" + strings.ToLower(strings.Split(variable, "_")[1])
	})
	nats := testenv.StartNATS(t, func(o *server.Options) {
		o.StoreDir = ""
		testenv.Must(t, o.ProcessConfigFile(write(t, filepath.Join(t.TempDir(), "nats.conf"), configuration)))
		o.Port, o.StoreDir, o.JetStreamMaxStore = server.RANDOM_PORT, t.TempDir(), 2<<30
	})
	redis, certificate := testenv.StartRedis(t, "--requirepass", "secret"), testenv.NewCertificate(t)
	app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "the app") }))
	t.Cleanup(app.Close)
	policy := write(t, filepath.Join(t.TempDir(), "policy.yaml"),
		"extends: platform\nrules:\n  - {name: once, match: {resource: once}, per: [tenant], algorithm: fixed_window, limit: 1/month, meter: true}\n")

	c := &cluster{
		t: t, program: testenv.BuildWeir(t), client: &http.Client{Transport: &http.Transport{TLSClientConfig: certificate.TLS}},
		objects: render(t, "--values", "values.example.yaml", "--set-file", "policy="+policy,
			"--set", "nats.url="+nats.URL+",settings.store-timeout=30s,roles.gateway.settings.upstream="+app.URL),
		secrets: map[string]map[string]string{
			"weir":     {"redis-url": "redis://:secret@" + redis.Address, "dashboard-token": "token", "gateway-token": "token", "admin-token": "token", "nats-admin": "of-admin"},
			"weir-tls": {"tls.crt": read(t, certificate.File), "tls.key": read(t, certificate.KeyFile)},
		},
	}
	help := strings.Join(strings.Fields(string(run(t, nil, c.program, "serve", "--help"))), " ")
	c.expectFileFlagsKnown(help)
	pods := map[string]runningPod{}
	for role := range strings.SplitSeq(regexp.MustCompile(`Any of ([a-z, ]+)`).FindStringSubmatch(help)[1], ",") {
		role = strings.TrimSpace(role)
		deployment, rendered := c.objects["Deployment/weir-"+role]
		if !rendered {
			t.Fatalf("the chart does not run the role %s", role)
		}
		c.secrets["weir"]["nats-"+role] = "of-" + role
		pods[role] = c.start(deployment.Spec.Template.Spec)
	}
	pods["admin"] = c.start(c.objects["Deployment/weir-admin"].Spec.Template.Spec)
	for role, p := range pods {
		container := p.spec.Containers[0]
		testenv.Eventually(t, role+" to pass its probes", func() bool { return c.passes(p, container.LivenessProbe) && c.passes(p, container.ReadinessProbe) })
	}

	gateway := pods["gateway"].addresses
	c.expectReply("https://"+gateway["api"]+"/v1/check", `{"resource": "once", "tenant": "acme", "user": "ada"}`, `"allowed":true`)
	c.expectReply("https://"+gateway["api"]+"/v1/check", `{"resource": "once", "tenant": "acme", "user": "ada"}`, `"allowed":false`)
	c.expectReply("https://"+gateway["proxy"]+"/", "", "the app")
	c.expectReply("https://"+pods["admin"].addresses["admin"]+"/v1/admin/tier/set", `{"tenant": "acme", "tier": "premium"}`, `"since"`)
	c.expectReply("https://"+gateway["api"]+"/v1/admin/tier/list", "", "the admin API is off")
	operator := []string{"--nats", nats.URL, "--nats-user=operator", "--nats-password=of-operator", "--nats-inbox=_WEIR.operator"}
	for _, command := range []string{"audit", "usage report --from 2020-01-01 --to 2200-01-01"} {
		testenv.Eventually(t, "the tenant in weir "+command, func() bool {
			output, _ := exec.Command(c.program, append(strings.Fields(command), operator...)...).Output()
			return strings.Contains(string(output), "acme")
		})
	}
	for role, p := range pods {
		p.Signal(syscall.SIGTERM)
		if code := p.Wait(); code != 0 {
			t.Errorf("%s ended with %d", role, code)
		}
	}
}

func (c *cluster) expectReply(url, body, want string) {
	c.t.Helper()
	if status, reply := c.request(http.MethodPost, url, body); !strings.Contains(reply, want) {
		c.t.Errorf("%s: %d %s, want %s", url, status, reply, want)
	}
}

// expectFileFlagsKnown checks that the chart knows every flag that takes a file's name.
func (c *cluster) expectFileFlagsKnown(help string) {
	_, definition, _ := strings.Cut(read(c.t, "weir/templates/_helpers.tpl"), `define "weir.fileFlags"`)
	for _, found := range regexp.MustCompile(`--([a-z-]+)=FILE`).FindAllStringSubmatch(help, -1) {
		if !slices.Contains(strings.Fields(definition), found[1]) {
			c.t.Errorf("weir.fileFlags lacks %s", found[1])
		}
	}
}
