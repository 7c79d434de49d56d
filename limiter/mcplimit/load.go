package mcplimit

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
)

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
