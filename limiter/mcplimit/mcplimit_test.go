package mcplimit_test

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

// instructions tell the test's tools what to do.
type instructions struct {
	Tokens  []int64  `json:"tokens,omitempty"`
	Records int64    `json:"records,omitempty"`
	To      []string `json:"to,omitempty"`
	Fail    bool     `json:"fail,omitempty"`
}

func followInstructions(ctx context.Context, _ *mcp.CallToolRequest, in instructions) (*mcp.CallToolResult, any, error) {
	var err error
	for _, amount := range in.Tokens {
		err = errors.Join(err, mcplimit.Report(ctx, "tokens", amount))
	}
	if in.To != nil {
		_, err = mcplimit.Broadcast(ctx, in.To, json.RawMessage("{}"))
	}
	if in.Fail {
		err = errors.New("as instructed")
	}
	return &mcp.CallToolResult{Meta: mcp.Meta{"own": true}, Content: []mcp.Content{&mcp.TextContent{Text: "done"}}}, nil, err
}

var readOnly = &mcp.ToolAnnotations{ReadOnlyHint: true}

// newServer identifies callers as identity, or by their tokens if that is nil.
func newServer(weir *limitertest.Weir, identity *subjects.Check) *mcp.Server {
	cfg := mcplimit.Config{Service: "activity-mcp", Logger: slog.New(slog.DiscardHandler), Tools: map[string]mcplimit.Tool{
		"export":   {Resource: "data-export"},
		"erase":    {Operation: "mutate"},
		"ask":      {Units: map[string]int64{"tokens": 4000}},
		"announce": {Broadcasts: true},
		"import": {Operation: "bulk", Measure: func(arguments json.RawMessage) map[string]int64 {
			var in instructions
			_ = json.Unmarshal(arguments, &in)
			return map[string]int64{"records": in.Records}
		}},
	}}
	if identity != nil {
		cfg.Identify = func(context.Context, *mcp.CallToolRequest) subjects.Check { return *identity }
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "test"}, &mcp.ServerOptions{PageSize: 2})
	server.AddReceivingMiddleware(mcplimit.Middleware(weir.Client, cfg))
	for _, name := range []string{"announce", "ask", "edit", "erase", "export", "import"} {
		mcp.AddTool(server, &mcp.Tool{Name: name}, followInstructions)
	}
	mcp.AddTool(server, &mcp.Tool{Name: "view", Annotations: readOnly}, followInstructions)
	return server
}

type caller struct {
	t       *testing.T
	session *mcp.ClientSession
	meta    mcp.Meta
}

func dial(t *testing.T, transport mcp.Transport) *caller {
	t.Helper()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	testenv.Must(t, err)
	t.Cleanup(func() { session.Close() })
	return &caller{t: t, session: session}
}

func connect(t *testing.T, server *mcp.Server) *caller {
	t.Helper()
	near, far := mcp.NewInMemoryTransports()
	_, err := server.Connect(t.Context(), far, nil)
	testenv.Must(t, err)
	return dial(t, near)
}

// expect calls a tool, and wants the text in its result. Any text but "done" is that of an error.
func (c *caller) expect(tool string, in instructions, text string) (decision subjects.Decision) {
	c.t.Helper()
	result, err := c.session.CallTool(c.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: in, Meta: c.meta})
	testenv.Must(c.t, err)
	done := text == "done"
	if got := result.Content[0].(*mcp.TextContent).Text; !strings.Contains(got, text) || result.IsError == done || (result.Meta["own"] != nil) != done {
		c.t.Errorf("%s said %q with isError=%v and %v, want %q", tool, got, result.IsError, result.Meta, text)
	}
	encoded, _ := json.Marshal(result.Meta[mcplimit.DecisionKey])
	testenv.Must(c.t, json.Unmarshal(encoded, &decision))
	return decision
}

func expectLeft(t *testing.T, weir *limitertest.Weir, check subjects.Check, want int64) {
	t.Helper()
	check.Resource = "any"
	if d, err := weir.Client.Peek(t.Context(), check); err != nil || d.Remaining != want {
		t.Errorf("got %+v, %v; want %d left", d, err, want)
	}
}

func TestACancelledCallReturnsItsTurn(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: slow, match: {resource: mcp.tool.edit}, per: [], limit: 1/hour, wait: 24h}]")
	local := connect(t, newServer(weir, nil))
	local.expect("edit", instructions{}, "done")
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = local.session.CallTool(ctx, &mcp.CallToolParams{Name: "edit", Arguments: instructions{}})
	}()
	testenv.Eventually(t, "the call to be held", func() bool { return weir.Sleeping() == 1 })
	cancel()
	testenv.Eventually(t, "the turn to be free", func() bool {
		next, err := weir.Client.Peek(t.Context(), subjects.Check{Resource: "mcp.tool.edit"})
		return err == nil && next.DelayMS == 3_600_100
	})
}

func TestTheMapOrElseTheHintsDecideTheOperation(t *testing.T) {
	t.Parallel()
	server := newServer(limitertest.Start(t, ""), nil)
	local := connect(t, server)
	local.expect("view", instructions{}, "done")
	mcp.AddTool(server, &mcp.Tool{Name: "added", Annotations: readOnly}, followInstructions)
	for tool, rule := range map[string]string{"view": "activity-read", "added": "activity-read", "edit": "activity-write", "erase": "activity-mutate"} {
		if d := local.expect(tool, instructions{}, "done"); d.Rule != rule || d.Resource != "mcp.tool."+tool {
			t.Errorf("%s: got %+v, want the rule %s", tool, d, rule)
		}
	}
}

func TestARefusalGivesTheWaitAndTheDecision(t *testing.T) {
	t.Parallel()
	local := connect(t, newServer(limitertest.Start(t, ""), nil))
	local.expect("export", instructions{}, "done")
	d := local.expect("export", instructions{}, "Rate limit exceeded for data-export. Rule export-principal allows you 1 call per hour, with 0 left. "+
		"It covers every call with resource data-export. Try again in 1 hour.")
	if d.Reason != subjects.Limited || d.RetryAfterMS != 3600_000 {
		t.Errorf("got %+v", d)
	}
}

func TestAnUnknownToolIsChargedAndStaysTheSDKsError(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	ada := connect(t, newServer(weir, &subjects.Check{Tenant: "slovan"}))
	for _, name := range []string{"missing", strings.Repeat("x", 1000)} {
		if _, err := ada.session.CallTool(t.Context(), &mcp.CallToolParams{Name: name}); err == nil || !strings.Contains(err.Error(), "unknown tool") {
			t.Errorf("got %v", err)
		}
	}
	expectLeft(t, weir, subjects.Check{Tenant: "slovan"}, 9998)
}

func TestAnAgentsWriteNeedsAnIntent(t *testing.T) {
	t.Parallel()
	agent := connect(t, newServer(limitertest.Start(t, ""), &subjects.Check{User: "bot", Scopes: []string{"mcp.ai_agent"}}))
	agent.expect("view", instructions{}, "done")
	agent.expect("edit", instructions{}, `Call again with the argument "intent"`)
	agent.meta = mcp.Meta{"intent": "fix a typo"}
	agent.expect("edit", instructions{}, "intent: must be a short code")
	agent.meta = mcp.Meta{"intent": " fix.typo "}
	agent.expect("edit", instructions{}, "done")
}

func TestReportedTokensReplaceTheEstimate(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	local, tokens := connect(t, newServer(weir, nil)), subjects.Check{User: "local", Units: map[string]int64{"tokens": 1}}
	for _, step := range []struct {
		tool string
		in   instructions
		text string
		left int64
	}{
		{"ask", instructions{Tokens: []int64{60, 40}}, "done", 49900},
		{"ask", instructions{Fail: true}, "as instructed", 49900},
		{"ask", instructions{Tokens: []int64{900}, Fail: true}, "as instructed", 49000},
		{"ask", instructions{}, "done", 45000},
		{"edit", instructions{Tokens: []int64{5}}, "list it in the tool's Units", 45000},
		{"ask", instructions{Tokens: []int64{60000}}, "done", 0},
		{"ask", instructions{}, "allows you 50000 tokens per day, with 0 left; this call needs 4000. It covers every call that uses tokens. Try again in 23 hours.", 0},
	} {
		local.expect(step.tool, step.in, step.text)
		expectLeft(t, weir, tokens, step.left)
	}
}

func TestCancellingACallRefundsNothing(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	ctx, cancel := context.WithCancel(t.Context())
	handle := mcplimit.Middleware(weir.Client, mcplimit.Config{Tools: map[string]mcplimit.Tool{
		"ask": {Operation: "read", Units: map[string]int64{"tokens": 4000}},
	}})(func(ctx context.Context, _ string, _ mcp.Request) (mcp.Result, error) {
		cancel()
		return nil, ctx.Err()
	})
	if _, err := handle(ctx, "tools/call", &mcp.CallToolRequest{Params: &mcp.CallToolParamsRaw{Name: "ask"}}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	expectLeft(t, weir, subjects.Check{User: "local", Units: map[string]int64{"tokens": 1}}, 46000)
}

func TestABulkCallIsChargedItsRecords(t *testing.T) {
	t.Parallel()
	ada := connect(t, newServer(limitertest.Start(t, ""), &subjects.Check{User: "ada", Scopes: []string{"activity.bulk"}}))
	if d := ada.expect("import", instructions{Records: 120}, "done"); d.Remaining != 380 {
		t.Errorf("got %+v", d)
	}
	ada.expect("import", instructions{Records: 501}, "It asks for 501 records, and the limit is 500 records per hour. Waiting will not help; ask for less.")
}

func TestAToolThatBroadcastsIsChargedOnceWhateverItDoes(t *testing.T) {
	t.Parallel()
	weir, tenant := limitertest.Start(t, ""), subjects.Check{Tenant: "slovan"}
	ada := connect(t, newServer(weir, &subjects.Check{User: "ada", Tenant: "slovan"}))
	ada.expect("announce", instructions{Fail: true}, "as instructed")
	ada.expect("announce", instructions{To: []string{strings.Repeat("x", 200)}}, "recipients")
	ada.expect("edit", instructions{To: []string{"bo"}}, "set Broadcasts")
	expectLeft(t, weir, tenant, 10000-3)

	weir.Advance(time.Hour)
	for range 60 {
		ada.expect("announce", instructions{To: []string{"bo", "cy"}}, "done")
	}
	if d := ada.expect("announce", instructions{To: []string{"bo"}}, "Try again in 61 seconds"); d.Rule == "" || d.Resource != "broadcast.send" {
		t.Errorf("got %+v", d)
	}
	expectLeft(t, weir, tenant, 10000-60)
}

func TestABroadcastOfUnknownOutcomeIsNotChargedAgain(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	js, err := jetstream.New(weir.NATS)
	testenv.Must(t, err)
	jobs, err := js.Stream(t.Context(), "WEIR_BROADCASTS")
	testenv.Must(t, err)
	silent := jobs.CachedInfo().Config
	silent.NoAck = true
	_, err = js.UpdateStream(t.Context(), silent)
	testenv.Must(t, err)

	ada := connect(t, newServer(weir, &subjects.Check{User: "ada", Tenant: "slovan"}))
	ada.expect("announce", instructions{To: []string{"bo"}}, "could notify twice")
	expectLeft(t, weir, subjects.Check{Tenant: "slovan"}, 10000-1)
}

func TestFromToken(t *testing.T) {
	token := &auth.TokenInfo{Scopes: []string{"s"}, Extra: map[string]any{"sub": "ada", "tenant": 21000000.0, "tier": "premium", "api_key": 7, "jti": "j"}}
	want := subjects.Check{User: "ada", Scopes: []string{"s"}, Tenant: "21000000", Tier: "premium", APIKey: "7", Token: "j"}
	if diff := cmp.Diff(want, mcplimit.FromToken(token)); diff != "" {
		t.Error(diff)
	}
}
