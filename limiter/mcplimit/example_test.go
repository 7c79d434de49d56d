package mcplimit_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

// What an application already has.
var (
	server      *mcp.Server
	weir        *client.Client
	verifyToken auth.TokenVerifier
	askModel    func(ctx context.Context, question string) (answer string, tokens int64)
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	nc, err := nats.Connect(nats.DefaultURL, nats.MaxReconnects(-1))
	must(err)
	weir, err := client.New(nc, client.Config{})
	must(err)
	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{Service: "courier-mcp"}))
}

func Example_overHTTP() {
	limiter, err := httplimit.New(weir, httplimit.Config{
		Service:        "courier-mcp",
		TrustedProxies: []string{"10.0.0.0/8"},
		Identify: func(r *http.Request) subjects.Check {
			return mcplimit.FromToken(auth.TokenInfoFromContext(r.Context()))
		},
	})
	must(err)
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	http.Handle("/mcp", auth.RequireBearerToken(verifyToken, nil)(limiter.MCP(handler)))
}

func ExampleTool() {
	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{
		Service: "courier-mcp",
		Tools: map[string]mcplimit.Tool{
			"delete_thread": {Operation: "mutate"},
			"export_all":    {Resource: "data-export"},
			"ask":           {Units: map[string]int64{"tokens": 4000}},
			"announce":      {Broadcasts: true},
		},
	}))
}

func ExampleReport() {
	type text struct {
		Text string `json:"text"`
	}
	mcp.AddTool(server, &mcp.Tool{Name: "ask"}, func(ctx context.Context, _ *mcp.CallToolRequest, in text) (*mcp.CallToolResult, text, error) {
		answer, tokens := askModel(ctx, in.Text)
		return nil, text{answer}, mcplimit.Report(ctx, "tokens", tokens)
	})
}

func ExampleBroadcast() {
	type news struct {
		Fans []string `json:"fans"`
	}
	mcp.AddTool(server, &mcp.Tool{Name: "announce"}, func(ctx context.Context, _ *mcp.CallToolRequest, in news) (*mcp.CallToolResult, any, error) {
		told, err := mcplimit.Broadcast(ctx, in.Fans, json.RawMessage(`{"text": "We won"}`))
		return nil, map[string]int{"told": told}, err
	})
}

func ExampleFromToken() {
	identity := mcplimit.FromToken(&auth.TokenInfo{UserID: "ada", Extra: map[string]any{"tenant": "slovan"}})
	fmt.Println(identity.User, identity.Tenant)
	// Output: ada slovan
}
