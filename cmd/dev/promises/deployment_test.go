package promises

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// password is that of every NATS user, and of the Redis user as the release's manual prints it.
const password = "password"

// deployment is NATS and Redis as a manual tells its users to set them up.
type deployment struct {
	t         *testing.T
	nats      *testenv.NATS
	redis     *testenv.Redis
	policy    string
	data      string
	natsStore string
	links     map[string]*nats.Conn
}

// replica is one process with one role.
type replica struct {
	*testenv.Process
	role, http string
}

func deploy(t *testing.T, released build, policy string) *deployment {
	d := &deployment{t: t, data: t.TempDir(), policy: filepath.Join(t.TempDir(), "policy.yaml"), links: map[string]*nats.Conn{}}
	testenv.Must(t, os.WriteFile(d.policy, []byte(policy), 0o600))

	d.redis, d.natsStore = testenv.StartRedis(t), t.TempDir()
	d.startNATS(released)
	d.setRedisACL(released)
	return d
}

// startNATS starts NATS with a build's permissions, on whatever the one before it stored.
func (d *deployment) startNATS(b build) {
	for user, nc := range d.links {
		nc.Close()
		delete(d.links, user)
	}
	if d.nats != nil {
		d.nats.Stop()
	}
	for _, variable := range regexp.MustCompile(`NATS_\w+_PASSWORD`).FindAllString(b.read(d.t, "docker/nats.conf"), -1) {
		d.t.Setenv(variable, password)
	}
	d.nats = testenv.StartNATS(d.t, func(o *server.Options) {
		o.StoreDir = ""
		testenv.Must(d.t, o.ProcessConfigFile(filepath.Join(b.source, "docker", "nats.conf")))
		o.Port, o.StoreDir = server.RANDOM_PORT, d.natsStore
		o.JetStreamMaxStore = 10 << 30 // The first release's manual asks for 10 GiB.
	})
}

// setRedisACL gives Weir's Redis user what a build's manual asks for, and no more.
func (d *deployment) setRedisACL(b build) {
	acl := []any{"ACL", "SETUSER", "weir", "reset"}
	for word := range strings.FieldsSeq(regexp.MustCompile(`ACL SETUSER weir (.*)`).FindStringSubmatch(b.manual(d.t))[1]) {
		acl = append(acl, word)
	}
	testenv.Must(d.t, d.redis.Client.Do(d.t.Context(), acl...).Err())
}

func (d *deployment) access(user string) []string {
	return []string{"--nats", d.nats.URL, "--nats-user", user, "--nats-password", password, "--nats-inbox", "_WEIR." + user}
}

// start runs a process for each role, under that role's NATS user, and waits until all are ready.
func (d *deployment) start(b build, roles ...string) map[string]replica {
	d.t.Helper()
	replicas := map[string]replica{}
	for _, role := range roles {
		replicas[role] = d.launch(b, role)
	}
	for _, r := range replicas {
		d.awaitReady(r)
	}
	return replicas
}

func (d *deployment) launch(b build, role string) replica {
	d.t.Helper()
	address := testenv.FreeAddress(d.t)
	args := append([]string{
		"serve", "--roles", role, "--http", address, "--policy", d.policy, "--data", d.data,
		"--redis", "redis://weir:" + password + "@" + d.redis.Address, "--store-timeout", "30s",
	}, d.access(role)...)
	return replica{testenv.Start(d.t, b.program, args...), role, address}
}

func (d *deployment) awaitReady(r replica) {
	d.t.Helper()
	r.AwaitListening(d.t, r.http)
	testenv.Eventually(d.t, r.role+" to be ready", func() bool {
		status, _ := d.http(r, "GET /ready")
		return status == http.StatusOK
	})
}

func (d *deployment) stop(r replica) {
	d.t.Helper()
	r.Signal(syscall.SIGTERM)
	if code := r.Wait(); code != 0 {
		d.t.Errorf("%s ended with %d", r.role, code)
	}
}

// http sends a request such as "GET /ready" to a replica.
func (d *deployment) http(r replica, route string) (status int, reply string) {
	d.t.Helper()
	method, path, _ := strings.Cut(route, " ")
	request, err := http.NewRequestWithContext(d.t.Context(), method, "http://"+r.http+path, nil)
	testenv.Must(d.t, err)
	response, err := http.DefaultClient.Do(request)
	testenv.Must(d.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	testenv.Must(d.t, err)
	return response.StatusCode, string(text)
}

// operate repeats an operator's command until it succeeds and prints what is wanted.
func (d *deployment) operate(b build, command, want string) string {
	d.t.Helper()
	var output []byte
	var err error
	for deadline := time.Now().Add(testenv.Patience); time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		output, err = exec.CommandContext(d.t.Context(), b.program, append(strings.Fields(command), d.access("operator")...)...).CombinedOutput()
		if err == nil && strings.Contains(string(output), want) {
			return string(output)
		}
	}
	d.t.Fatalf("weir %s never printed %q: %v\n%s", command, want, err, output)
	return ""
}

func (d *deployment) connect(user string) *nats.Conn {
	if d.links[user] == nil {
		options := []nats.Option{nats.UserInfo(user, password)}
		if user == "operator" {
			options = append(options, nats.CustomInboxPrefix("_WEIR.operator"))
		}
		nc, err := nats.Connect(d.nats.URL, options...)
		testenv.Must(d.t, err)
		d.t.Cleanup(nc.Close)
		d.links[user] = nc
	}
	return d.links[user]
}

// ask sends JSON as it is written, as a program that does not use Weir's packages would.
func (d *deployment) ask(user, subject, request string) (reply map[string]any) {
	d.t.Helper()
	msg, err := d.connect(user).Request(subjects.Prefix+subject, []byte(request), testenv.Patience)
	testenv.Must(d.t, err)
	testenv.Must(d.t, json.Unmarshal(msg.Data, &reply))
	if reply["error"] != nil || reply["degraded"] != nil {
		d.t.Fatalf("%s %s: %s", subject, request, msg.Data)
	}
	return reply
}

// expect sends a request and compares one field of its reply. JSON's numbers are float64.
func (d *deployment) expect(user, subject, request, field string, want any) {
	d.t.Helper()
	if reply := d.ask(user, subject, request); reply[field] != want {
		d.t.Errorf("%s %s: want %s to be %v in %v", subject, request, field, want, reply)
	}
}
