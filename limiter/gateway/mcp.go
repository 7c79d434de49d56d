package gateway

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"strings"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/gateway/internal/mcpwire"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/httpcall"
	"github.com/weir/weir/limiter/internal/mcpcall"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// mcpState is what a replica remembers between MCP requests. It outlives a reload of the policy.
type mcpState struct {
	guard  mcpcall.SessionGuard
	rounds mcpcall.Rounds[struct{}]
	tools  toolCatalog
}

// mcpRequest is an admission on an MCP route.
type mcpRequest struct {
	*admission
	route.Match

	// passed holds the messages that go on to the server, and answers the gateway's replies to the rest.
	passed, answers []json.RawMessage
	// calls holds the admitted tool calls by their ids, in case one of them asks for input.
	calls map[string]admittedCall
	turns []turn
	// listed says that the proxy has already tried to list the tools for this request.
	listed bool
}

type admittedCall struct {
	mcpcall.Call
	round int
}

func (a *admission) newMCPRequest(match route.Match) *mcpRequest {
	a.showUncounted(match.Check.Resource)
	return &mcpRequest{admission: a, Match: match, calls: map[string]admittedCall{}}
}

// serveBesideMCP serves a request with a body on another route of an app that has an MCP route. Many servers
// run a tool call on whatever path it arrives, so one that is found here is charged as it would be there.
func (a *admission) serveBesideMCP(match route.Match) {
	if err := mcpwire.CheckDetectable(a.r.Header); err != nil {
		a.reject(http.StatusUnsupportedMediaType, err.Error())
		return
	}
	var detector mcpwire.Detector
	body := a.holdBody(match.Check.IP)
	defer body.release()
	awaited := maxAwaitedBytes
	if upstream.IsGRPC(a.r) {
		awaited = 0 // In a stream the server may speak first, so the body is only guarded on its way.
	}
	switch {
	case !a.readUntil(body, awaited, detector.Scan):
	case !detector.Found:
		body.rest = detector.Guard(body.rest)
		a.passOn(body, body.data)
		a.servePlain(match)
	case !match.IsRouted() || a.chargeMatch(match):
		a.newMCPRequest(match.AsMCP(a.rules.apps.mcpRoutes[a.upstream.Origin()])).serveMessages(body)
	}
}

// maxAwaitedBytes is how much JSON is read, on a route that is not for MCP, before it is taken for an
// ordinary request. It is within what any request may hold, so such uploads never wait for the budget.
// A tool call that names its method only after that is cut off.
const maxAwaitedBytes = freeBodyBytes

// serveMCP charges each tool call as its own resource, and other messages as the route's.
func (a *admission) serveMCP(match route.Match) {
	m := a.newMCPRequest(match)
	switch {
	case upstream.IsWebSocket(a.r):
		a.reject(http.StatusBadRequest, "tool calls inside a WebSocket cannot be counted; use streamable HTTP")
	case a.r.Method == http.MethodPost:
		body := a.holdBody(match.Check.IP)
		defer body.release()
		m.serveMessages(body)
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
	if m.isFree(nil) || m.admit(m.Check) {
		m.forwardInPlace(nil, false)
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
	return m.mcp.guard.IsFree(m.r.Context(), m.rules.client, mcpcall.ErrandOf(m.r.Method, message), &m.Check)
}

// readMessages reads and parses the request's body, or rejects the request.
func (m *mcpRequest) readMessages(body *heldBody) (messages []*mcpwire.Message, batch, ok bool) {
	if err := mcpwire.CheckEncoding(m.r.Header); err != nil {
		return nil, false, m.reject(http.StatusUnsupportedMediaType, err.Error())
	}
	if !m.readWhole(body, mcpwire.MaxBodyBytes) {
		return nil, false, false
	}
	messages, batch, err := mcpwire.Parse(body.data)
	if err != nil {
		return nil, false, m.reject(http.StatusBadRequest, err.Error())
	}
	return messages, batch, true
}

func (m *mcpRequest) serveMessages(body *heldBody) {
	messages, batch, ok := m.readMessages(body)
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
		case message.Method == mcpwire.ListTools:
			editor.DeclareIntent = mcpcall.IsAgent(&m.Check)
			editor.Listed = func(tools map[string]mcpwire.Traits, _ string) { m.mcp.tools.learn(m.server(), tools, m.Now()) }
		}
		m.passed = append(m.passed, message.Raw)
	}
	if len(m.passed) == 0 {
		m.answerAlone(batch)
		return
	}
	if !m.holdForLast(m.turns) {
		return
	}
	m.passOn(body, mcpwire.Join(m.passed, batch))
	m.passed = nil // The server may work for long, and the body must not stay in memory meanwhile.
	if editor.InputRequired == nil && editor.Listed == nil {
		m.forwardInPlace(nil, false)
		return
	}
	m.r.Header.Del("Accept-Encoding") // The response has to be readable here.
	response := m.bodies.roomFor(m.Check.IP)
	defer response.release()
	editor.Answers, editor.Hold = m.answers, response.grow
	m.forwardInPlace(editor.Edit, len(m.calls) > 0) // A server sends the header of its events before it runs the tool.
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
	return charged == 0 || m.admit(check)
}

// admit charges what is not a tool call. A listening stream has its lease already.
func (m *mcpRequest) admit(check subjects.Check) bool {
	return (m.lease != nil || m.takePlace(check)) && m.charge(check)
}

// chargeCall passes a tool call on, or answers it with a result that the model can read. It returns
// false only if the client has gone, or its key is not valid.
func (m *mcpRequest) chargeCall(message *mcpwire.Message) bool {
	call, check := message.Call, m.describeCall(message)
	admitted := admittedCall{Call: mcpcall.NewCall(m.NATS, &check, call.Tool, call.Arguments)}
	if call.Continues {
		_, admitted.round = m.mcp.rounds.Resume(m.r.Context(), admitted.Call, call.RequestState)
	}
	if admitted.round == 0 {
		version := cmp.Or(call.Version, m.r.Header.Get("Mcp-Protocol-Version"))
		decision, err := m.askForPlace(check)
		if err == nil && decision.Allowed {
			decision, err = m.rules.client.Check(m.r.Context(), check)
		}
		if rejection, rejected := errors.AsType[*subjects.Error](err); rejected {
			m.answer(message, mcpcall.ErrorResult(mcpcall.CannotCheck(rejection), nil, version))
			return true
		}
		if err != nil || decision.Reason == subjects.InvalidKey {
			return m.accept(&decision, err)
		}
		if m.caller.learn(&decision); !decision.Allowed {
			m.shown = decision
			m.answer(message, mcpcall.ErrorResult(mcpcall.Explain(&check, &decision), &decision, version))
			return true
		}
		if m.shown.Allowed {
			m.show(&decision)
		}
		if decision.DelayMS > 0 {
			m.turns = append(m.turns, turn{check, decision})
		}
	}
	m.calls[string(message.ID)] = admitted
	m.passed = append(m.passed, message.Raw)
	return true
}

// describeCall makes the check for a tool call, and takes an agent's intent out of its arguments.
func (m *mcpRequest) describeCall(message *mcpwire.Message) subjects.Check {
	call := message.Call
	charge, check := chargeOfTool(m.Route, call.Tool), m.Check
	check.Resource, check.Operation = cmp.Or(charge.Resource, mcpcall.Resource(call.Tool)), charge.Operation
	check.Service, check.Cost, check.Detail = cmp.Or(charge.Service, check.Service), cmp.Or(charge.Cost, check.Cost), true
	traits := m.traitsOf(message, check)
	check.Operation = cmp.Or(check.Operation, mcpcall.Operation(traits.ReadOnly))
	message.SetArguments(mcpcall.TakeIntent(&check, call.Intent, call.Arguments, traits.HasOwnIntent))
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
	if awaitsAnswersElsewhere(m.r) {
		status := http.StatusBadRequest
		if !m.shown.Allowed {
			status, _ = httpcall.Refusal(&m.shown)
		}
		m.w.WriteHeader(status)
	}
	_, _ = m.w.Write(mcpwire.Join(m.answers, batch)) // If the client has gone, there is nobody to tell.
}

// awaitsAnswersElsewhere recognizes a client of the older HTTP+SSE transport, which names its session in the query.
// It expects results on its stream and drops the body of a 200, so only an error's status ends its wait.
func awaitsAnswersElsewhere(r *http.Request) bool {
	return strings.Contains(strings.ToLower(r.URL.RawQuery), "session") && !strings.Contains(r.Header.Get("Accept"), "text/event-stream")
}
