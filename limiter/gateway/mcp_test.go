package gateway_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/gateway"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

const mcpPolicy = `
extends: platform
gateway:
  jwt: {claims: {scopes: scope}}
  routes:
    - {path: /mcp, mcp: true, tools: {classify: {operation: read}, dump: {resource: data-export}}}
rules:
  - {name: once, match: {resource: [mcp.tool.send, mcp.tool.pay]}, per: [principal, resource], limit: 1/hour, algorithm: sliding_log}
`

// newMCPServer knows nothing of Weir. Its tools reject arguments that they do not declare.
func newMCPServer(options *mcp.StreamableHTTPOptions) http.HandlerFunc {
	say := func(text string) (*mcp.CallToolResult, any, error) {
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: text}}}, nil, nil
	}
	type withIntent struct {
		Intent string `json:"intent"`
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "plain"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "send"}, func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, any, error) {
		return say("sent")
	})
	mcp.AddTool(server, &mcp.Tool{Name: "classify"}, func(_ context.Context, _ *mcp.CallToolRequest, in withIntent) (*mcp.CallToolResult, any, error) {
		return say("classified " + in.Intent)
	})
	mcp.AddTool(server, &mcp.Tool{Name: "pay"}, func(_ context.Context, r *mcp.CallToolRequest, _ struct{}) (*mcp.CallToolResult, any, error) {
		if r.Params.InputResponses != nil {
			return say("paid")
		}
		question := &mcp.ElicitParams{Message: "Sure?", RequestedSchema: json.RawMessage(`{"type": "object", "properties": {}}`)}
		return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"sure": question}, RequestState: "asked"}, nil, nil
	})
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, options).ServeHTTP
}

type withHeader string

func (h withHeader) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	name, value, _ := strings.Cut(string(h), ": ")
	r.Header.Set(name, value)
	return http.DefaultTransport.RoundTrip(r)
}

func connectMCP(t *testing.T, url, version, header string) *mcp.ClientSession {
	client := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: "accept", Content: map[string]any{}}, nil
		},
	})
	transport := &mcp.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: withHeader(header)}}
	session, err := client.Connect(t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: version})
	testenv.Must(t, err)
	t.Cleanup(func() { session.Close() })
	return session
}

func expectTool(t *testing.T, session *mcp.ClientSession, tool, arguments string, isError bool, want string) {
	t.Helper()
	result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: json.RawMessage(arguments)})
	testenv.Must(t, err)
	if got := result.Content[0].(*mcp.TextContent).Text; result.IsError != isError || !strings.Contains(got, want) {
		t.Errorf("%s %s: got %q (isError %v), want %q", tool, arguments, got, result.IsError, want)
	}
}

func TestTheGoClientReadsRefusalsThroughTheProxy(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		version string
		options mcp.StreamableHTTPOptions
	}{
		{"2025-03-26", mcp.StreamableHTTPOptions{JSONResponse: true}},
		{"2025-11-25", mcp.StreamableHTTPOptions{}},
		{"2026-07-28", mcp.StreamableHTTPOptions{Stateless: true}},
		{"2026-07-28", mcp.StreamableHTTPOptions{Stateless: true, JSONResponse: true}},
	} {
		t.Run(c.version, func(t *testing.T) {
			d := deploy(t, mcpPolicy, newMCPServer(&c.options))
			agent := connectMCP(t, d.proxy+"/mcp", c.version, bearer(t, jwt.MapClaims{"sub": "bot", "scope": "mcp.ai_agent"}))
			person := connectMCP(t, d.proxy+"/mcp/", c.version, bearer(t, jwt.MapClaims{"sub": "ada"}))
			for session, offers := range map[*mcp.ClientSession]int{agent: 2, person: 0} {
				listed, err := session.ListTools(t.Context(), nil)
				testenv.Must(t, err)
				if text, _ := json.Marshal(listed); strings.Count(string(text), "A short code") != offers {
					t.Errorf("want the intent offered %d times: %s", offers, text)
				}
			}
			expectTool(t, agent, "send", `{}`, true, `Forbidden by rule agent-write`)
			expectTool(t, agent, "send", `{"intent": "say hello"}`, true, "intent: must be a short code")
			expectTool(t, agent, "send", `{"intent": "greet"}`, false, "sent")
			expectTool(t, agent, "send", `{"intent": "greet"}`, true, "Try again in 1 hour.")
			expectTool(t, agent, "classify", `{"intent": "buy shoes"}`, false, "classified buy shoes")
			expectTool(t, person, "send", `{}`, false, "sent")
			expectTool(t, person, "send", `{}`, true, "Rate limit exceeded for mcp.tool.send.")
			if !c.options.JSONResponse || c.options.Stateless { // An older protocol asks its question on an event stream.
				expectTool(t, person, "pay", `{}`, false, "paid")
				expectTool(t, person, "pay", `{}`, true, "Rate limit exceeded")
			}
		})
	}
}

const asJSON = "Content-Type: application/json"

func call(id int, tool, more string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":%q%s}}`, id, tool, more)
}

func TestEachCallOfABatchIsCharged(t *testing.T) {
	t.Parallel()
	for _, asOneBody := range []bool{true, false} {
		d := deploy(t, mcpPolicy, newMCPServer(&mcp.StreamableHTTPOptions{Stateless: true, JSONResponse: asOneBody}))
		post := func(messages ...string) answer {
			return send(t, "POST", d.proxy+"/mcp", "["+strings.Join(messages, ",")+"]", asJSON,
				"Accept: application/json, text/event-stream", bearer(t, jwt.MapClaims{"sub": "ada"}))
		}
		for _, c := range []struct {
			answer              answer
			sent, refused, size int
		}{
			{post(call(1, "send", ""), call(2, "send", ""), `{"jsonrpc":"2.0","id":3,"method":"ping"}`), 1, 1, 3},
			{post(call(1, "send", ""), `{"jsonrpc":"2.0","method":"notifications/initialized"}`), 0, 1, 1},
			{post(call(1, "send", ""), call(2, "SEND", "")), 0, 2, 2},
		} {
			body := c.answer.expect(200).body
			var messages []json.RawMessage
			if c.answer.header.Get("Content-Type") == "application/json" {
				testenv.Must(t, json.Unmarshal([]byte(body), &messages))
			}
			if strings.Count(body, `"sent"`) != c.sent || strings.Count(body, `"isError":true`) != c.refused || len(messages)+strings.Count(body, "data: {") != c.size {
				t.Errorf("want %d sent and %d refused of %d, got %s", c.sent, c.refused, c.size, body)
			}
		}
	}
}

func TestNoMCPRequestReachesTheServerForLessThanItCosts(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	ada, url := bearer(t, jwt.MapClaims{"sub": "ada"}), d.proxy+"/mcp"
	send(t, "POST", url, call(1, "send", ""), ada).expect(200, call(1, "send", ""), remaining(0))
	send(t, "POST", url, call(1, "dump", ""), ada).expect(200, "X-Ratelimit-Resource: data-export")

	const refusal = `"isError":true`
	send(t, "POST", url, call(2, "Dump", ""), ada).expect(200, refusal, "Retry-After: 3600")
	send(t, "POST", url, call(2, "send", `,"requestState":"made up","inputResponses":{}`), ada).expect(200, refusal)
	send(t, "POST", url, `{"id":2,"me\u0074hod":"tools\/call","params":{"name":"s\u0065nd"}}`, ada).expect(200, refusal)
	send(t, "POST", url, `{"method":"tools/call","params":{"name":"send"}}`, ada).expect(202)
	for _, path := range []string{"/MCP", "//mcp", "/static/../mcp", "/%6dcp/", "/mcp;v=1"} {
		send(t, "POST", d.proxy+path, call(2, "send", ""), ada).expect(200, refusal)
	}
	send(t, "POST", url, call(2, "other", `,"NAME":"send"`), ada).expect(400, `could be read as \"name\"`)
	send(t, "POST", url, call(2, "send", ""), ada, "Content-Encoding: gzip").expect(415)
	send(t, "POST", url, call(2, "other", "")+strings.Repeat(" ", 4<<20), ada).expect(413)
	send(t, "PUT", url, call(2, "send", ""), ada).expect(400, "only a POST")
	get(t, url, ada, "Connection: Upgrade", "Upgrade: websocket").expect(400, "WebSocket")
	if d.served.Load() != 2 {
		t.Errorf("the server got %d requests", d.served.Load())
	}
}

func TestASpentCallerCanStillKeepItsSession(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, nil)
	list, url := `{"jsonrpc":"2.0","id":1,"method":"tools/list"}`, d.proxy+"/mcp"
	send(t, "POST", url, "["+strings.Repeat(list+",", 29)+list+"]").expect(200, remaining(0), "X-Ratelimit-Resource: mcp")
	send(t, "POST", url, list).expect(429)
	send(t, "POST", url, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`).expect(200)
	send(t, "POST", url, `{"jsonrpc":"2.0","id":2,"method":"tasks/cancel","params":{"taskId":"t"}}`).expect(200)
	get(t, url).expect(200, "sse-ip")
	send(t, "DELETE", url, "").expect(200)
}

func TestAToolCallIsCountedOnWhateverPathItArrives(t *testing.T) {
	t.Parallel()
	var received atomic.Int64
	policyText, _ := (&guide{t: t, blocks: readBlocks(t, "guides/mcp-server.md"), localize: strings.NewReplacer()}).block("# mcp.yaml")
	d := deploy(t, policyText, func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var message struct{ Method string }
		if json.Unmarshal(body, &message) == nil && message.Method == "tools/call" {
			received.Add(1)
		}
		fmt.Fprint(w, len(body), " bytes")
	})
	sendMessage := call(1, "send_message", "")
	for _, path := range []string{"/", "/mcp/v1", "/health", "/static/x", "/mcp"} {
		for range 3 {
			send(t, "POST", d.proxy+path, sendMessage, key, asJSON).expect(200, "X-Ratelimit-Resource: mcp.tool.send_message")
		}
	}
	send(t, "POST", d.proxy+"/", strings.Repeat(" ", 20_000)+sendMessage, key, asJSON).expect(413)
	send(t, "POST", d.proxy+"/", "\ufeff"+sendMessage, key, asJSON).expect(400)
	send(t, "POST", d.proxy+"/", "packed", key, asJSON, "Content-Encoding: gzip").expect(415)
	// The app's other bodies pass whole, whatever they are.
	for _, body := range []string{"a=b", `{"note":{"method":"tools/call"}}`, `["method","tools/call"]`, `{"a":"` + strings.Repeat("x", 5<<20) + `"}`} {
		send(t, "POST", d.proxy+"/upload", body, key).expect(200, fmt.Sprint(len(body), " bytes"), "X-Ratelimit-Resource: http")
	}
	if received.Load() != 2 {
		t.Errorf("%d calls ran", received.Load())
	}
	// Without a key, or with made-up ones, an address has ten an hour, of which the real key has used two.
	for i := range 20 {
		send(t, "POST", d.proxy+"/mcp", sendMessage, []string{asJSON, fmt.Sprint("X-API-Key: ", i)}[i%2])
	}
	if received.Load() != 10 {
		t.Errorf("%d calls ran", received.Load())
	}
}

func TestABlockStopsEvenWhatIsNotCharged(t *testing.T) {
	t.Parallel()
	d := deploy(t, "extends: simple\ngateway: {routes: [{path: /mcp, mcp: true}]}", nil)
	const ping = `{"jsonrpc":"2.0","id":1,"method":"ping"}`
	send(t, "POST", d.proxy+"/mcp", ping, key).expect(200)
	_, err := rpc.Call[json.RawMessage](t.Context(), d.nc, "ratelimit.v1.admin.block.set", map[string]string{"ip": "127.0.0.1"})
	testenv.Must(t, err)
	send(t, "POST", d.proxy+"/mcp", ping, key).expect(429)
	get(t, d.proxy+"/mcp", key).expect(429)
	send(t, "DELETE", d.proxy+"/mcp", "", key).expect(429)
}

// smallBudget lets an address hold 256 KiB of bodies.
func smallBudget(cfg *gateway.Config) { cfg.Bounds.Bodies = 1 << 20 }

var largeCall = call(1, "other", `,"arguments":{"a":"`+strings.Repeat("x", 100_000)+`"}`)

func TestOneClientCannotTakeTheMemoryForBodies(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, nil, smallBudget)
	firstAnswer := make(chan string, 9)
	for range 9 {
		conn := d.dial(d.proxy, "")
		go func() {
			fmt.Fprint(conn, "POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 200000\r\n\r\n", largeCall)
			line := make([]byte, len("HTTP/1.1 429"))
			_, _ = io.ReadFull(conn, line)
			firstAnswer <- string(line)
		}()
	}
	if got := <-firstAnswer; got != "HTTP/1.1 429" {
		t.Errorf("one too many got %q", got)
	}
	sendWith(t, otherHost(t), "POST", d.proxy+"/mcp", largeCall).expect(200)
	send(t, "POST", d.proxy+"/mcp", call(1, "other", "")).expect(200)
}

// It is not parallel, since it weighs the process's heap.
func TestABodyIsNotKeptWhileItsToolRuns(t *testing.T) {
	arrived := make(chan struct{})
	d := deploy(t, mcpPolicy, func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		arrived <- struct{}{}
		<-r.Context().Done()
	}, func(cfg *gateway.Config) { cfg.Bounds.Bodies = 16 << 20 })
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // The second empties the pools.
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	body := call(1, "other", `,"arguments":{"a":"`+strings.Repeat("x", 2<<20)+`"}`)
	request, before := fmt.Sprintf("POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s", len(body), body), heap()
	for range 12 {
		d.dial(d.proxy, request)
		select {
		case <-arrived:
		case <-time.After(testenv.Patience):
			t.Fatal("a call did not arrive")
		}
	}
	if grown := heap() - before; grown > 10<<20 {
		t.Errorf("12 running calls of 2 MiB hold %d MiB", grown>>20)
	}
}

func TestAnMCPBodyMayArriveAtAnySteadyPace(t *testing.T) {
	t.Parallel()
	const stall = time.Second
	d := deploy(t, mcpPolicy, nil, func(cfg *gateway.Config) { cfg.Bounds.Stall = stall })
	body := call(1, "other", "")
	conn := d.dial(d.proxy, fmt.Sprintf("POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n", len(body)))
	for i := range len(body) {
		time.Sleep(3 * stall / 2 / time.Duration(len(body)))
		fmt.Fprint(conn, body[i:i+1])
	}
	expectLine(t, bufio.NewReader(conn), "HTTP/1.1 200 OK")
}

// replica starts a second gateway beside the deployment's own, and returns the URL of its proxy.
func (d *deployment) replica(policy string) (url string) {
	nc := d.nats.Connect()
	testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		return gateway.Run(ctx, gateway.Config{
			Env:   role.Env{NATS: nc, Now: d.clock.Now, Policy: []byte(policy), Ready: ready},
			Flags: gateway.Flags{Proxy: "127.0.0.1:0", Upstream: d.app.URL, JWTSecret: secret}, Bounds: gateway.Bounds{Check: testenv.Patience, Drain: 1},
			Listening: func(at map[admin.Entry]string) { url = "http://" + at[admin.Proxy] },
		})
	})
	return url
}

func TestARoundOnAnotherReplicaIsFreeOnce(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "inputResponses") {
			fmt.Fprint(w, `{"id":1,"result":"paid"}`)
		} else {
			fmt.Fprint(w, `{"id":1,"result":{"resultType":"input_required","requestState":"asked"}}`)
		}
	})
	other, ada := d.replica(mcpPolicy), bearer(t, jwt.MapClaims{"sub": "ada"})
	next := call(1, "pay", `,"requestState":"asked","inputResponses":{}`)
	send(t, "POST", d.proxy+"/mcp", call(1, "pay", ""), ada).expect(200, "input_required")
	send(t, "POST", other+"/mcp", next, ada).expect(200, "paid")
	for _, url := range []string{other, d.proxy} {
		send(t, "POST", url+"/mcp", next, ada).expect(200, "Rate limit exceeded")
	}
}

func TestAReplicaThatHasSeenNoListStillKnowsTheTools(t *testing.T) {
	t.Parallel()
	for version, options := range map[string]*mcp.StreamableHTTPOptions{"2025-11-25": nil, "2026-07-28": {Stateless: true}} {
		d := deploy(t, mcpPolicy, newMCPServer(options))
		agent := connectMCP(t, d.proxy+"/mcp", version, bearer(t, jwt.MapClaims{"sub": "bot", "scope": "mcp.ai_agent"}))
		expectTool(t, agent, "classify", `{"intent": "buy shoes"}`, false, "classified buy shoes")
	}
}

// The tests of the TypeScript middleware read the same file.
func TestTheProxyAndTheGoMiddlewareChargeAlike(t *testing.T) {
	t.Parallel()
	var cases []struct {
		Method, Tool, Resource, Operation string
		Annotations                       *mcp.ToolAnnotations
		Params                            map[string]json.RawMessage
	}
	text, err := os.ReadFile("../internal/mcpcall/testdata/charges.json")
	testenv.Must(t, err)
	testenv.Must(t, json.Unmarshal(text, &cases))
	policyText := "gateway: {routes: [{path: /mcp, mcp: true}]}\nrules:\n- {name: all, per: [ip], limit: 100/day}\n"
	for i, c := range cases {
		if c.Resource != "" {
			policyText += fmt.Sprintf("- {name: r%d, match: {resource: %s, operation: %s}, per: [ip], limit: 100/day}\n", i, c.Resource, c.Operation)
		}
	}
	newHandler := func(middleware ...mcp.Middleware) http.Handler {
		server := mcp.NewServer(&mcp.Implementation{Name: "plain"}, &mcp.ServerOptions{PageSize: 2})
		server.AddReceivingMiddleware(middleware...)
		type input struct {
			Text string `json:"text,omitempty"`
		}
		for _, c := range cases {
			if c.Tool != "" {
				mcp.AddTool(server, &mcp.Tool{Name: c.Tool, Annotations: c.Annotations}, func(context.Context, *mcp.CallToolRequest, input) (*mcp.CallToolResult, any, error) {
					return &mcp.CallToolResult{}, nil, nil
				})
			}
		}
		return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true})
	}
	d := deploy(t, policyText, newHandler().ServeHTTP)
	weir, err := client.New(d.nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	limiter, err := httplimit.New(weir, httplimit.Config{})
	testenv.Must(t, err)
	limited := httptest.NewServer(limiter.MCP(newHandler(mcplimit.Middleware(weir, mcplimit.Config{}))))
	defer limited.Close()
	used := func(rule string) int64 {
		usage, err := weir.Usage(t.Context(), subjects.Check{IP: "127.0.0.1"})
		testenv.Must(t, err)
		return usage[slices.IndexFunc(usage, func(u subjects.RuleUsage) bool { return u.Rule == rule })].Used
	}
	for door, url := range map[string]string{"proxy": d.proxy, "middleware": limited.URL} {
		for i, c := range cases {
			params, rule, want := map[string]json.RawMessage{}, "all", int64(0)
			maps.Copy(params, c.Params)
			if c.Tool != "" {
				params["name"] = json.RawMessage(strconv.Quote(c.Tool))
			}
			if c.Resource != "" {
				rule, want = fmt.Sprint("r", i), 1
			}
			body, _ := json.Marshal(map[string]any{"jsonrpc": "2.0", "id": 1, "method": c.Method, "params": params})
			all, own := used("all"), used(rule)
			got := send(t, "POST", url+"/mcp", string(body), asJSON, "Accept: application/json, text/event-stream")
			if all, own = used("all")-all, used(rule)-own; all != want || own != want {
				t.Errorf("%s charged %s %d times, %d of them as %s %s: %s", door, body, all, own, c.Operation, c.Resource, got)
			}
		}
	}
}
