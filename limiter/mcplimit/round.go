package mcplimit

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/subjects"
)

// pausedCalls holds the calls whose tool has asked for more input. The whole process shares it,
// because a stateless application may build a new server, and a new middleware, for each request.
var pausedCalls = mcpcall.Rounds[*call]{SubjectPrefix: "ratelimit.v1.round.", Abandoned: (*call).abandon}

// round is one tools/call request. Most calls have one round. A tool that answers input_required is
// called again with the input, in a further round of the same call, which is not charged.
type round struct {
	request *mcp.CallToolRequest
	runTool func(context.Context) (mcp.Result, error)
	call    *call
	// number is how many rounds of the call came before this one.
	number int
}

// roundKey is the context key under which a running tool finds its round.
type roundKey struct{}

// resume replaces the round's new call by the paused one that the request continues, if there is one.
func (r *round) resume(ctx context.Context) {
	params := r.request.Params
	if params.RequestState == "" && len(params.InputResponses) == 0 {
		return
	}
	paused, number := pausedCalls.Resume(ctx, r.identify(), params.RequestState)
	if paused == nil {
		return
	}
	if paused.weir == nil {
		paused.takeOver(ctx, r.call)
	}
	r.call, r.number = paused, number
}

func (r *round) identify() mcpcall.Call {
	return mcpcall.NewCall(r.call.weir.Conn(), &r.call.check, r.request.Params.Name, r.request.Params.Arguments)
}

func (r *round) serve(ctx context.Context) (mcp.Result, error) {
	ctx = context.WithValue(ctx, roundKey{}, r)
	if r.call.broadcasts {
		return r.runThenCharge(ctx)
	}
	return r.chargeThenRun(ctx)
}

func (r *round) chargeThenRun(ctx context.Context) (mcp.Result, error) {
	c := r.call
	if r.number == 0 {
		if err := c.charge(ctx); err != nil {
			return r.cannotCheck(ctx, err)
		}
	}
	r.reportToHTTP()
	if r.number == 0 && c.decided().DelayMS > 0 {
		held, err := c.weir.Hold(ctx, c.check, *c.decided())
		if err != nil || !held.Allowed {
			c.settle(ctx, true) // The tool never ran.
		}
		if err != nil {
			return nil, err
		}
		c.record(held)
	}
	if !c.decided().Allowed {
		return r.refusal()
	}
	result, err := r.runTool(ctx)
	if !r.pauseIfInputIsNeeded(result) {
		// A cancelled call is not refunded, or cancelling would be a way to have work done for nothing.
		c.settle(ctx, toolFailed(result, err) && ctx.Err() == nil)
	}
	return r.withDecision(result), err
}

func toolFailed(result mcp.Result, err error) bool {
	toolResult, _ := result.(*mcp.CallToolResult)
	return err != nil || (toolResult != nil && toolResult.IsError)
}

// runThenCharge serves a tool that is charged by its broadcast. If the tool finishes without having
// broadcast, it is charged then as an ordinary call.
func (r *round) runThenCharge(ctx context.Context) (mcp.Result, error) {
	c := r.call
	// The tool may send progress before it broadcasts. Without a decision, httplimit would take that
	// for the answer to a call that never got here, and charge it.
	httpcall.HandBack(httpHeader(r.request), subjects.Decision{Allowed: true, Resource: c.check.Resource})
	result, err := r.runTool(ctx)
	if r.pauseIfInputIsNeeded(result) {
		return r.withDecision(result), err
	}
	if c.decided() == nil {
		if err := c.charge(context.WithoutCancel(ctx)); err != nil {
			return r.cannotCheck(ctx, err)
		}
		r.reportToHTTP()
	}
	if !c.decided().Allowed {
		return r.refusal()
	}
	return r.withDecision(result), err
}

// pauseIfInputIsNeeded keeps the call for its next round if the result asks for one, and says so.
func (r *round) pauseIfInputIsNeeded(result mcp.Result) bool {
	toolResult, _ := result.(*mcp.CallToolResult)
	if toolResult == nil || !toolResult.NeedsInput() {
		return false
	}
	pausedCalls.Pause(r.identify(), toolResult.RequestState, r.number, r.call)
	return true
}

// reportToHTTP gives the call's decision to httplimit, which writes the response's headers.
func (r *round) reportToHTTP() {
	if decision := r.call.decided(); decision != nil {
		httpcall.HandBack(httpHeader(r.request), *decision)
	}
}

func (r *round) refusal() (mcp.Result, error) {
	return r.errorResult(mcpcall.Explain(&r.call.check, r.call.decided()))
}

// cannotCheck answers a call that got no decision, because its check was wrong or it was cancelled.
func (r *round) cannotCheck(ctx context.Context, err error) (mcp.Result, error) {
	rejection, ok := errors.AsType[*subjects.Error](err)
	if !ok {
		return nil, err
	}
	r.call.log.ErrorContext(ctx, "Weir rejected a check", "resource", r.call.check.Resource, "error", err)
	return r.errorResult(mcpcall.CannotCheck(rejection))
}

// errorResult makes a result that shows text to the model. It is decoded from JSON because that is
// the only way to set its resultType, which the SDK sets only on results that come from a tool.
func (r *round) errorResult(text string) (mcp.Result, error) {
	result := new(mcp.CallToolResult)
	if err := json.Unmarshal(mcpcall.ErrorResult(text, nil, r.request.ProtocolVersion()), result); err != nil {
		return nil, err
	}
	return r.withDecision(result), nil
}

// withDecision adds the call's decision to a result's _meta. It copies the result, since a tool may
// return the same one to every caller.
func (r *round) withDecision(result mcp.Result) mcp.Result {
	original, _ := result.(*mcp.CallToolResult)
	decision := r.call.decided()
	if original == nil || decision == nil {
		return result
	}
	shown := mcpcall.ForMeta(*decision)
	if r.call.showGates {
		shown.Gates = decision.Gates
	}
	marked := *original
	marked.Meta = mcp.Meta{}
	maps.Copy(marked.Meta, original.Meta)
	marked.Meta[DecisionKey] = &shown
	return &marked
}

// httpHeader is nil for a request that did not come over streamable HTTP.
func httpHeader(request *mcp.CallToolRequest) http.Header {
	if request.Extra == nil {
		return nil
	}
	return request.Extra.Header
}
