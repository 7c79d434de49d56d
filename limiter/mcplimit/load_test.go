package mcplimit_test

import (
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/limiter/mcplimit"
)

func TestMalformedCallsAreNotReportedAsLoad(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "version: 1")
	heard := testenv.HearLoad(t, weir.NATS)
	server := mcp.NewServer(&mcp.Implementation{Name: "server"}, nil)
	server.AddReceivingMiddleware(mcplimit.Middleware(weir.Client, mcplimit.Config{Service: "tools", ReportLoad: true}))
	mcp.AddTool(server, &mcp.Tool{Name: "work"}, followInstructions)
	near, far := mcp.NewInMemoryTransports()
	_, err := server.Connect(t.Context(), far, nil)
	testenv.Must(t, err)
	session, err := mcp.NewClient(&mcp.Implementation{Name: "client"}, nil).Connect(t.Context(), near, nil)
	testenv.Must(t, err)
	defer session.Close()
	for _, call := range []*mcp.CallToolParams{
		{Name: "missing"}, {Name: "work", Arguments: map[string]any{"fail": "perhaps"}}, {Name: "work"}, {Name: "work", Arguments: instructions{Fail: true}},
	} {
		_, _ = session.CallTool(t.Context(), call)
	}
	if got := heard(2); got.Service != "tools" || got.Calls != 2 || got.Failed != 1 {
		t.Errorf("got %+v", got)
	}
}
