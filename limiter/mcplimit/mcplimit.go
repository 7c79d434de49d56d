// Package mcplimit limits the tool calls of a server built on the official Go MCP SDK.
//
// A refused call gets an isError result that says what is spent and how long to wait. Clients show
// such a result to the model, whereas they drop the body of a 429. Each result carries its decision
// in _meta, under [DecisionKey].
package mcplimit

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	weircheck "github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

// Keys of _meta.
const (
	// IntentKey holds, in a request, an AI agent's purpose: up to 64 of A-Z a-z 0-9 _ . -
	// A caller with the scope mcp.ai_agent may give it as an argument of the same name instead.
	IntentKey = mcpcall.Intent
	// DecisionKey holds, in a result, the [subjects.Decision].
	DecisionKey = mcpcall.DecisionKey
)

// Config is the middleware's settings. The zero value works.
type Config struct {
	// Service is the server's name in the policy, such as courier-mcp.
	Service string
	// Tools describes, by name, the tools for which the defaults are not enough.
	Tools map[string]Tool
	// Identify says who makes a call. The default is [FromToken] for a call with a verified token,
	// and the user "local" for one that did not come over streamable HTTP.
	//
	// It is also asked who makes a tools/list, with a request that names no tool, because only AI
	// agents are offered the intent argument.
	Identify func(context.Context, *mcp.CallToolRequest) subjects.Check
	// Logger is told of malformed checks, lost settlements and unconfirmed broadcasts. The default
	// is [slog.Default].
	Logger *slog.Logger
	// ReportLoad reports, under the name Service, how long tools run and how many of their calls end in an
	// error. The policy's adaptive limits follow such reports.
	ReportLoad bool
}

// Tool says how a tool is charged.
type Tool struct {
	// Resource defaults to mcp.tool.<name>.
	Resource string
	// Operation defaults to read if the tool has readOnlyHint, and otherwise to write.
	Operation string
	// Units are reserved for each call, such as an estimate of its tokens. See [Report].
	Units map[string]int64
	// Model names the model that the tool calls, so that Weir can price the tokens which it reports.
	Model string
	// Measure gives the units that depend on a call's arguments, which are not yet validated.
	Measure func(arguments json.RawMessage) map[string]int64
	// Broadcasts leaves the charge to the tool's call of [Broadcast], so the tool runs before any
	// check and should do nothing else first. If it does not broadcast, it is charged as it returns.
	Broadcasts bool
}

// Middleware checks every tools/call. Give it to [mcp.Server.AddReceivingMiddleware]. Over HTTP, wrap
// the handler in httplimit's MCP, so that checks have the client's address.
func Middleware(weir *client.Client, cfg Config) mcp.Middleware {
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	if cfg.Identify == nil {
		cfg.Identify = identifyByToken
	}
	if cfg.ReportLoad && cfg.Service == "" {
		cfg.Logger.Error("mcplimit.Config.ReportLoad needs Service, the name to report under; no load is reported")
		cfg.ReportLoad = false
	}
	warnOfNoIdentity := new(sync.Once)
	return func(next mcp.MethodHandler) mcp.MethodHandler {
		server := &limitedServer{
			weir: weir, cfg: cfg, next: next,
			catalog: toolCatalog{server: next}, warnOfNoIdentity: warnOfNoIdentity,
		}
		return server.handle
	}
}

// limitedServer is the middleware as it is installed on one server.
type limitedServer struct {
	weir             *client.Client
	cfg              Config
	next             mcp.MethodHandler
	catalog          toolCatalog
	warnOfNoIdentity *sync.Once
}

func (s *limitedServer) handle(ctx context.Context, method string, request mcp.Request) (mcp.Result, error) {
	switch request := request.(type) {
	case *mcp.ListToolsRequest:
		return s.listTools(ctx, method, request)
	case *mcp.CallToolRequest:
		if request.Params != nil {
			return s.callTool(ctx, method, request)
		}
	}
	return s.next(ctx, method, request)
}

func (s *limitedServer) listTools(ctx context.Context, method string, request *mcp.ListToolsRequest) (mcp.Result, error) {
	result, err := s.next(ctx, method, request)
	page, _ := result.(*mcp.ListToolsResult)
	if err != nil || page == nil {
		return result, err
	}
	asCall := &mcp.CallToolRequest{Session: request.Session, Extra: request.Extra, Params: new(mcp.CallToolParamsRaw)}
	if request.Params != nil {
		asCall.Params.Meta = request.Params.Meta
	}
	if caller := s.cfg.Identify(ctx, asCall); mcpcall.IsAgent(&caller) {
		return declareIntent(page), nil
	}
	return page, nil
}

func (s *limitedServer) callTool(ctx context.Context, method string, request *mcp.CallToolRequest) (mcp.Result, error) {
	check, arguments := s.describe(ctx, request)
	// The request is copied, since other middleware may still want the arguments as they were sent.
	forTool, params := *request, *request.Params
	params.Arguments = arguments
	forTool.Params = &params

	r := &round{request: &forTool, runTool: func(ctx context.Context) (mcp.Result, error) { return s.next(ctx, method, &forTool) }}
	r.call = newCall(s.weir, s.cfg.Logger, check, s.cfg.Tools[params.Name].Broadcasts)
	r.resume(ctx)
	if s.cfg.ReportLoad {
		s.reportLoad(r)
	}
	return r.serve(ctx)
}

// describe makes the check for a call. It also returns the arguments that the tool is to be given,
// which lack an agent's intent.
func (s *limitedServer) describe(ctx context.Context, request *mcp.CallToolRequest) (subjects.Check, json.RawMessage) {
	check, tool := s.cfg.Identify(ctx, request), s.cfg.Tools[request.Params.Name]
	if tool.Operation == "" {
		tool.Operation = mcpcall.Operation(s.catalog.lookUp(ctx, request).readOnly)
	}
	address := httpcall.HandedAddress(httpHeader(request))
	check.Resource = cmp.Or(tool.Resource, mcpcall.Resource(request.Params.Name))
	check.Operation = tool.Operation
	check.Service = cmp.Or(check.Service, s.cfg.Service)
	check.IP = cmp.Or(check.IP, address)
	check.Headers = address != "" // Only httplimit gives an address, and only it can use the headers.

	metaIntent, _ := request.Params.Meta[IntentKey].(string)
	toolHasOwn := mcpcall.IsAgent(&check) && s.catalog.lookUp(ctx, request).hasOwnIntent()
	arguments := mcpcall.TakeIntent(&check, metaIntent, request.Params.Arguments, toolHasOwn)

	units := map[string]int64{}
	maps.Copy(units, check.Units)
	maps.Copy(units, tool.Units)
	if tool.Measure != nil {
		maps.Copy(units, tool.Measure(arguments))
	}
	check.Units = units
	if tool.Model != "" {
		setModel(&check, tool.Model)
	}

	if cmp.Or(check.APIKey, check.User, check.Token, check.Tenant, check.IP) == "" {
		s.warnOfNoIdentity.Do(func() {
			s.cfg.Logger.WarnContext(ctx, "a tool call has neither an identity nor an address, so no limit per caller applies: "+
				"verify a bearer token, or wrap the handler in httplimit's MCP")
		})
	}
	return check, arguments
}

// reportLoad makes a round report how long its tool runs, and whether it fails.
func (s *limitedServer) reportLoad(r *round) {
	runTool := r.runTool
	r.runTool = func(ctx context.Context) (mcp.Result, error) {
		started := time.Now()
		result, err := runTool(ctx)
		decision := r.call.decided()
		if refusedBroadcast := decision != nil && !decision.Allowed; !refusedBroadcast && !wasMalformed(result, err) {
			s.weir.ReportCall(s.cfg.Service, time.Since(started), toolFailed(result, err) && !errors.Is(ctx.Err(), context.Canceled))
		}
		return result, err
	}
}

// wasMalformed says that the SDK rejected a call, for its tool's name or its arguments. Such a call says
// nothing of the server's load, and anyone could make many.
func wasMalformed(result mcp.Result, err error) bool {
	if rejection, ok := errors.AsType[*jsonrpc.Error](err); ok {
		return rejection.Code == jsonrpc.CodeInvalidParams
	}
	toolResult, _ := result.(*mcp.CallToolResult)
	return toolResult != nil && toolResult.GetError() != nil && strings.HasPrefix(toolResult.GetError().Error(), `validating "arguments"`)
}

// setModel names a check's model, and reserves 0 tokens unless it reserves some, so that the tool can report them.
func setModel(c *subjects.Check, model string) {
	attrs := map[string]string{} // Identify may give every call the same map.
	maps.Copy(attrs, c.Attrs)
	attrs[subjects.ModelAttr], c.Attrs = model, attrs
	if !weircheck.HasTokens(c.Units) {
		c.Units[subjects.Tokens] = 0
	}
}
