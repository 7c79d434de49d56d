package gateway_test

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/internal/testenv"
)

const (
	signInPolicy = `
rules:
  - {name: failures, match: {resource: login}, per: [ip, account], limit: 5/15m, algorithm: sliding_log, unit: failures, action: challenge}
gateway:
  routes: [{path: "POST /login", resource: login, fields: {account: body.email}, count: {failures: [401, 403]}}]`
	guess = `{"email": "ada@example.org", "password": "guess"}`
)

// signIn answers with the body that it got.
func signIn(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if !strings.Contains(string(body), "right") {
		w.WriteHeader(http.StatusUnauthorized)
	}
	_, _ = w.Write(body)
}

func TestAHundredGuessesInParallelGetFiveTriesAndASuccessCostsNothing(t *testing.T) {
	t.Parallel()
	d := deploy(t, signInPolicy, signIn)
	const right = "\uFEFF{ \"password\":\"right\",\n\t\"\\u0065mail\" : \"Ada@Example.org \"}"
	for range 10 {
		if got := send(t, "POST", d.proxy+"/login", right, asJSON).expect(200).body; got != right {
			t.Errorf("the app got %q", got)
		}
	}
	var guessing sync.WaitGroup
	var refused atomic.Int64
	for range 100 {
		guessing.Go(func() {
			if a := send(t, "POST", d.proxy+"/login", guess, asJSON); a.status != 401 {
				a.expect(429, `"action":"challenge"`, "Retry-After: 900\n")
				refused.Add(1)
			}
		})
	}
	guessing.Wait()
	for _, path := range []string{"/login", "/login/", "/LOGIN", "/x/../login", "/%6cogin", "/login;a", "/login?email=ada%40example.org"} {
		send(t, "POST", d.proxy+path, guess, asJSON, "X-Forwarded-For: 192.0.2.1").expect(429)
	}
	send(t, "PUT", d.proxy+"/login", guess, asJSON, "X-HTTP-Method-Override: POST").expect(429)
	send(t, "POST", d.proxy+"/login", "email=%EF%BC%A1DA%40example.org+&password=x").expect(429)
	send(t, "POST", d.proxy+"/login?email=ada@example.org", `{"email": "decoy"}`, asJSON).expect(400, "body.email")
	send(t, "POST", d.proxy+"/login", "").expect(400, "body.email is missing")
	send(t, "POST", d.proxy+"/login", `{"email": "`+strings.Repeat("a", 600)+`"}`).expect(400, "account")
	send(t, "POST", d.proxy+"/login", guess+strings.Repeat(" ", 4<<20)).expect(413)
	if refused.Load() != 95 || d.served.Load() != 15 {
		t.Errorf("%d were refused, and the app got %d", refused.Load(), d.served.Load())
	}
	send(t, "POST", d.proxy+"/login", `{"email": "bob@example.org"}`, asJSON).expect(401, remaining(4))
	sendWith(t, otherHost(t), "POST", d.proxy+"/login", guess, asJSON).expect(401, remaining(4))
}

func TestAForbiddenRequestCarriesTheRulesActionToo(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: known, require: {user: '*'}, per: [user], limit: 9/hour, action: challenge}]", nil)
	get(t, d.proxy).expect(403, `"action":"challenge"`)
}

func TestAGuessCountsIfItsClientHangsUp(t *testing.T) {
	t.Parallel()
	arrived := make(chan struct{}, 1)
	d := deploy(t, signInPolicy, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Header.Get("Hang") != "" {
			arrived <- struct{}{}
			<-r.Context().Done()
		}
	})
	for range 5 {
		conn := d.dial(d.proxy, fmt.Sprintf("POST /login HTTP/1.1\r\nHost: a\r\nHang: 1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(guess), guess))
		<-arrived
		testenv.Must(t, conn.(*net.TCPConn).CloseWrite())
		_, _ = bufio.NewReader(conn).ReadString('\n') // Once the proxy has answered, it has settled whatever it will.
	}
	send(t, "POST", d.proxy+"/login", guess, asJSON).expect(429)
}

func TestOnlyTheStatusesOfARoutesCountAreKept(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules:
  - {name: served, per: [attrs.org], limit: 3/hour, algorithm: sliding_log, unit: served}
gateway:
  routes:
    - {path: "/orgs/{org}/", fields: {attrs.org: path.org}, count: {served: [2xx, 304]}}
    - {path: "/orgs/{org}/export", fields: {attrs.org: path.org}, count: {served: [2xx, 304]}}`,
		func(w http.ResponseWriter, r *http.Request) {
			var status int
			if _, err := fmt.Sscan(r.URL.RawQuery, &status); err != nil {
				panic(http.ErrAbortHandler)
			}
			w.WriteHeader(status)
		})
	for _, status := range []int{500, 404, 204, 500, 304, 400} {
		get(t, fmt.Sprint(d.proxy, "/orgs/acme/x?", status)).expect(status)
	}
	get(t, d.proxy+"/orgs/acme/x?crash").expect(502)
	get(t, d.proxy+"/orgs/%61cme/export/?200").expect(200, remaining(0)) // It fits both routes, and counts once.
	get(t, d.proxy+"/orgs/acme/x?200").expect(429)
	get(t, d.proxy+"/orgs/other/../acme/x?200").expect(400, "path.org")
	get(t, d.proxy+"/orgs/other/x?200").expect(200, remaining(2))
}

func TestAFieldNeverReplacesWhatATokenSays(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules: [{name: each, per: [user], limit: 9/hour, algorithm: sliding_log}]
gateway: {routes: [{path: /, fields: {user: header.X-User}}]}`, nil)
	ada := bearer(t, jwt.MapClaims{"sub": "ada"})
	get(t, d.proxy, ada).expect(200, remaining(8))
	get(t, d.proxy, ada, "X-User: bob").expect(200, remaining(7))
	get(t, d.proxy, "X-User: bob").expect(200, remaining(8))
	get(t, d.proxy).expect(400, "header.X-User is missing")
}

func TestForwardAuthFillsTheFieldsThatItSees(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules:
  - {name: each, per: [tenant, attrs.org, attrs.page], limit: 9/hour, algorithm: sliding_log}
  - {name: unseen, per: [ip], unit: failures, limit: 1/hour}
gateway:
  routes:
    - path: /{org}/
      fields: {tenant: header.X-Tenant, attrs.org: path.org, attrs.page: query.page, account: body.email}
      count: {failures: 401}`, nil)
	ask := func(target string) answer {
		return get(t, d.api+"/v1/auth", "X-Forwarded-Method: POST", "X-Forwarded-Uri: "+target, "X-Forwarded-For: 192.0.2.7", "X-Tenant: t")
	}
	ask("/a/?page=1").expect(200, remaining(8))
	ask("/a/?page=1").expect(200, remaining(7))
	ask("/a/?page=2").expect(200, remaining(8))
	ask("/b/?page=1").expect(200, remaining(8))
	ask("/a/").expect(400, "query.page is missing")
}

func TestTheGuideGuardsTheSignInOfAnUnchangedPythonApp(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "curl")
	g := &guide{t: t, blocks: readBlocks(t, "guides/guard-a-sign-in.md"), dir: t.TempDir(), front: testenv.FreeAddress(t)}
	address := testenv.FreeAddress(t)
	_, port, _ := net.SplitHostPort(address)
	g.localize = strings.NewReplacer("127.0.0.1:3000", address, ", 3000)", ", "+port+")",
		"127.0.0.1:8080", g.front, "--proxy :8080", "--proxy "+g.front, "--policy ", "--policy "+g.dir+"/")
	for _, name := range []string{"app.py", "sign-in.yaml"} {
		text, _ := g.block("# " + name)
		g.save(name, text)
	}
	start, _ := g.block("python3 app.py")
	app := exec.Command(testenv.Program(t, "python3"), strings.Fields(start)[1:]...)
	app.Dir = g.dir
	testenv.Must(t, app.Start())
	t.Cleanup(func() { _, _ = app.Process.Kill(), app.Wait() })
	testenv.Eventually(t, "the app to listen", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	command, _ := g.block("weir serve")
	g.serve(command)
	for _, step := range []string{"seq 10)", "xargs", "ADA@", "x@example.org", `"password": "battery staple"`} {
		g.expectOutput(step, "sh", "-c")
	}
}

func TestAHostDoesNotGetRoundASignInGuard(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
rules: [{name: failures, per: [ip, account], limit: 1/15m, algorithm: sliding_log, unit: failures}]
gateway:
  routes:
    - {path: "POST /login", fields: {account: body.email}, count: {failures: [200]}}
    - {path: shop.example/, upstream: "unix://`+namedApp(t, "unix", "shop")+`"}`, nil)
	send(t, "POST", d.proxy+"/login", guess, asJSON, "Host: shop.example").expect(200, "shop ")
	send(t, "POST", d.proxy+"/login", guess, asJSON, "Host: shop.example").expect(429)
	send(t, "POST", d.proxy+"/login", guess, asJSON).expect(429)
}
