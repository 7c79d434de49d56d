package llm

import (
	"bytes"
	"strconv"
)

// tally follows what a reply has used. It reads one JSON document at a time: all of a plain reply, or one
// event of a stream.
type tally struct {
	skimmer
	call Call
	// document is what the present document has said so far.
	document document
	current  textCount

	// stated holds the latest counts that the provider has given, and unstated is the size of the text since.
	stated   counts
	unstated int64
	// failed says that the provider has reported an error, and over that it has sent its last event.
	failed, over bool
	ending       ending
}

type document struct {
	// kind is its type.
	kind   []byte
	counts counts
	// size is the estimate of its text, in parts of a token.
	size int64
	// choice is the index of the present choice, and finishes says that it has a finish_reason.
	choice              int64
	hasChoice, finishes bool
}

// counts is a usage as the providers write it. Some servers write 0 for what they do not count.
type counts struct{ input, cached, cacheWrite, output, total, reasoning int64 }

// member returns the count at a path within a usage, or nil.
func (c *counts) member(path []byte) *int64 {
	switch string(path) {
	case "prompt_tokens", "input_tokens":
		return &c.input
	case "prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens", "cache_read_input_tokens":
		return &c.cached
	case "prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens", "cache_creation_input_tokens":
		return &c.cacheWrite
	case "completion_tokens", "output_tokens":
		return &c.output
	case "total_tokens":
		return &c.total
	case "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens", "output_tokens_details.thinking_tokens":
		return &c.reasoning
	}
	return nil
}

// isOutput says whether the string at a path is something that the model wrote.
func (t *tally) isOutput() bool {
	switch string(t.path) {
	case ".choices.delta.content", ".choices.delta.refusal", ".choices.delta.reasoning", ".choices.delta.reasoning_content",
		".choices.delta.tool_calls.function.name", ".choices.delta.tool_calls.function.arguments", ".choices.delta.tool_calls.custom.input",
		".choices.delta.function_call.arguments", ".choices.delta.audio.transcript",
		".choices.message.content", ".choices.message.reasoning_content", ".choices.message.tool_calls.function.arguments",
		".output.content.text", ".output.summary.text", ".output.arguments",
		".delta.text", ".delta.thinking", ".delta.partial_json", ".content.text", ".content.thinking":
		return true
	case ".delta":
		return string(t.document.kind) != "response.audio.delta"
	}
	return bytes.HasPrefix(t.path, []byte(".content.input."))
}

func (t *tally) text(part []byte) {
	if !t.isOutput() {
		return
	}
	t.current.add(part)
	if t.call.Endpoint == Responses && string(t.document.kind) == "response.output_text.delta" {
		t.ending.keepText(part)
	}
}

func (t *tally) scalar(value []byte, quoted bool) {
	d := &t.document
	if t.current.bytes > 0 {
		d.size, t.current = d.size+t.current.size(t.call.Endpoint), textCount{}
		d.hasChoice = true
		return
	}
	d.hasChoice = d.hasChoice || bytes.HasPrefix(t.path, []byte(".choices."))
	switch string(t.path) {
	case "":
		t.over = t.over || string(value) == "DONE" // A chat's last event is [DONE], which reads as an array.
	case ".type":
		d.kind = append(d.kind[:0], value...)
	case ".error.message", ".response.error.message":
		t.failed = true
	case ".choices.index":
		d.choice = parseCount(value)
		t.ending.begin(d.choice)
	case ".choices.finish_reason":
		d.finishes = d.finishes || (quoted && len(value) > 0)
	default:
		if count := d.counts.member(withinUsage(t.path)); count != nil {
			*count = parseCount(value)
		} else {
			t.ending.note(t.path, value)
		}
	}
}

// withinUsage returns the rest of a path that leads into a usage, and otherwise nil.
func withinUsage(path []byte) []byte {
	for _, prefix := range [...]string{".usage.", ".response.usage.", ".message.usage."} {
		if len(path) > len(prefix) && string(path[:len(prefix)]) == prefix {
			return path[len(prefix):]
		}
	}
	return nil
}

func parseCount(value []byte) int64 {
	if number, err := strconv.ParseFloat(string(value), 64); err == nil && number > 0 {
		return int64(min(number, maxCount))
	}
	return 0
}

// endDocument takes in what the present document said. It returns the tokens in its text, and whether it
// held nothing but usage.
func (t *tally) endDocument() (tokens int64, onlyUsage bool) {
	d, given := &t.document, t.document.counts
	switch string(d.kind) {
	case "message_start":
		given.output = 0 // It is a placeholder.
	case "content_block_start", "content_block_stop":
		t.ending.inBlock = string(d.kind) == "content_block_start"
	case "error":
		t.failed = true
	case "message_stop", "response.completed", "response.incomplete", "response.failed":
		t.over = true
	}
	if d.finishes {
		t.ending.finish(d.choice)
	}
	if given.input > 0 && t.call.Endpoint != Messages {
		given.output = max(given.output, given.total-given.input) // Some servers count reasoning only in the total.
	}
	t.unstated += d.size + t.current.size(t.call.Endpoint)
	if given.output > 0 {
		t.unstated = 0
	}
	s := &t.stated // Counts run from the start of the call, and a later usage may leave some out.
	s.input, s.cached, s.cacheWrite = max(s.input, given.input), max(s.cached, given.cached), max(s.cacheWrite, given.cacheWrite)
	s.output, s.reasoning = max(s.output, given.output), max(s.reasoning, given.reasoning)

	tokens, onlyUsage = wholeTokens(d.size), !d.hasChoice && given != counts{}
	t.document, t.current = document{kind: d.kind[:0]}, textCount{}
	t.reset()
	return tokens, onlyUsage
}

func (t *tally) output() int64 { return t.stated.output + wholeTokens(t.unstated) }

// usage is what the provider has stated, and the estimate of whatever it has not.
func (t *tally) usage() Usage {
	s := t.stated
	used := Usage{Input: s.input, CachedInput: s.cached, CacheWrite: s.cacheWrite}
	switch {
	case t.failed && t.output() == 0:
		return Usage{}
	case used == Usage{}:
		used = t.call.Prompt
	case t.call.Endpoint != Messages: // OpenAI counts cached tokens within the input, and Anthropic beside it.
		used.Input = max(0, s.input-s.cached-s.cacheWrite)
	}
	used.Output = t.output()
	return used
}
