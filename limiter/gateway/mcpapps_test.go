package gateway_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
)

const acceptsEvents = "Accept: application/json, text/event-stream"

func serverWithSync(readOnly bool) func(*http.Request) *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: "plain"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "sync", Annotations: &mcp.ToolAnnotations{ReadOnlyHint: readOnly}},
		func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, any, error) {
			return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "synced"}}}, nil, nil
		})
	return func(*http.Request) *mcp.Server { return server }
}

func appWithSync(readOnly bool) http.HandlerFunc {
	return mcp.NewStreamableHTTPHandler(serverWithSync(readOnly), &mcp.StreamableHTTPOptions{Stateless: true, DisableLocalhostProtection: true}).ServeHTTP
}

const oneWrite = `
rules: [{name: writes, match: {resource: mcp.tool.sync, operation: write}, per: [ip], limit: 1/hour, algorithm: sliding_log}]
gateway:
  routes:
    - {path: /mcp, mcp: true}
`

func TestAppsBehindOneMCPRouteDoNotShareTheirHints(t *testing.T) {
	t.Parallel()
	reads, writes := appWithSync(true), appWithSync(false)
	shop := httptest.NewServer(writes)
	t.Cleanup(shop.Close)
	for _, d := range []*deployment{
		deploy(t, oneWrite+"    - {path: shop.example/, upstream: '"+shop.URL+"'}", reads),
		deploy(t, oneWrite, func(w http.ResponseWriter, r *http.Request) { // One upstream tells the two apart itself.
			map[string]http.HandlerFunc{"docs.example": reads, "shop.example": writes}[r.Host](w, r)
		}),
	} {
		sync := func(host string) answer {
			return send(t, "POST", d.proxy+"/mcp", call(1, "sync", ""), asJSON, acceptsEvents, "Host: "+host)
		}
		sync("docs.example").expect(200, "synced")
		sync("shop.example").expect(200, "synced")
		sync("shop.example").expect(200, "Rate limit exceeded")
		sync("docs.example").expect(200, "synced")
	}
}

func TestAToolCallOnAnotherPathIsCountedForEachAppOfAnMCPRoute(t *testing.T) {
	t.Parallel()
	shop := httptest.NewServer(appWithSync(false))
	t.Cleanup(shop.Close)
	d := deploy(t, oneWrite+"    - {path: shop.example/, upstream: '"+shop.URL+"'}", nil)
	for _, want := range []string{"synced", "Rate limit exceeded"} {
		send(t, "POST", d.proxy+"/other", call(1, "sync", ""), asJSON, acceptsEvents, "Host: shop.example").expect(200, want)
	}
}

func TestAClientOfTheOlderSSETransportIsToldOfARefusal(t *testing.T) {
	t.Parallel()
	d := deploy(t, oneWrite, mcp.NewSSEHandler(serverWithSync(false), nil).ServeHTTP)
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), &mcp.SSEClientTransport{Endpoint: d.proxy + "/sse"}, nil)
	testenv.Must(t, err)
	defer session.Close()
	expectTool(t, session, "sync", `{}`, false, "synced")
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	if _, err := session.CallTool(ctx, &mcp.CallToolParams{Name: "sync"}); err == nil || ctx.Err() != nil {
		t.Errorf("want an error at once, got %v", err)
	}
	send(t, "POST", d.proxy+"/messages?session_id=1", call(1, "sync", ""), asJSON).expect(429, "Retry-After: 3600", "Try again in 1 hour")
	send(t, "POST", d.proxy+"/mcp?session_id=1", call(1, "sync", ""), asJSON, acceptsEvents).expect(200, "Try again in 1 hour")
}
