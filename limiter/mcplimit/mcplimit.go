// Package mcplimit limits the tool calls of a server built on the official Go MCP SDK.
//
// A refused call gets an isError result that gives the wait, because clients show that to the model,
// whereas they drop the body of a 429. Each result carries its decision in _meta, under [DecisionKey].
package mcplimit

import (
	"cmp"
	"context"
	"encoding/json"
	"log/slog"
	"maps"
	"strings"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/handoff"
	"github.com/weir/weir/subjects"
)

// Keys of _meta.
const (
	// IntentKey holds, in a request, an AI agent's purpose: up to 64 of A-Z a-z 0-9 _ . -
	IntentKey = "intent"
	// DecisionKey holds, in a result, the [subjects.Decision].
	DecisionKey = "weir/decision"
)

// Config is the middleware's settings. The zero value works.
type Config struct {
	// Service is the server's name in the policy, such as courier-mcp.
	Service string
	// Tools describes, by name, the tools for which the defaults are not enough.
	Tools map[string]Tool
	// Identify says who makes a call. The default is [FromToken] for a call with a verified token,
	// and the user "local" for one that did not come over streamable HTTP.
	Identify func(context.Context, *mcp.CallToolRequest) subjects.Check
	// Logger is told of malformed checks, lost settlements and unconfirmed broadcasts. The default
	// is [slog.Default].
	Logger *slog.Logger
}

// Tool says how a tool is charged.
type Tool struct {
	// Resource defaults to mcp.tool.<name>.
	Resource string
	// Operation defaults to read if the tool has readOnlyHint, and otherwise to write.
	Operation string
	// Units are reserved for each call, such as an estimate of its tokens. See [Report].
	Units map[string]int64
	// Measure gives the units that depend on a call's arguments, which are not yet validated.
	Measure func(arguments json.RawMessage) map[string]int64
	// Broadcasts leaves the charge to the tool's call of [Broadcast], so the tool runs before any
	// check and should do nothing else first. If it does not broadcast, it is charged as it returns.
	Broadcasts bool
}

// Middleware checks every tools/call. Give it to [mcp.Server.AddReceivingMiddleware]. Over HTTP, wrap
// the handler in httplimit's MCP, so that checks have the client's address.
func Middleware(weir *client.Client, cfg Config) mcp.Middleware {
	l := &limiter{weir: weir, cfg: cfg, log: cmp.Or(cfg.Logger, slog.Default())}
	return func(next mcp.MethodHandler) mcp.MethodHandler {
		hints := &hints{list: next}
		return func(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
			toolCall, ok := request.(*mcp.CallToolRequest)
			if !ok || toolCall.Params == nil {
				return next(ctx, method, request)
			}
			tool := cfg.Tools[toolCall.Params.Name]
			if tool.Operation == "" {
				tool.Operation = hints.operation(ctx, toolCall)
			}
			c := &call{limiter: l, broadcasts: tool.Broadcasts}
			if toolCall.Extra != nil {
				c.header = toolCall.Extra.Header
			}
			c.check = l.describe(ctx, toolCall, tool, handoff.Address(c.header))
			return c.serve(ctx, func(ctx context.Context) (mcp.Result, error) { return next(ctx, method, request) })
		}
	}
}

type limiter struct {
	weir       *client.Client
	cfg        Config
	log        *slog.Logger
	warnNobody sync.Once
}

// maxNameBytes is the longest tool name that MCP allows.
const maxNameBytes = 128

func (l *limiter) describe(ctx context.Context, request *mcp.CallToolRequest, tool Tool, address string) subjects.Check {
	identify := l.cfg.Identify
	if identify == nil {
		identify = identifyByToken
	}
	check, name := identify(ctx, request), request.Params.Name
	if len(name) > maxNameBytes {
		name = "unknown"
	}
	check.Resource, check.Operation = cmp.Or(tool.Resource, "mcp.tool."+name), tool.Operation
	check.Service, check.IP, check.Headers = cmp.Or(check.Service, l.cfg.Service), cmp.Or(check.IP, address), address != ""
	if intent, ok := request.Params.Meta[IntentKey].(string); ok {
		check.Intent = cmp.Or(check.Intent, strings.TrimSpace(intent))
	}
	units := map[string]int64{}
	maps.Copy(units, check.Units)
	maps.Copy(units, tool.Units)
	if tool.Measure != nil {
		maps.Copy(units, tool.Measure(request.Params.Arguments))
	}
	check.Units = units
	if cmp.Or(check.APIKey, check.User, check.Token, check.Tenant, check.IP) == "" {
		l.warnNobody.Do(func() {
			l.log.WarnContext(ctx, "a tool call has neither an identity nor an address, so no limit per caller applies: "+
				"verify a bearer token, or wrap the handler in httplimit's MCP")
		})
	}
	return check
}
