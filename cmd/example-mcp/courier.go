package main

import (
	"context"
	"encoding/json"
	"log/slog"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/mcplimit"
	"github.com/weir/weir/subjects"
)

const service = "courier-mcp"

// newServer takes each caller's identity from identify or, if that is nil, from the verified token.
func newServer(weir *client.Client, identify func(context.Context, *mcp.CallToolRequest) subjects.Check) *mcp.Server {
	server := mcp.NewServer(&mcp.Implementation{Name: service, Version: "1"}, nil)
	server.AddReceivingMiddleware(mcplimit.Middleware(weir, mcplimit.Config{
		Service:  service,
		Identify: identify,
		Tools: map[string]mcplimit.Tool{
			"broadcast": {Broadcasts: true},
			"summarize": {Units: map[string]int64{"tokens": 4000}},
		},
	}))
	mcp.AddTool(server, &mcp.Tool{Name: "send_message", Description: "Send a message to one person."}, sendMessage)
	mcp.AddTool(server, &mcp.Tool{Name: "broadcast", Description: "Send one message to many people."}, broadcast)
	mcp.AddTool(server, &mcp.Tool{
		Name: "summarize", Description: "Shorten a text to its opening words.",
		Annotations: &mcp.ToolAnnotations{ReadOnlyHint: true},
	}, summarize)
	return server
}

type message struct {
	To   string `json:"to"`
	Text string `json:"text"`
}

type sent struct {
	Recipients int `json:"recipients"`
}

// sendMessage writes the message to the log. Like most tools, it needs to know nothing about limits.
func sendMessage(ctx context.Context, _ *mcp.CallToolRequest, in message) (*mcp.CallToolResult, sent, error) {
	slog.InfoContext(ctx, "message", "to", in.To, "text", in.Text)
	return nil, sent{Recipients: 1}, nil
}

type announcement struct {
	To   []string `json:"to"`
	Text string   `json:"text"`
}

func broadcast(ctx context.Context, _ *mcp.CallToolRequest, in announcement) (*mcp.CallToolResult, sent, error) {
	payload, err := json.Marshal(document{Text: in.Text})
	if err != nil {
		return nil, sent{}, err
	}
	recipients, err := mcplimit.Broadcast(ctx, in.To, payload)
	return nil, sent{Recipients: recipients}, err
}

type document struct {
	Text string `json:"text"`
}

// summarize keeps the first words, where a real server would ask a model. It counts each word that it
// reads or writes as one token.
func summarize(ctx context.Context, _ *mcp.CallToolRequest, in document) (*mcp.CallToolResult, document, error) {
	const summaryWords = 12
	read := strings.Fields(in.Text)
	written := read[:min(len(read), summaryWords)]
	err := mcplimit.Report(ctx, "tokens", int64(len(read)+len(written)))
	return nil, document{Text: strings.Join(written, " ")}, err
}
