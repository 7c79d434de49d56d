package gateway

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/identity"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// Only a limiter knows the issued keys. The gateway learns of a request's key from the decision on it.

// caller is who makes a request, before any route has added to that.
type caller struct {
	check subjects.Check
	// key is set once a decision has shown that Weir issued the request's key, and judged once there is any decision.
	key    *subjects.Key
	judged bool
}

func (c *caller) learn(decision *subjects.Decision) {
	if c.judged = true; decision.Key != nil {
		c.key = decision.Key
	}
}

// peekAtKey asks about the key of a request on which there is no decision, such as an MCP message that costs
// nothing. It returns the refusal if the key must not pass.
func (a *admission) peekAtKey() (refusal *subjects.Decision, err error) {
	if a.caller.judged || a.caller.check.APIKey == "" {
		return nil, nil
	}
	peek := a.caller.check
	peek.Resource = route.HTTPResource
	decision, err := a.rules.client.Peek(a.r.Context(), peek)
	unanswered := decision.Reason == subjects.StoreUnavailable && decision.Rule == ""
	if decision.Reason == subjects.InvalidKey || (unanswered && a.rules.policy.Gateway.RejectsUnknownKeys()) {
		return &decision, nil
	}
	a.caller.learn(&decision)
	return nil, err
}

// vetKey lets no request reach the app whose key has not been judged.
func (a *admission) vetKey() bool {
	refusal, err := a.peekAtKey()
	return (refusal == nil && err == nil) || a.accept(refusal, err)
}

// vetKeyBesideToken judges any key that came with a verified token, since the app may go by either. An issued key
// joins the check, so that the owner of whom the app is told is the one who pays. Any other leaves it the token's.
func (a *admission) vetKeyBesideToken(hash string) bool {
	if hash == "" {
		return true
	}
	byToken := a.caller.check
	a.caller.check = identity.WithKey(byToken, hash)
	passes := a.vetKey()
	if a.caller.key == nil {
		a.caller.check = byToken
	}
	return passes
}

// matchRoutes is [route.Table.Match], except that a request need not have a field that its issued key gives.
func (a *admission) matchRoutes(request route.Request) ([]route.Match, error) {
	known := a.caller.check
	matches, err := a.rules.routes.Match(request, known)
	if err == nil || a.answered || !a.rules.routes.HasFields() || !a.vetKey() || a.caller.key == nil {
		return matches, err
	}
	known.Tenant, known.User = a.caller.key.Tenant, a.caller.key.User
	return a.rules.routes.Match(request, known)
}

// serveUsage tells a caller what it has used. It goes by the token or the key alone: anything else in the
// request could name another caller, and an address is shared with others.
func (a *admission) serveUsage() {
	const needsCredential = "this needs a verified token or an issued API key"
	who := a.caller.check
	who.IP = ""
	if who.APIKey == "" && who.Attrs[check.Credential] != identity.JWT {
		a.end(admin.Refused)
		httpcall.Unauthorized(a.w, needsCredential)
		return
	}
	if a.r.Method != http.MethodGet && a.r.Method != http.MethodHead {
		a.w.Header().Set("Allow", "GET, HEAD")
		a.reject(http.StatusMethodNotAllowed, "ask for usage with GET")
		return
	}
	ctx, cancel := context.WithTimeout(a.r.Context(), a.Bounds.Check)
	defer cancel()
	reply, err := rpc.Call[subjects.UsageReply](ctx, a.NATS, subjects.UsageSubject, who)
	fault, _ := errors.AsType[*subjects.Error](err)
	switch {
	case fault != nil && fault.Code == subjects.KeyRefused, err == nil && who.APIKey != "" && reply.Key == nil:
		a.end(admin.Refused)
		httpcall.Unauthorized(a.w, needsCredential)
	case err != nil:
		a.end(admin.Failed)
		httpcall.Problem(a.w, http.StatusServiceUnavailable, httpcall.Unavailable)
	default:
		a.end(admin.Allowed)
		a.w.Header().Set("Content-Type", "application/json")
		a.w.Header().Set("Cache-Control", "no-store")
		_ = json.NewEncoder(a.w).Encode(reply) // If the client has gone, there is nobody to tell.
	}
}
