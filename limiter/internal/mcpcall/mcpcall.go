// Package mcpcall holds the rules for limiting MCP messages that do not depend on an SDK: what a
// refusal says, where an agent's intent comes from, which requests continue a call that is already
// paid for, and which keep a session alive. The middleware and the gateway both follow them.
//
// Callers' packages import it, so it must add no dependency to them.
package mcpcall

import (
	"encoding/json"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

// Keys of _meta.
const (
	// DecisionKey holds the decision in a result.
	DecisionKey = "weir/decision"
	// VersionKey holds the protocol version in a request, from version 2026-07-28 on.
	VersionKey = "io.modelcontextprotocol/protocolVersion"
)

// firstVersionWithResultType is the protocol version from which a result must state its resultType.
// Versions are dates, so they can be compared as text.
const firstVersionWithResultType = "2026-07-28"

// maxToolNameBytes is the longest tool name that MCP allows.
const maxToolNameBytes = 128

// AllowLoneSurrogates lets a JSON reader take "\ud83d", which is how JavaScript writes half an emoji.
var AllowLoneSurrogates = jsontext.AllowInvalidUTF8(true)

// Operation is what a call of a tool counts as, unless the application or the policy says otherwise.
func Operation(readOnlyHint bool) string {
	if readOnlyHint {
		return "read"
	}
	return "write"
}

// Resource is the resource that a call of the tool is charged as. A name too long to be a tool's is
// replaced, so that the call is still counted rather than rejected as a malformed check.
func Resource(tool string) string {
	if len(tool) > maxToolNameBytes {
		tool = "unknown"
	}
	return "mcp.tool." + tool
}

// ErrorResult is the isError result that shows text to the model. The decision may be nil.
func ErrorResult(text string, decision *subjects.Decision, protocolVersion string) json.RawMessage {
	type textContent struct {
		Type string `json:"type"`
		Text string `json:"text"`
	}
	result := struct {
		ResultType string                       `json:"resultType,omitempty"`
		IsError    bool                         `json:"isError"`
		Content    []textContent                `json:"content"`
		Meta       map[string]subjects.Decision `json:"_meta,omitempty"`
	}{IsError: true, Content: []textContent{{Type: "text", Text: text}}}
	if protocolVersion >= firstVersionWithResultType {
		result.ResultType = "complete"
	}
	if decision != nil {
		result.Meta = map[string]subjects.Decision{DecisionKey: ForMeta(*decision)}
	}
	encoded, _ := json.Marshal(result) // Strings and decisions always encode.
	return encoded
}

// ForMeta is the decision as a result shows it, without the parts that only the server needs.
func ForMeta(decision subjects.Decision) subjects.Decision {
	decision.Headers, decision.Gates = nil, nil
	return decision
}

// callerOf names whoever makes a check: its principal within its tenant, or else its address.
func callerOf(c *subjects.Check) string {
	kind, id := (&check.Request{Check: *c}).Principal()
	if kind == "" {
		id = c.IP
		// An IPv6 client can use any address of its /64, so the whole network is one caller.
		if network, err := check.ParseNetwork(c.IP); err == nil {
			id = network.String()
		}
	}
	return string(framed(c.Tenant, kind, id))
}

// framed joins values so that no two different lists give the same bytes.
func framed(values ...string) []byte {
	var joined []byte
	for _, value := range values {
		joined = check.AppendFramed(joined, value)
	}
	return joined
}
