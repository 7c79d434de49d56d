// Package mcpwire reads and edits the JSON-RPC messages of MCP's streamable HTTP transport.
//
// It reads strictly. JSON parsers differ on repeated members, on letter case and on encodings, and a
// body that the server reads as a tool call must never look like something cheaper to the gateway.
package mcpwire

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"mime"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/limiter/internal/mcpcall"
)

// The methods that the gateway looks into.
const (
	CallTool  = "tools/call"
	ListTools = "tools/list"
	Listen    = "subscriptions/listen"
)

// MaxBodyBytes is the bound on a request that the official servers have by default.
const MaxBodyBytes = 4 << 20

// MaxBatch is the most messages that one request may hold.
const MaxBatch = 100

// maxIDBytes bounds what is kept of a message while the server works on it.
const maxIDBytes = 1024

// maxMembers bounds the members of a message and of its params, where the protocol has fewer than ten.
const maxMembers = 100

// object is a JSON object whose members have not been read yet.
type object map[string]json.RawMessage

// Message is one JSON-RPC message of a request.
type Message struct {
	// Raw is the message as it will be passed on.
	Raw json.RawMessage
	// ID is nil for a notification, and Method is empty for an answer to the server's own request.
	ID     json.RawMessage
	Method string
	// Call is set for a tools/call.
	Call *Call

	members, params object
}

// Call is the parameters of a tools/call.
type Call struct {
	Tool      string
	Arguments json.RawMessage
	// Intent and Version come from _meta.
	Intent, Version string
	// Continues says that the call claims to answer an earlier input_required, which gave RequestState.
	Continues    bool
	RequestState string
}

// CheckEncoding returns an error unless the headers say that the body is plain JSON in UTF-8.
func CheckEncoding(header http.Header) error {
	if !isUncompressed(header) {
		return errors.New("an MCP request must not have a Content-Encoding")
	}
	isOtherType := slices.ContainsFunc(header["Content-Type"], func(written string) bool {
		mediaType, _, _ := mime.ParseMediaType(written) // A malformed one is not UTF-8 either.
		return mediaType != "application/json"
	})
	if isOtherType || !isUTF8(header) {
		return errors.New("the Content-Type of an MCP request must be application/json, in UTF-8")
	}
	return nil
}

func isUncompressed(header http.Header) bool {
	return !slices.ContainsFunc(header["Content-Encoding"], func(encoding string) bool { return !strings.EqualFold(encoding, "identity") })
}

func isUTF8(header http.Header) bool {
	for _, written := range header["Content-Type"] {
		_, parameters, err := mime.ParseMediaType(written)
		charset := strings.ToLower(parameters["charset"])
		namesOneCharset := strings.Count(strings.ToLower(written), "charset") <= min(1, len(charset))
		if err != nil || !namesOneCharset || (charset != "" && charset != "utf-8" && charset != "utf8") {
			return false
		}
	}
	return true
}

// Parse reads a request's body: one message, or a batch of them.
func Parse(body []byte) (messages []*Message, batch bool, err error) {
	if !utf8.Valid(body) {
		return nil, false, errors.New("the body is not UTF-8")
	}
	texts := []json.RawMessage{body}
	if batch = bytes.HasPrefix(bytes.TrimLeft(body, " \t\r\n"), []byte("[")); batch {
		if texts, err = splitBatch(body); err != nil {
			return nil, batch, err
		}
	}
	for _, text := range texts {
		message, err := parseMessage(text)
		if err != nil {
			return nil, batch, err
		}
		messages = append(messages, message)
	}
	return messages, batch, nil
}

func splitBatch(body []byte) ([]json.RawMessage, error) {
	// An array of fixed length stops at the bound, where a slice would grow with the body.
	var texts [MaxBatch + 1]json.RawMessage
	if err := json.Unmarshal(body, &texts); err != nil {
		return nil, fmt.Errorf("the batch is not valid JSON: %.200s", err.Error())
	}
	count := slices.IndexFunc(texts[:], func(text json.RawMessage) bool { return text == nil })
	if count < 1 {
		return nil, fmt.Errorf("a batch must hold from 1 to %d messages", MaxBatch)
	}
	return texts[:count], nil
}

func parseMessage(text json.RawMessage) (*Message, error) {
	members, err := readObject("a message", text, "jsonrpc", "id", "method", "params")
	if err != nil {
		return nil, err
	}
	message := &Message{Raw: text, ID: members["id"], members: members}
	if len(message.ID) > maxIDBytes {
		return nil, fmt.Errorf("an id may have up to %d bytes", maxIDBytes)
	}
	if written, present := members["method"]; present && json.Unmarshal(written, &message.Method) != nil {
		return nil, errors.New("method must be a string")
	}
	if err := checkSpelling("the method", message.Method, CallTool, Listen); err != nil {
		return nil, err
	}
	if message.Method == CallTool {
		err = message.parseCall()
	}
	return message, err
}

func (m *Message) parseCall() (err error) {
	if m.params, err = readObject("params", m.members["params"], "name", "arguments", "_meta", "requestState", "inputResponses"); err != nil {
		return err
	}
	meta := members(m.params["_meta"])
	m.Call = &Call{
		Tool: text(m.params["name"]), Arguments: m.params["arguments"],
		Intent: text(meta[mcpcall.Intent]), Version: text(meta[mcpcall.VersionKey]),
		Continues: m.params["requestState"] != nil || m.params["inputResponses"] != nil, RequestState: text(m.params["requestState"]),
	}
	if m.Call.Tool == "" || strings.ContainsFunc(m.Call.Tool, unicode.IsControl) || strings.ContainsRune(m.Call.Tool, utf8.RuneError) {
		return errors.New("params.name must be the name of a tool")
	}
	return nil
}

// readObject rejects repeated members at any depth, and other spellings of the
// names that matter.
func readObject(what string, text json.RawMessage, names ...string) (object, error) {
	read, err := splitObject(text)
	if err != nil {
		return nil, fmt.Errorf("%s must be a JSON object in UTF-8 with no repeated member: %.200s", what, err.Error())
	}
	for name := range read {
		if err := checkSpelling("the member", name, names...); err != nil {
			return nil, err
		}
	}
	return read, nil
}

// splitObject gives each member as a part of the text, so that a large one is not held twice.
func splitObject(text json.RawMessage) (object, error) {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(text), mcpcall.AllowLoneSurrogates)
	if opening, err := decoder.ReadToken(); err != nil || opening.Kind() != '{' {
		return nil, errors.New("it does not start with {")
	}
	read := object{}
	for {
		token, err := decoder.ReadToken()
		if err != nil {
			return nil, err
		}
		if token.Kind() == '}' {
			break
		}
		if len(read) == maxMembers {
			return nil, fmt.Errorf("it has more than %d members", maxMembers)
		}
		name := token.String()
		value, err := decoder.ReadValue()
		if err != nil {
			return nil, err
		}
		end := int(decoder.InputOffset())
		read[name] = text[end-len(value) : end : end]
	}
	if len(bytes.Trim(text[decoder.InputOffset():], " \t\r\n")) > 0 {
		return nil, errors.New("something follows it")
	}
	return read, nil
}

// checkSpelling returns an error if a lenient server could take written for one of the names.
func checkSpelling(what, written string, names ...string) error {
	if slices.Contains(names, written) {
		return nil
	}
	letters := lettersOf(written)
	for _, name := range names {
		if letters == lettersOf(name) {
			return fmt.Errorf("%s %.64q could be read as %q; write it exactly so, or leave it out", what, written, name)
		}
	}
	return nil
}

// lettersOf is what is left of a name without case, punctuation, and whatever follows a NUL.
func lettersOf(name string) string {
	name, _, _ = strings.Cut(name, "\x00")
	return strings.Map(func(r rune) rune {
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r)) // Going through upper case also folds ſ into s.
	}, name)
}

// SetArguments replaces the arguments of a tool call.
func (m *Message) SetArguments(arguments json.RawMessage) {
	if !bytes.Equal(arguments, m.Call.Arguments) {
		m.Call.Arguments = arguments
		m.Raw = m.members.with("params", m.params.with("arguments", arguments))
	}
}

// ListRequest is a request for a page of the server's tools, in the protocol version of this tool call.
func (m *Message) ListRequest(id, cursor string) json.RawMessage {
	params, meta := object{}, members(m.params["_meta"])
	maps.DeleteFunc(meta, func(key string, _ json.RawMessage) bool { return !strings.HasPrefix(key, "io.modelcontextprotocol/") })
	if len(meta) > 0 {
		params["_meta"] = encode(meta)
	}
	if cursor != "" {
		params["cursor"] = encode(cursor)
	}
	return encode(object{"jsonrpc": encode("2.0"), "id": encode(id), "method": encode(ListTools), "params": encode(params)})
}

// Answer is the response that gives a result to this message.
func (m *Message) Answer(result json.RawMessage) json.RawMessage {
	return encode(object{"jsonrpc": json.RawMessage(`"2.0"`), "id": m.ID, "result": result})
}

// Join makes a body of messages: an array for a batch, and otherwise the one message.
func Join(messages []json.RawMessage, batch bool) []byte {
	if batch {
		return encode(messages)
	}
	return messages[0]
}

// with returns the object's text, with one member set.
func (o object) with(name string, value json.RawMessage) json.RawMessage {
	changed := maps.Clone(o)
	changed[name] = value
	return encode(changed)
}

func encode[T object | []json.RawMessage | string](value T) json.RawMessage {
	encoded, _ := json.Marshal(value) // Every part has been read as valid JSON.
	return encoded
}

// members returns nil for anything but an object.
func members(value json.RawMessage) object {
	var read object
	_ = json.Unmarshal(value, &read)
	return read
}

// text returns "" for anything but a string.
func text(value json.RawMessage) string {
	var read string
	_ = json.Unmarshal(value, &read)
	return read
}
