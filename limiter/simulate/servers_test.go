package simulate

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
)

// logServer is a real server that writes an access log.
type logServer struct {
	name, format string
	// logsKeys says that its log has the API key, and logsUser that it has the user of basic authentication.
	logsKeys, logsUser bool
	start              func(t *testing.T, address, app, log string) *testenv.Process
}

func startTraefik(flags ...string) func(t *testing.T, address, app, log string) *testenv.Process {
	return func(t *testing.T, address, app, log string) *testenv.Process {
		const config = "http:\n  routers: {app: {rule: 'PathPrefix(`/`)', service: app}}\n  services: {app: {loadBalancer: {servers: [{url: '%s'}]}}}"
		return testenv.StartTraefik(t, address, fmt.Sprintf(config, app), append(flags, "--accesslog.filepath="+log)...)
	}
}

var logServers = []logServer{
	{"nginx", "combined", false, true, func(t *testing.T, address, app, log string) *testenv.Process {
		return testenv.StartNginx(t, fmt.Sprintf("server { listen %s; access_log %s; location / { proxy_pass %s; } }", address, log, app))
	}},
	{"traefik", "combined", false, false, startTraefik()},
	{"traefik", "traefik-json", true, false, startTraefik("--accesslog.format=json", "--accesslog.fields.headers.names.X-Api-Key=keep")},
	{"caddy", "caddy-json", true, false, func(t *testing.T, address, app, log string) *testenv.Process {
		_, port, _ := net.SplitHostPort(address)
		return testenv.StartCaddy(t, fmt.Sprintf(":%s {\n\tlog {\n\t\toutput file %s\n\t}\n\treverse_proxy %s\n}\n", port, log, app))
	}},
}

// send writes a request as it is, which an HTTP client would not do, and returns the response.
func send(t *testing.T, address, requestLine string, headers ...string) string {
	conn, err := net.Dial("tcp", address)
	testenv.Must(t, err)
	defer conn.Close()
	fmt.Fprintf(conn, "%s HTTP/1.1\r\n%s\r\n\r\n", requestLine, strings.Join(append(headers, "Host: app.example", "Connection: close"), "\r\n"))
	response, _ := io.ReadAll(conn)
	return string(response)
}

func TestTheLogsOfRealServersAreReadWhole(t *testing.T) {
	t.Parallel()
	for _, server := range logServers {
		t.Run(server.name+" "+server.format, func(t *testing.T) {
			t.Parallel()
			app := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			defer app.Close()
			address, log, started := testenv.FreeAddress(t), filepath.Join(t.TempDir(), "access.log"), time.Now()
			server.start(t, address, app.URL, log).AwaitListening(t, address)
			testenv.Eventually(t, "the server's routes", func() bool { return strings.Contains(send(t, address, "PUT /ready"), "200 OK") })

			send(t, address, "POST /export?format=csv", "Content-Length: 0")
			send(t, address, "GET /caf%C3%A9", `User-Agent: a "quoted" ] " agent \`, "Referer: http://app.example/ž")
			send(t, address, "GET /café")
			send(t, address, `DELETE /items/7?name="a"&path=c:\`)
			send(t, address, "GET /health", "X-Api-Key: k")
			send(t, address, "GET /static/app.css", "Authorization: Basic YWRhIGw6c2VjcmV0") // The user is "ada l".
			send(t, address, "OPTIONS /export", "Origin: https://app.example", "Access-Control-Request-Method: POST")
			want := []string{"export write 5", "cafe read 1", "cafe read 1", "http mutate 1", "health read 1", "static read 1", "preflight read 1"}
			if server.logsKeys {
				want[4] += " 8254"
			}
			if server.logsUser {
				want[5] += " ada l"
			}
			var text []byte
			testenv.Eventually(t, "every request in the log", func() bool {
				text, _ = os.ReadFile(log)
				return bytes.Count(text, []byte("\n"))-bytes.Count(text, []byte("/ready")) >= len(want)
			})

			r, err := OpenTraffic(TrafficConfig{Paths: []string{log}, Format: server.format, Draft: parsePolicy(t, routes)})
			testenv.Must(t, err)
			defer r.Close()
			var got []string
			r.Calls(t.Context(), func(call Call) bool {
				_, described, _ := strings.Cut(describe(call), " 127.0.0.1 ")
				if described != "http write 1" { // Those asked whether the server was ready.
					got = append(got, described)
				}
				return call.Time.After(started.Add(-time.Second)) && call.Time.Before(time.Now())
			})
			if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) || r.Skipped > 0 {
				t.Errorf("got %q\nwant %q\n%v %q\n%s", got, want, r.Err, r.Unreadable, text)
			}
		})
	}
}
