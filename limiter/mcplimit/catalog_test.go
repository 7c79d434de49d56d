package mcplimit_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

func TestCallsToUnknownToolsListTheToolsOnceASecondAtMost(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: none, per: [], limit: 0/minute}]")
	var listings atomic.Int64
	handle := mcplimit.Middleware(weir.Client, mcplimit.Config{})(func(context.Context, string, mcp.Request) (mcp.Result, error) {
		listings.Add(1)
		return &mcp.ListToolsResult{}, nil
	})
	start := time.Now()
	for i := range 500 {
		_, err := handle(t.Context(), "tools/call", &mcp.CallToolRequest{Params: &mcp.CallToolParamsRaw{Name: fmt.Sprint("missing", i)}})
		testenv.Must(t, err)
	}
	// One listing fills the catalog and one searches at once. Each of the two may recur as time passes.
	if most := 2 + 2*int64(time.Since(start).Seconds()); listings.Load() > most {
		t.Errorf("the tools were listed %d times, want %d at most", listings.Load(), most)
	}
}

func TestAModelCanGiveItsIntentAsAnArgument(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	identity := &subjects.Check{User: "bot", Scopes: []string{"mcp.ai_agent"}}
	server := newServer(weir, identity)
	type ownIntent struct {
		Intent string `json:"intent"`
	}
	mcp.AddTool(server, &mcp.Tool{Name: "classify"}, func(_ context.Context, _ *mcp.CallToolRequest, in ownIntent) (*mcp.CallToolResult, any, error) {
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: in.Intent}}}, nil, nil
	})
	session := connect(t, server).session

	// The schema of edit allows no other arguments, so the call would fail if the tool were given the intent.
	for tool, want := range map[string]string{"edit": "done", "classify": "fix.typo"} {
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: ownIntent{"fix.typo"}})
		testenv.Must(t, err)
		if got := result.Content[0].(*mcp.TextContent).Text; result.IsError || got != want {
			t.Errorf("%s said %q, want %q", tool, got, want)
		}
	}

	for _, isAgent := range []bool{true, false} {
		if !isAgent {
			identity.Scopes = nil
		}
		page, err := session.ListTools(t.Context(), nil)
		testenv.Must(t, err)
		schema, _ := json.Marshal(page.Tools[0].InputSchema)
		if strings.Contains(string(schema), `"intent"`) != isAgent || (page.CacheScope == "private") != isAgent {
			t.Errorf("agent=%v: the schema is %s, with the cache scope %q", isAgent, schema, page.CacheScope)
		}
	}
}

func TestARefusalStatesItsTypeOnTheNewestProtocol(t *testing.T) {
	t.Parallel()
	session := connect(t, newServer(limitertest.Start(t, "rules: [{name: none, per: [], limit: 0/minute}]"), nil)).session
	for _, meta := range []mcp.Meta{nil, {"intent": "not a code"}} {
		result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "edit", Meta: meta})
		testenv.Must(t, err)
		if encoded, _ := json.Marshal(result); !result.IsError || !strings.Contains(string(encoded), `"resultType":"complete"`) {
			t.Errorf("got %s", encoded)
		}
	}
}
