package mcplimit

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/weir/weir/subjects"
)

func (c *call) refuse(decision *subjects.Decision) mcp.Result {
	return withDecision(failure(c.explain(decision)), decision)
}

// reject answers a call that could not be judged. The message lets a model correct its intent.
func (c *call) reject(ctx context.Context, err error) (mcp.Result, error) {
	coded, ok := errors.AsType[*subjects.Error](err)
	if !ok {
		return nil, err
	}
	c.log.ErrorContext(ctx, "Weir rejected a check", "resource", c.check.Resource, "error", err)
	return failure("Cannot check the rate limit: " + coded.Message), nil
}

// explain tells a model what happened and what to do about it.
func (c *call) explain(d *subjects.Decision) string {
	retry := "Try again later."
	if seconds := (d.RetryAfterMS + 999) / 1000; seconds == 1 {
		retry = "Try again in 1 second."
	} else if seconds > 1 {
		retry = fmt.Sprintf("Try again in %d seconds.", seconds)
	}
	switch d.Reason {
	case subjects.Forbidden:
		if c.check.Intent == "" {
			return fmt.Sprintf("Forbidden by rule %s: the call lacks a required scope, or an intent in _meta.%s. Waiting will not help.", d.Rule, IntentKey)
		}
		return fmt.Sprintf("Forbidden by rule %s. Waiting will not help.", d.Rule)
	case subjects.OverCapacity:
		return fmt.Sprintf("The call asks for more than rule %s ever allows. Waiting will not help; ask for less.", d.Rule)
	case subjects.Overloaded, subjects.StoreUnavailable:
		return "The service is unavailable. " + retry
	default:
		return fmt.Sprintf("Rate limit exceeded for %s. %s", d.Resource, retry)
	}
}

func failure(text string) *mcp.CallToolResult {
	return &mcp.CallToolResult{IsError: true, Content: []mcp.Content{&mcp.TextContent{Text: text}}}
}

func isError(result mcp.Result) bool {
	toolResult, _ := result.(*mcp.CallToolResult)
	return toolResult != nil && toolResult.IsError
}

// withDecision copies the result, since a tool may return the same one to every caller.
func withDecision(result mcp.Result, decision *subjects.Decision) mcp.Result {
	original, _ := result.(*mcp.CallToolResult)
	if original == nil {
		return result
	}
	marked := *original
	marked.Meta = mcp.Meta{}
	maps.Copy(marked.Meta, original.Meta)
	marked.Meta[DecisionKey] = decision
	return &marked
}
