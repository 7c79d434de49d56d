package gateway_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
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
	"sync"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/limiter/gateway/internal/envoy"
)

// guide runs the code blocks of the guide. It changes only their addresses and the paths of their files.
type guide struct {
	t      *testing.T
	blocks []string
	dir    string
	clock  testenv.Clock
	// front stands for port 8080.
	front    string
	localize *strings.Replacer
}

var signingKey = sync.OnceValue(func() *rsa.PrivateKey {
	key, _ := rsa.GenerateKey(rand.Reader, 2048)
	return key
})

func readBlocks(t *testing.T, page string) []string {
	text, err := os.ReadFile("../../docs/" + page)
	testenv.Must(t, err)
	var blocks []string
	for _, found := range regexp.MustCompile("(?s)```\\w+\r?\n(.*?)```").FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, strings.ReplaceAll(found[1], "\r", ""))
	}
	return blocks
}

func openGuide(t *testing.T, unchangedApp http.HandlerFunc) *guide {
	appServer := httptest.NewServer(unchangedApp)
	t.Cleanup(appServer.Close)
	issuer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: signingKey().Public(), KeyID: "k"}}})
	}))
	t.Cleanup(issuer.Close)
	g := &guide{t: t, blocks: readBlocks(t, "guides/any-app.md"), dir: t.TempDir(), front: testenv.FreeAddress(t)}
	_, port, _ := net.SplitHostPort(g.front)
	g.localize = strings.NewReplacer(
		"127.0.0.1:3000", appServer.Listener.Addr().String(), "127.0.0.1:8470", testenv.FreeAddress(t), "https://id.example", issuer.URL,
		"127.0.0.1:8080", g.front, "--proxy :8080", "--proxy "+g.front, "listen 8080", "listen "+g.front, ":8080 {", ":"+port+" {",
		"--policy ", "--policy "+g.dir+"/",
	)
	return g
}

// block returns the first block that has the text, and the block after it, which shows its output.
func (g *guide) block(has string) (code, output string) {
	g.t.Helper()
	at := slices.IndexFunc(g.blocks, func(block string) bool { return strings.Contains(block, has) })
	if at < 0 {
		g.t.Fatalf("the guide has no block with %q", has)
	}
	return g.localize.Replace(g.blocks[at]), g.blocks[min(at+1, len(g.blocks)-1)]
}

func (g *guide) save(name, text string) {
	testenv.Must(g.t, os.WriteFile(filepath.Join(g.dir, name), []byte(text), 0o600))
}

// serve runs the two roles that a `weir serve` command of the guide needs, with a clock that stands still.
func (g *guide) serve(command string, more ...string) *nats.Conn {
	var flags struct {
		Gateway       gateway.Flags `embed:""`
		Preset, Redis string
		Policy        []byte `type:"filecontent"`
		StoreTimeout  time.Duration
	}
	_, err := kong.Must(&flags).Parse(slices.Concat(strings.Fields(command)[2:], more))
	testenv.Must(g.t, err)
	if flags.Preset != "" {
		flags.Policy, err = policy.Preset(flags.Preset)
		testenv.Must(g.t, err)
	}
	server := testenv.StartNATS(g.t)
	limiterConn, gatewayConn := server.Connect(), server.Connect()
	testenv.Run(g.t, func(ctx context.Context, ready func()) error {
		redis := limiter.Redis{URL: flags.Redis, Timeout: flags.StoreTimeout}
		return limiter.Run(ctx, limiter.Config{Env: role.Env{NATS: limiterConn, Policy: flags.Policy, Now: g.clock.Now, Ready: ready}, Redis: redis})
	})
	testenv.Run(g.t, func(ctx context.Context, ready func()) error {
		settings := role.Env{NATS: gatewayConn, Policy: flags.Policy, Now: g.clock.Now, Ready: ready}
		return gateway.Run(ctx, gateway.Config{Flags: flags.Gateway, Env: settings})
	})
	return server.Connect()
}

func (g *guide) expectOutput(has string, interpreter ...string) {
	g.t.Helper()
	code, want := g.block(has)
	command := exec.Command(testenv.Program(g.t, interpreter[0]), append(interpreter[1:], code)...)
	command.Env = []string{"PATH=" + os.Getenv("PATH")} // No proxy of this machine's is to be used.
	got, err := command.CombinedOutput()
	if err != nil || !slices.Equal(strings.Fields(string(got)), strings.Fields(want)) {
		g.t.Errorf("%s printed (%v):\n%s", code, err, got)
	}
}

func hello(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/private" {
		w.WriteHeader(http.StatusForbidden)
	}
	size, _ := io.Copy(io.Discard, r.Body)
	fmt.Fprintf(w, "the app got %d bytes", size)
}

func TestTheGuidesFirstCommandProtectsAnApp(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "curl")
	g := openGuide(t, hello)
	command, _ := g.block("--preset simple --proxy")
	g.serve(command)
	g.expectOutput("for i in", "sh", "-c")
}

func TestTheGuidesCallsOfTheAPI(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "curl")
	g := openGuide(t, hello)
	policyText, _ := g.block("# policy.yaml")
	g.save("policy.yaml", policyText)
	command, _ := g.block("--gateway 127.0.0.1:8470")
	g.serve(command)
	g.expectOutput("/v1/check -d", "sh", "-c")
	g.expectOutput("import json", "python3", "-c")
}

func TestTheGuidesRouteLimitAlsoHoldsCallersWithoutAToken(t *testing.T) {
	t.Parallel()
	policyText, _ := (&guide{t: t, blocks: readBlocks(t, "guides/any-app.md"), localize: strings.NewReplacer()}).block("# export.yaml")
	url, ada := deploy(t, policyText, nil).proxy, bearer(t, jwt.MapClaims{"sub": "ada"})
	for i := range 4 {
		send(t, "POST", url+"/export", "", ada).expect(cmp.Or(429*(i/3), 200))
	}
	get(t, url+"/data", ada).expect(200, remaining(56))
	for i := range 10 {
		send(t, "POST", url+"/export", "", fmt.Sprint("X-API-Key: ", i)).expect(200)
	}
	send(t, "POST", url+"/export", "", "X-API-Key: one-more").expect(429)
	send(t, "POST", url+"/export", "").expect(429)
}

func TestTheGuidesMCPRefusal(t *testing.T) {
	t.Parallel()
	g := openGuide(t, newMCPServer(nil))
	g.blocks = readBlocks(t, "guides/mcp-server.md")
	policyText, _ := g.block("# mcp.yaml")
	g.save("mcp.yaml", policyText)
	command, want := g.block("weir serve")
	g.serve(command)
	session := connectMCP(t, "http://"+g.front+"/mcp", "2025-11-25", key)
	for range 2 {
		_, _ = session.CallTool(t.Context(), &mcp.CallToolParams{Name: "send_message"}) // The server need not have the tool.
	}
	expectTool(t, session, "send_message", `{}`, true, strings.TrimSpace(want))
}

func TestTheGuidesMCPLimitCanCountBearerTokens(t *testing.T) {
	t.Parallel()
	policyText, _ := (&guide{t: t, blocks: readBlocks(t, "guides/mcp-server.md"), localize: strings.NewReplacer()}).block("# mcp.yaml")
	d := deploy(t, strings.Replace(policyText, "gateway:", "gateway:\n  api_key_header: Authorization", 1), nil)
	for _, token := range []string{"a", "a", "a", "b"} {
		send(t, "POST", d.proxy+"/mcp", call(1, "send_message", ""), asJSON, "Authorization: Bearer "+token).expect(200)
	}
	if d.served.Load() != 3 {
		t.Errorf("%d calls ran", d.served.Load())
	}
}

func TestTheGuidesImportAndTheReferencesPolicy(t *testing.T) {
	g := &guide{t: t, blocks: readBlocks(t, "guides/any-app.md"), localize: strings.NewReplacer()}
	file, _ := g.block("# edge.yaml")
	_, want := g.block("weir policy import envoy edge.yaml")
	if got, _, err := envoy.Import([]envoy.File{{Name: "edge.yaml", Text: []byte(file)}}); string(got) != want {
		t.Errorf("got (%v):\n%s", err, got)
	}
	_, err := policy.Parse([]byte(readBlocks(t, "gateway.md")[0]))
	testenv.Must(t, err)
}

// frontProxies start each proxy with the guide's configuration, and with nothing on but its one port.
var frontProxies = map[string]func(g *guide) *testenv.Process{
	"traefik": func(g *guide) *testenv.Process {
		config, _ := g.block("forwardAuth")
		return testenv.StartTraefik(g.t, g.front, config)
	},
	"nginx": func(g *guide) *testenv.Process {
		config, _ := g.block("auth_request /_weir")
		return testenv.StartNginx(g.t, config)
	},
	"caddy": func(g *guide) *testenv.Process {
		config, _ := g.block("handle_response")
		return testenv.StartCaddy(g.t, config)
	},
}

func session(t *testing.T, user, id string) string {
	token := jwt.NewWithClaims(jwt.SigningMethodRS256, jwt.MapClaims{"sub": user, "jti": id})
	token.Header["kid"] = "k"
	signed, err := token.SignedString(signingKey())
	testenv.Must(t, err)
	return "Authorization: Bearer " + signed
}

func TestEachProxyOfTheGuideLimitsAnUnchangedApp(t *testing.T) {
	t.Parallel()
	for name, start := range frontProxies {
		t.Run(name, func(t *testing.T) {
			testenv.Program(t, name)
			redis, g := testenv.StartRedis(t), openGuide(t, hello)
			policyText, _ := g.block("# policy.yaml")
			g.save("policy.yaml", policyText+"  cors_origins: [https://app.example]\n")
			command, _ := g.block("--gateway 127.0.0.1:8470")
			g.serve(command, "--redis", redis.URL, "--store-timeout=900ms")
			g.clock.Advance(45 * time.Second)
			url := "http://" + g.front
			start(g).AwaitListening(t, g.front)
			testenv.Eventually(t, name+"'s routes", func() bool { return get(t, url+"/health").status == http.StatusOK })

			laptop, phone := session(t, "ada", "laptop"), session(t, "ada", "phone")
			send(t, "POST", url+"/datasets/classify?a=b", strings.Repeat("x", 2<<20), laptop).expect(200, "the app got 2097152 bytes")
			get(t, url+"/private", phone).expect(403, "the app got")
			for i := range 54 {
				allowed := get(t, url+"/data", []string{laptop, phone}[i%2]).expect(200, "the app got")
				if name != "traefik" {
					allowed.expect(200, remaining(53-i), "X-Ratelimit-Limit: 60\n", "X-Ratelimit-Resource: http\n")
				}
			}
			refusal := get(t, url+"/data.css", phone, "Origin: https://app.example").expect(429, "Retry-After: 15\n", remaining(0),
				"Content-Type: application/json", "Access-Control-Allow-Origin: https://app.example\n")
			if got := strings.TrimSpace(refusal.body); got != `{"detail":"rate limit exceeded; slow down"}` {
				t.Errorf("the refusal's body is %q", got)
			}
			get(t, url+"/health", laptop).expect(200)
			get(t, url+"/static/app.css", laptop).expect(200)
			get(t, url+"/static/../data", laptop).expect(429)
			get(t, url+"/data", laptop, "X-Forwarded-Uri: /health", "X-Forwarded-Method: OPTIONS").expect(429)
			get(t, url+"/data", session(t, "bo", "laptop")).expect(200)

			for i := range 13 {
				send(t, "POST", url+"/datasets/classify", "", key).expect(cmp.Or(429*(i/12), 200))
			}
			// Made-up keys and addresses get only what is left of the guard on this address.
			for i := range 109 {
				send(t, "POST", url+"/datasets/classify", "", fmt.Sprint("X-API-Key: ", i), fmt.Sprint("X-Forwarded-For: 192.0.2.", i)).expect(cmp.Or(429*(i/108), 200))
			}

			redis.Kill()
			testenv.Eventually(t, "a spent user to pass without Redis", func() bool {
				g.clock.Advance(10 * time.Millisecond) // A limiter repeats a refusal from its memory for a moment.
				return get(t, url+"/data?a", laptop).status == http.StatusOK || g.clock.Now().Second() == 59
			})
			get(t, url+"/data", laptop).expect(200, "the app got")
		})
	}
}

func TestTheGuidesTraefikTellsClientsApartBehindALoadBalancer(t *testing.T) {
	t.Parallel()
	testenv.Program(t, "traefik")
	g := openGuide(t, hello)
	g.save("policy.yaml", `
rules: [{name: once, match: {resource: export}, per: [ip], limit: 1/hour}]
gateway: {trusted_proxies: [127.0.0.1], routes: [{path: GET shop.example/export, resource: export}]}`)
	command, _ := g.block("--gateway 127.0.0.1:8470")
	g.serve(command)
	config, _ := g.block("forwardAuth")
	testenv.StartTraefik(t, g.front, config, "--entrypoints.web.forwardedHeaders.trustedIPs=127.0.0.1").AwaitListening(t, g.front)
	url := "http://" + g.front
	testenv.Eventually(t, "Traefik's routes", func() bool { return get(t, url).status == http.StatusOK })
	get(t, url+"/export", "Host: shop.example", "X-Forwarded-For: 192.0.2.7").expect(200)
	get(t, url+"/export", "Host: shop.example", "X-Forwarded-For: 192.0.2.8").expect(200)
	get(t, url+"/export", "Host: shop.example", "X-Forwarded-For: 192.0.2.9, 192.0.2.7",
		"X-Forwarded-Uri: /", "X-Forwarded-Method: PUT", "X-Forwarded-Host: other.example").expect(429)
}
