package mcpcall

import (
	"bytes"
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/subjects"
)

// Intent is the name of the argument, and of the key of _meta, in which an agent states its purpose.
// A model can set only a call's arguments, whereas _meta is set by the program that hosts it.
const Intent = "intent"

const (
	agentScope    = "mcp.ai_agent"
	intentPattern = `^[A-Za-z0-9_.-]{1,64}$`
	// intentProperty is the member that is added to the properties of a tool's input schema.
	intentProperty = `"intent":{"type":"string","pattern":"` + intentPattern + `",` +
		`"description":"A short code for why you make this call, such as fix.typo. Give it when the call changes something."}`
)

var validIntent = regexp.MustCompile(intentPattern)

// IsAgent says whether the caller is an AI agent. Only agents are offered the intent argument.
func IsAgent(c *subjects.Check) bool { return slices.Contains(c.Scopes, agentScope) }

// DeclareIntent adds the intent argument to a tool's input schema, after the tool's own arguments.
// It adds nothing to a schema that already has an argument of that name, or that it cannot read.
func DeclareIntent(inputSchema json.RawMessage) (declared json.RawMessage, added bool) {
	schema := members(inputSchema)
	own := members(schema["properties"])
	if schema == nil || own[Intent] != nil {
		return inputSchema, false
	}
	opening := "{"
	if len(own) > 0 {
		// The text is extended, since decoding and encoding it would reorder the tool's arguments.
		opening = string(bytes.TrimSuffix(schema["properties"], []byte("}"))) + ","
	}
	schema["properties"] = json.RawMessage(opening + intentProperty + "}")
	declared, _ = json.Marshal(schema) // Every member is valid JSON.
	return declared, true
}

// TakeIntent sets the check's intent, unless it has one, from _meta or else from an agent's intent
// argument. It returns the arguments to give the tool.
//
// The argument is removed, so that the tool need not know of it. If the tool has an argument of that
// name itself, it is left in place, and serves as the intent only when it has the form of one.
func TakeIntent(c *subjects.Check, metaIntent string, arguments json.RawMessage, toolHasOwn bool) json.RawMessage {
	c.Intent = cmp.Or(c.Intent, strings.TrimSpace(metaIntent))
	if !IsAgent(c) {
		return arguments
	}
	given := members(arguments)
	if given[Intent] == nil {
		return arguments
	}
	var intent string
	_ = json.Unmarshal(given[Intent], &intent) // Anything but a string counts as no intent.
	intent = strings.TrimSpace(intent)
	if !toolHasOwn || validIntent.MatchString(intent) {
		c.Intent = cmp.Or(c.Intent, intent)
	}
	if toolHasOwn {
		return arguments
	}
	delete(given, Intent)
	rest, _ := json.Marshal(given) // Every member is valid JSON.
	return rest
}

// members reads a JSON object. It returns nil for anything else.
func members(object json.RawMessage) map[string]json.RawMessage {
	var read map[string]json.RawMessage
	if json.Unmarshal(object, &read) != nil {
		return nil
	}
	return read
}
