package mcplimit_test

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

const twoCalls = `
rules:
  - {name: calls, per: [user], limit: 2/hour, algorithm: fixed_window}
  - {name: tokens, per: [tenant], limit: 50000/day, algorithm: fixed_window, unit: tokens}
`

// confirmFirst asks the user to confirm, at a cost of 7 tokens if the instructions have any.
func confirmFirst(ctx context.Context, request *mcp.CallToolRequest, in instructions) (*mcp.CallToolResult, any, error) {
	if len(request.Params.InputResponses) > 0 {
		return followInstructions(ctx, request, in)
	}
	var err error
	if in.Tokens != nil {
		err = mcplimit.Report(ctx, "tokens", 7)
	}
	question := &mcp.ElicitParams{Message: "Sure?", RequestedSchema: json.RawMessage(`{"type": "object", "properties": {}}`)}
	return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"sure": question}, RequestState: "asked"}, nil, err
}

var accepted = &mcp.ElicitResult{Action: "accept", Content: map[string]any{}}

// connectToConfirming connects ada, who confirms everything, to a server whose tools ask her to.
func connectToConfirming(t *testing.T, weir *limitertest.Weir, version string, manualRounds bool) *caller {
	server := newServer(weir, &subjects.Check{User: "ada", Tenant: "slovan"})
	for _, name := range []string{"ask", "announce", "edit"} {
		mcp.AddTool(server, &mcp.Tool{Name: name}, confirmFirst)
	}
	near, far := mcp.NewInMemoryTransports()
	_, err := server.Connect(t.Context(), far, nil)
	testenv.Must(t, err)
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, &mcp.ClientOptions{
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) { return accepted, nil },
		MultiRoundTrip:     &mcp.MultiRoundTripOptions{Disabled: manualRounds},
	}).Connect(t.Context(), near, &mcp.ClientSessionOptions{ProtocolVersion: version})
	testenv.Must(t, err)
	t.Cleanup(func() { session.Close() })
	return &caller{t: t, session: session}
}

func TestACallThatAsksForInputIsChargedOnce(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"2025-11-25", "2026-07-28"} {
		t.Run(version, func(t *testing.T) {
			weir := limitertest.Start(t, twoCalls)
			ada := connectToConfirming(t, weir, version, false)
			ada.expect("announce", instructions{To: []string{"bo"}}, "done")
			// This is the last call that the limit admits, so a second charge would refuse it.
			ada.expect("ask", instructions{Tokens: []int64{93}}, "done")
			expectLeft(t, weir, subjects.Check{Tenant: "slovan", Units: map[string]int64{"tokens": 1}}, 49_900)
			ada.expect("edit", instructions{}, "Rate limit exceeded")
		})
	}
}

func TestAForgedOrReplayedRoundIsCharged(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoCalls)
	ada := connectToConfirming(t, weir, "2026-07-28", true)
	first := &mcp.CallToolParams{Name: "edit"}
	answer := &mcp.CallToolParams{Name: "edit", RequestState: "asked", InputResponses: mcp.InputResponseMap{"sure": accepted}}
	for _, step := range []struct {
		what    string
		params  *mcp.CallToolParams
		refused bool
		left    int64
	}{
		{"an answer to no question", answer, false, 1},
		{"the first round", first, false, 0},
		{"its answer", answer, false, 0},
		{"the same answer again", answer, true, 0},
	} {
		result, err := ada.session.CallTool(t.Context(), step.params)
		testenv.Must(t, err)
		if result.IsError != step.refused {
			t.Errorf("%s: got %+v", step.what, result)
		}
		expectLeft(t, weir, subjects.Check{User: "ada"}, step.left)
	}
}

func TestARoundOnAnotherReplicaIsNotChargedAndIsSettledThere(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoCalls)
	nc, err := nats.Connect(weir.Client.Conn().ConnectedUrl(), nats.InProcessServer(weir.Client.Conn().Opts.InProcessServer))
	testenv.Must(t, err)
	defer nc.Close()
	elsewhere := &limitertest.Weir{}
	elsewhere.Client, err = client.New(nc, client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	one, other := connectToConfirming(t, weir, "2026-07-28", true), connectToConfirming(t, elsewhere, "2026-07-28", true)
	params := &mcp.CallToolParams{Name: "ask", Arguments: instructions{Tokens: []int64{93}}}
	_, err = one.session.CallTool(t.Context(), params)
	testenv.Must(t, err)
	params.RequestState, params.InputResponses = "asked", mcp.InputResponseMap{"sure": accepted}
	for _, want := range []struct{ calls, tokens int64 }{{1, 49_900}, {0, 49_807}} { // The second is a replay.
		_, err = other.session.CallTool(t.Context(), params)
		testenv.Must(t, err)
		expectLeft(t, weir, subjects.Check{User: "ada"}, want.calls)
		expectLeft(t, weir, subjects.Check{Tenant: "slovan", Units: map[string]int64{"tokens": 1}}, want.tokens)
	}
}
