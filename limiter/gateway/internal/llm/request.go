package llm

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

const (
	// MaxBodyBytes is the largest request, which is also Anthropic's.
	MaxBodyBytes = 32 << 20
	// maxChoices is the largest n, which is also OpenAI's.
	maxChoices = 128
	// maxCount is more tokens than any call has. It keeps sums and products of counts in range.
	maxCount = 1e9
	// minOutput is the lowest limit on output that every endpoint accepts.
	minOutput = 16
	// minThinking is the lowest budget_tokens that Anthropic accepts. The limit on output must be above it.
	minThinking = 1024
)

// Call is what a request may spend.
type Call struct {
	Endpoint Endpoint
	Model    string
	Stream   bool
	// Prompt is an estimate of the input. It is all CacheWrite, the dearest kind, if the call asks for caching.
	Prompt Usage
	// HidesInput says that the estimate may be far too low, and that only the reply's end will tell.
	HidesInput bool
	// Choices is how many replies are made, and MaxOutput is the limit for each. It is 0 if there is none.
	Choices, MaxOutput int64
	// MinOutput is the lowest limit that the provider would accept.
	MinOutput int64
	// Effort says whether the call asks for reasoning.
	Effort Effort

	// wantsUsage says that the client itself asked for the chunk that has a stream's usage.
	wantsUsage bool
}

// Effort is what a call says about reasoning, of which a stream shows a summary at most.
type Effort uint8

// The efforts.
const (
	ModelsDefault Effort = iota
	NoReasoning
	Reasoning
)

// Request is a call with its body.
type Request struct {
	Call
	body []byte
	// members holds the place of each of the known members that the body has.
	members map[string]span
}

type span struct{ from, to int }

// limitNames holds the members that limit an endpoint's output. The first is the one to add.
var limitNames = map[Endpoint][]string{
	Chat: {"max_completion_tokens", "max_tokens"}, Responses: {"max_output_tokens"}, Messages: {"max_tokens"},
}

var knownMembers = []string{
	"model", "stream", "stream_options", "n", "best_of", "background", "reasoning", "reasoning_effort", "thinking",
	"max_tokens", "max_completion_tokens", "max_output_tokens",
}

// Parse reads a request to an endpoint that is counted. It refuses whatever a server might take to mean more
// than it does here. Its errors quote nothing of the prompt.
func Parse(endpoint Endpoint, body []byte) (*Request, error) {
	r := &Request{Call: Call{Endpoint: endpoint, Choices: 1, MinOutput: minOutput}, body: body, members: map[string]span{}}
	if err := r.findMembers(); err != nil {
		return nil, err
	}
	var background bool
	err := cmp.Or(r.read("model", "a string", &r.Model), r.read("stream", "true or false", &r.Stream),
		r.read("background", "true or false", &background), r.readLimits(), r.readOptions())
	switch {
	case err != nil:
		return nil, err
	case strings.TrimSpace(r.Model) == "":
		return nil, errors.New("model: is required")
	case background:
		return nil, errors.New("background: a call that runs in the background cannot be counted; stream it instead")
	}
	r.estimatePrompt()
	return r, nil
}

func (r *Request) findMembers() error {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(r.body), jsontext.AllowInvalidUTF8(true))
	malformed := func(err error) error {
		if errors.Is(err, jsontext.ErrDuplicateName) {
			return errors.New("an object in the body has the same name twice")
		}
		return errors.New("the body must be one JSON object")
	}
	if opening, err := decoder.ReadToken(); err != nil || opening.Kind() != '{' {
		return malformed(err)
	}
	for {
		token, err := decoder.ReadToken()
		if err != nil {
			return malformed(err)
		}
		if token.Kind() == '}' {
			break
		}
		name := token.String()
		value, err := decoder.ReadValue()
		if err != nil {
			return malformed(err)
		}
		if at := slices.IndexFunc(knownMembers, func(known string) bool { return strings.EqualFold(known, name) }); at >= 0 {
			if name != knownMembers[at] { // Servers that are written in Go would read it, and others would not.
				return fmt.Errorf("%s: must be written in lower case", knownMembers[at])
			}
			end := int(decoder.InputOffset())
			r.members[name] = span{end - len(value), end}
		}
	}
	if _, err := decoder.ReadToken(); !errors.Is(err, io.EOF) {
		return malformed(err)
	}
	return nil
}

// read leaves into as it is if the member is absent or null.
func (r *Request) read(name, expected string, into any) error {
	if at, found := r.members[name]; found && json.Unmarshal(r.body[at.from:at.to], into) != nil {
		return fmt.Errorf("%s: must be %s", name, expected)
	}
	return nil
}

// count reads a number as 0 if it is absent or negative, which some servers take for no limit.
func (r *Request) count(name string) (int64, error) {
	var number float64
	err := r.read(name, "a number", &number)
	return int64(min(max(number, 0), maxCount)), err
}

func (r *Request) readLimits() error {
	for _, name := range limitNames[r.Endpoint] {
		limit, err := r.count(name)
		if err != nil {
			return err
		}
		r.MaxOutput = max(r.MaxOutput, limit)
	}
	for _, name := range [...]string{"n", "best_of"} {
		choices, err := r.count(name)
		if err != nil {
			return err
		}
		if choices > maxChoices {
			return fmt.Errorf("%s: must be at most %d", name, maxChoices)
		}
		r.Choices = max(r.Choices, choices)
	}
	return nil
}

func (r *Request) readOptions() error {
	var (
		effort                      string
		reasoning, thinking, stream object
	)
	if err := r.read("stream_options", "an object", &stream); err != nil {
		return err
	}
	r.wantsUsage = stream["include_usage"] == true
	// Servers that copy the APIs give these other types, and then their model's default is assumed.
	_, _, _ = r.read("reasoning_effort", "", &effort), r.read("reasoning", "", &reasoning), r.read("thinking", "", &thinking)
	switch {
	case effort == "none", reasoning["effort"] == "none", thinking["type"] == "disabled":
		r.Effort = NoReasoning
	case effort != "", len(reasoning) > 0, len(thinking) > 0:
		r.Effort = Reasoning
	}
	if thinking["budget_tokens"] != nil {
		r.MinOutput = minThinking + 1
	}
	if r.MaxOutput > 0 {
		r.MinOutput = min(r.MinOutput, r.MaxOutput)
	}
	return nil
}

// Rewrite returns the body to send on. It asks for a stream's usage, and limits the output of each choice
// unless limit is 0. Every other byte stays as it was.
func (r *Request) Rewrite(limit int64) []byte {
	changes := map[string][]byte{}
	if r.Endpoint == Chat && r.Stream && !r.wantsUsage {
		changes["stream_options"] = r.objectWith("stream_options", "include_usage", "true")
	}
	if names := limitNames[r.Endpoint]; limit > 0 && len(names) > 0 {
		given := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return r.members[name].to == 0 })
		if len(given) == 0 {
			given = names[:1]
		}
		for _, name := range given {
			if asked, _ := r.count(name); (asked == 0 && r.mayFill(name)) || asked > limit {
				changes[name] = strconv.AppendInt(nil, limit, 10)
			}
		}
		var thinking struct {
			Budget float64 `json:"budget_tokens"`
		}
		if r.read("thinking", "", &thinking) == nil && limit < r.MaxOutput && thinking.Budget >= float64(limit) {
			// Half is left for the answer.
			changes["thinking"] = r.objectWith("thinking", "budget_tokens", strconv.FormatInt(max(minThinking, limit/2), 10))
		}
	}
	return r.with(changes)
}

// mayFill says whether a limit that says nothing may be set. A null stays if there is another name for the
// limit, since OpenAI refuses a call that has both.
func (r *Request) mayFill(name string) bool {
	at, names := r.members[name], limitNames[r.Endpoint]
	if string(r.body[at.from:at.to]) != "null" {
		return true
	}
	return r.MaxOutput == 0 && (name == names[0] || r.members[names[0]].to == 0)
}

// objectWith returns a member that is an object, with one of its own members set.
func (r *Request) objectWith(member, name, value string) []byte {
	var given map[string]json.RawMessage
	_ = r.read(member, "", &given) // Parse has read it.
	changed := map[string]json.RawMessage{name: json.RawMessage(value)}
	for other, value := range given {
		if !strings.EqualFold(other, name) {
			changed[other] = value
		}
	}
	encoded, _ := json.Marshal(changed) // Its parts are valid JSON.
	return encoded
}

// with replaces the members that the body has, and adds the others at its end.
func (r *Request) with(changes map[string][]byte) []byte {
	if len(changes) == 0 {
		return r.body
	}
	closing := bytes.LastIndexByte(r.body, '}')
	place := func(name string) span { return cmp.Or(r.members[name], span{closing, closing}) }
	names := slices.SortedFunc(maps.Keys(changes), func(a, b string) int { return cmp.Or(place(a).from-place(b).from, strings.Compare(a, b)) })
	body, copied := make([]byte, 0, len(r.body)+128), 0
	for _, name := range names {
		at := place(name)
		body, copied = append(body, r.body[copied:at.from]...), at.to
		if at.from == closing {
			body = fmt.Appendf(body, ",%q:", name)
		}
		body = append(body, changes[name]...)
	}
	return append(body, r.body[copied:]...)
}
