package mcplimit_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

// These stand for what an application already has.
type text struct {
	Text string `json:"text"`
}

type announcement struct {
	Fans []string `json:"fans"`
}

func askModel(context.Context, string) (answer string, tokens int64) { return "Slovan", 1200 }

func askCountingModel(context.Context, string) (answer string, input, output int64) {
	return "Slovan", 1000, 200
}

func verifyToken(context.Context, string, *http.Request) (*auth.TokenInfo, error) {
	return &auth.TokenInfo{UserID: "ada", Expiration: time.Now().Add(time.Hour)}, nil
}

func newCourier() *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: "courier"}, nil)
	for _, name := range []string{"send_message", "export_all"} {
		mcp.AddTool(server, &mcp.Tool{Name: name}, func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, text, error) {
			return nil, text{"done"}, nil
		})
	}
	return server
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// callOver makes one call of a tool, and returns the text of its result.
func callOver(transport mcp.Transport, tool string, arguments any) string {
	ctx := context.Background()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "example"}, nil).Connect(ctx, transport, nil)
	must(err)
	defer session.Close()
	result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: tool, Arguments: arguments})
	must(err)
	return result.Content[0].(*mcp.TextContent).Text
}

func callTool(server *mcp.Server, tool string, arguments any) string {
	clientSide, serverSide := mcp.NewInMemoryTransports()
	_, err := server.Connect(context.Background(), serverSide, nil)
	must(err)
	return callOver(clientSide, tool, arguments)
}

func Example() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, server := service.Client, newCourier()

	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{Service: "courier-mcp"}))

	for range 60 {
		callTool(server, "send_message", nil)
	}
	fmt.Println(callTool(server, "send_message", nil))
	// Output: Rate limit exceeded for mcp.tool.send_message. Rule message-send allows you 60 calls per minute, with 0 left. It covers every call with resource mcp.tool.send_message or broadcast.send. Try again in 61 seconds.
}

func Example_overHTTP() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, server := service.Client, newCourier()
	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{Service: "courier-mcp"}))

	limiter, err := httplimit.New(weir, httplimit.Config{
		Service:        "courier-mcp",
		TrustedProxies: []string{"10.0.0.0/8"},
		Identify: func(r *http.Request) subjects.Check {
			return mcplimit.FromToken(auth.TokenInfoFromContext(r.Context()))
		},
	})
	must(err)
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	endpoint := auth.RequireBearerToken(verifyToken, nil)(limiter.MCP(handler))

	web := httptest.NewServer(endpoint)
	defer web.Close()
	withToken := &http.Client{Transport: &headerTransport{sends: http.Header{"Authorization": {"Bearer secret"}}}}
	fmt.Println(callOver(&mcp.StreamableClientTransport{Endpoint: web.URL, HTTPClient: withToken}, "send_message", nil))
	// Output: {"text":"done"}
}

func ExampleTool() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	weir, server := service.Client, newCourier()

	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{
		Service: "courier-mcp",
		Tools: map[string]mcplimit.Tool{
			"delete_thread": {Operation: "mutate"},
			"export_all":    {Resource: "data-export"},
			"ask":           {Units: map[string]int64{"tokens": 4000}},
			"announce":      {Broadcasts: true},
		},
	}))

	fmt.Println(callTool(server, "export_all", nil))
	fmt.Println(callTool(server, "export_all", nil))
	// Output:
	// {"text":"done"}
	// Rate limit exceeded for data-export. Rule export-principal allows you 1 call per hour, with 0 left. It covers every call with resource data-export. Try again in 1 hour.
}

func ExampleReport() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	server := newCourier()
	tools := map[string]mcplimit.Tool{"ask": {Units: map[string]int64{"tokens": 4000}}}
	server.AddReceivingMiddleware(mcplimit.Middleware(service.Client, mcplimit.Config{Tools: tools}))

	mcp.AddTool(server, &mcp.Tool{Name: "ask"}, func(ctx context.Context, _ *mcp.CallToolRequest, in text) (*mcp.CallToolResult, text, error) {
		answer, tokens := askModel(ctx, in.Text)
		return nil, text{answer}, mcplimit.Report(ctx, "tokens", tokens)
	})

	callTool(server, "ask", text{"Who won?"})
	budget, err := service.Client.Peek(context.Background(), subjects.Check{Resource: "any", User: "local", Units: map[string]int64{"tokens": 0}})
	must(err)
	fmt.Println(budget.Remaining, "of", budget.Limit, "tokens are left")
	// Output: 48800 of 50000 tokens are left
}

func ExampleBroadcast() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, "")
	server := newCourier()
	server.AddReceivingMiddleware(mcplimit.Middleware(service.Client, mcplimit.Config{
		Tools: map[string]mcplimit.Tool{"announce": {Broadcasts: true}},
		Identify: func(context.Context, *mcp.CallToolRequest) subjects.Check {
			return subjects.Check{User: "ada", Tenant: "slovan"}
		},
	}))

	mcp.AddTool(server, &mcp.Tool{Name: "announce"}, func(ctx context.Context, _ *mcp.CallToolRequest, in announcement) (*mcp.CallToolResult, any, error) {
		told, err := mcplimit.Broadcast(ctx, in.Fans, json.RawMessage(`{"text": "We won"}`))
		return nil, map[string]int{"told": told}, err
	})

	fmt.Println(callTool(server, "announce", announcement{Fans: []string{"bo", "cy", "bo"}}))
	// Output: {"told":2}
}

func ExampleFromToken() {
	identity := mcplimit.FromToken(&auth.TokenInfo{UserID: "ada", Extra: map[string]any{"tenant": "slovan"}})
	fmt.Println(identity.User, identity.Tenant)
	// Output: ada slovan
}

func ExampleReport_money() {
	t, end := testenv.ForExample()
	defer end()
	service := limitertest.Start(t, `
prices: {"gpt-5*": {input: 1.25, output: 10}}
rules: [{name: spend, per: [user], unit: microusd, algorithm: fixed_window, limit: $20/month}]`)
	server := newCourier()
	tools := map[string]mcplimit.Tool{"ask": {Model: "gpt-5", Units: map[string]int64{"tokens": 4000}}}
	server.AddReceivingMiddleware(mcplimit.Middleware(service.Client, mcplimit.Config{Tools: tools}))

	mcp.AddTool(server, &mcp.Tool{Name: "ask"}, func(ctx context.Context, _ *mcp.CallToolRequest, in text) (*mcp.CallToolResult, text, error) {
		answer, input, output := askCountingModel(ctx, in.Text)
		return nil, text{answer}, errors.Join(mcplimit.Report(ctx, "input_tokens", input), mcplimit.Report(ctx, "output_tokens", output))
	})

	callTool(server, "ask", text{"Who won?"})
	usage, err := service.Client.Usage(context.Background(), subjects.Check{User: "local"})
	must(err)
	fmt.Println(subjects.Dollars(usage[0].Used), "is spent")
	// Output: $0.00325 is spent
}
