package gateway

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/gateway/internal/mcpwire"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// mcpRequest is an admission on an MCP route.
type mcpRequest struct {
	*admission
	route.Match

	// passed holds the messages that go on to the server, and answers the gateway's replies to the rest.
	passed, answers []json.RawMessage
	// calls holds the admitted tool calls by their ids, in case one of them asks for input.
	calls   map[string]admittedCall
	delayMS int64
}

type admittedCall struct {
	mcpcall.Call
	round int
}

// serveMCP charges each tool call as its own resource, and other messages as the route's.
func (a *admission) serveMCP(match route.Match) {
	m := &mcpRequest{admission: a, Match: match, calls: map[string]admittedCall{}}
	a.showUncounted(match.Check.Resource)
	switch {
	case upstream.IsWebSocket(a.r):
		a.reject(http.StatusBadRequest, "tool calls inside a WebSocket cannot be counted; use streamable HTTP")
	case a.r.Method == http.MethodPost:
		m.servePost()
	case a.r.ContentLength != 0:
		a.reject(http.StatusBadRequest, "on an MCP route, only a POST may have a body")
	default:
		m.serveWithoutBody()
	}
}

// serveWithoutBody serves the GET that opens a listening stream, and the DELETE that ends a session.
func (m *mcpRequest) serveWithoutBody() {
	if m.r.Method == http.MethodGet && !m.startListening() {
		return
	}
	if m.isFree(nil) || m.charge(m.Check) {
		m.forward(nil)
	}
}

// startListening takes the lease of a stream on which the client waits for the server's messages.
func (m *mcpRequest) startListening() bool {
	check := m.Check
	check.Resource = route.StreamResource
	return m.takeLease(check)
}

// isFree says whether a message only keeps its session working, and is within the wide guard on those.
func (m *mcpRequest) isFree(message json.RawMessage) bool {
	return mcpcall.KeepsSession(m.r.Method, message) && m.mcp.guard.Allow(&m.Check)
}

func (m *mcpRequest) servePost() {
	messages, batch, ok := m.readMessages()
	if !ok || !m.chargeOtherMessages(messages) {
		return
	}
	editor := &mcpwire.Editor{}
	for _, message := range messages {
		switch {
		case message.Call != nil:
			editor.InputRequired = m.pause
			if !m.chargeCall(message) {
				return
			}
			continue
		case message.Method == mcpwire.ListTools && mcpcall.IsAgent(&m.Check):
			editor.ToolListed = func(tool string, own bool) { m.mcp.ownIntent.set(m.Route.Path, tool, own) }
		}
		m.passed = append(m.passed, message.Raw)
	}
	if len(m.passed) == 0 {
		m.answerAlone(batch)
		return
	}
	if !m.wait(m.delayMS) {
		return
	}
	body := mcpwire.Join(m.passed, batch)
	m.r, m.bodyInMemory = m.r.Clone(m.r.Context()), true
	m.r.Body, m.r.ContentLength, m.r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
	if editor.InputRequired == nil && editor.ToolListed == nil {
		m.forward(nil)
		return
	}
	m.r.Header.Del("Accept-Encoding") // The response has to be readable here.
	editor.Answers = m.answers
	m.forward(editor.Edit)
}

// chargeOtherMessages charges all that is not a tool call in one check. A refusal is that of the whole
// request, since only a tool call has a result in which a model can read one.
func (m *mcpRequest) chargeOtherMessages(messages []*mcpwire.Message) bool {
	var charged int64
	for _, message := range messages {
		if message.Method == mcpwire.Listen && m.lease == nil && !m.startListening() {
			return false
		}
		if message.Call == nil && !m.isFree(message.Raw) {
			charged++
		}
	}
	check := m.Check
	check.Cost = charged * max(1, check.Cost)
	return charged == 0 || m.charge(check)
}

// chargeCall passes a tool call on, or answers it with a result that the model can read. It returns
// false only if the client has gone.
func (m *mcpRequest) chargeCall(message *mcpwire.Message) bool {
	call, check := message.Call, m.describeCall(message.Call.Tool)
	message.SetArguments(mcpcall.TakeIntent(&check, call.Intent, call.Arguments, m.mcp.ownIntent.has(m.Route.Path, call.Tool)))
	admitted := admittedCall{Call: mcpcall.Call{Check: &check, Tool: call.Tool, Arguments: call.Arguments}}
	if call.Continues {
		_, admitted.round = m.mcp.rounds.Resume(admitted.Call, call.RequestState)
	}
	if admitted.round == 0 {
		version := cmp.Or(call.Version, m.r.Header.Get("Mcp-Protocol-Version"))
		decision, err := m.rules.client.Check(m.r.Context(), check)
		if rejection, rejected := errors.AsType[*subjects.Error](err); rejected {
			m.answer(message, mcpcall.ErrorResult(mcpcall.CannotCheck(rejection), nil, version))
			return true
		}
		if err != nil {
			return m.fail(err)
		}
		if !decision.Allowed {
			m.shown = decision
			m.answer(message, mcpcall.ErrorResult(mcpcall.Explain(&check, &decision), &decision, version))
			return true
		}
		if m.shown.Allowed {
			m.show(&decision)
		}
		m.delayMS = max(m.delayMS, decision.DelayMS)
	}
	m.calls[string(message.ID)] = admitted
	m.passed = append(m.passed, message.Raw)
	return true
}

func (m *mcpRequest) describeCall(tool string) subjects.Check {
	charge, check := chargeOfTool(m.Route, tool), m.Check
	check.Resource, check.Operation = cmp.Or(charge.Resource, mcpcall.Resource(tool)), cmp.Or(charge.Operation, "write")
	check.Service, check.Cost, check.Detail = cmp.Or(charge.Service, check.Service), cmp.Or(charge.Cost, check.Cost), true
	return check
}

// chargeOfTool also finds a tool by its name in another case, which some servers would run. Since that
// could as well be another tool, it never counts as a mere read.
func chargeOfTool(mcpRoute *policy.Route, tool string) policy.Charge {
	if charge, listed := mcpRoute.Tools[tool]; listed {
		return charge
	}
	for name, charge := range mcpRoute.Tools {
		if strings.EqualFold(name, strings.TrimSpace(tool)) {
			if strings.EqualFold(charge.Operation, "read") {
				charge.Operation = ""
			}
			return charge
		}
	}
	return policy.Charge{}
}

func (m *mcpRequest) answer(message *mcpwire.Message, result json.RawMessage) {
	if message.ID != nil {
		m.answers = append(m.answers, message.Answer(result))
	}
}

// pause lets the next round of a call that asked for input pass without a charge.
func (m *mcpRequest) pause(id json.RawMessage, requestState string) {
	if call, known := m.calls[string(id)]; known {
		delete(m.calls, string(id))
		m.mcp.rounds.Pause(call.Call, requestState, call.round, struct{}{})
	}
}

// answerAlone responds to a request of which nothing is passed on.
func (m *mcpRequest) answerAlone(batch bool) {
	if m.shown.Allowed {
		m.end(admin.Rejected)
	} else {
		m.end(admin.Refused)
	}
	if len(m.answers) == 0 { // The calls had no ids, so they cannot be given results.
		m.w.WriteHeader(http.StatusAccepted)
		return
	}
	m.w.Header().Set("Content-Type", "application/json")
	_, _ = m.w.Write(mcpwire.Join(m.answers, batch)) // If the client has gone, there is nobody to tell.
}
