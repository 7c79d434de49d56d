package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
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
	get(t, url).expect(200, "sse-ip")
	send(t, "DELETE", url, "").expect(200)
}

func TestOneClientCannotHoldEveryPlaceForLargeBodies(t *testing.T) {
	t.Parallel()
	d := deploy(t, mcpPolicy, nil)
	large := call(1, "other", "") + strings.Repeat(" ", 70_000)
	unfinished := "POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n" + large
	firstAnswer := make(chan string, 9)
	for range 9 {
		conn := d.dial(d.proxy, unfinished)
		go func() {
			line := make([]byte, len("HTTP/1.1 429"))
			_, _ = io.ReadFull(conn, line)
			firstAnswer <- string(line)
		}()
	}
	if got := <-firstAnswer; got != "HTTP/1.1 429" {
		t.Errorf("the ninth got %q", got)
	}
	sendWith(t, otherHost(t), "POST", d.proxy+"/mcp", large).expect(200)
}
