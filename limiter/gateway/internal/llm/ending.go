package llm

import (
	"encoding/json"
	"fmt"
	"slices"
)

// maxKeptText bounds the text that is kept of a stream from the responses API, whose last events repeat it.
const maxKeptText = 32 << 10

// ending holds what it takes to end a stream as its provider ends one that has run out of tokens.
type ending struct {
	// id, model, itemID and itemType are the contents of JSON strings.
	id, model, itemID, itemType []byte
	created, sequence           int64
	// index is that of the present block or item, and part is the index of the content within an item.
	index, part int64
	// inBlock says that one of Anthropic's content blocks is open.
	inBlock bool
	// begun and finished have a bit for each choice of a chat.
	begun, finished [maxChoices / 64]uint64
	// text is that of the present item, unless it is tooLong.
	text    []byte
	tooLong bool
}

func (e *ending) note(path, value []byte) {
	switch string(path) {
	case ".id", ".response.id":
		e.id = append(e.id[:0], value...)
	case ".model", ".response.model":
		e.model = append(e.model[:0], value...)
	case ".created", ".response.created_at":
		if e.created == 0 {
			e.created = parseTime(value)
		}
	case ".sequence_number":
		e.sequence = parseCount(value)
	case ".index", ".output_index":
		e.index = parseCount(value)
	case ".content_index":
		e.part = parseCount(value)
	case ".item.id":
		e.itemID, e.text, e.tooLong = append(e.itemID[:0], value...), e.text[:0], false
	case ".item.type":
		e.itemType = append(e.itemType[:0], value...)
	}
}

func (e *ending) clone() ending {
	copied := *e
	copied.itemID, copied.itemType, copied.text = slices.Clone(e.itemID), slices.Clone(e.itemType), slices.Clone(e.text)
	copied.id, copied.model = slices.Clone(e.id), slices.Clone(e.model)
	return copied
}

func parseTime(value []byte) (seconds int64) {
	_ = json.Unmarshal(value, &seconds) // Any other time is 0.
	return seconds
}

func (e *ending) begin(choice int64)  { e.begun[choice%maxChoices/64] |= 1 << (choice % 64) }
func (e *ending) finish(choice int64) { e.finished[choice%maxChoices/64] |= 1 << (choice % 64) }

// unfinished lists the choices of a chat that have begun and have no finish_reason.
func (e *ending) unfinished() (choices []int) {
	for i := range maxChoices {
		if (e.begun[i/64]&^e.finished[i/64])>>(i%64)&1 == 1 {
			choices = append(choices, i)
		}
	}
	return choices
}

func (e *ending) keepText(part []byte) {
	if e.tooLong = e.tooLong || len(e.text)+len(part) > maxKeptText; e.tooLong {
		e.text = nil
	} else {
		e.text = append(e.text, part...)
	}
}

// unquote reads the contents of a JSON string. What was cut in the middle of an escape reads as empty.
func unquote(contents []byte) (text string) {
	_ = json.Unmarshal(slices.Concat([]byte(`"`), contents, []byte(`"`)), &text)
	return text
}

// appendEvent names the event by its type, if it has one.
func appendEvent(to []byte, event object) []byte {
	if kind, named := event["type"]; named {
		to = fmt.Appendf(to, "event: %s\n", kind)
	}
	data, _ := json.Marshal(event) // Strings, numbers and collections of them always encode.
	return fmt.Appendf(to, "data: %s\n\n", data)
}

// events returns the last events of the call's stream.
func (e *ending) events(call Call, used Usage) []byte {
	switch call.Endpoint {
	case Messages:
		return e.messageEvents(used)
	case Responses:
		return e.responseEvents(used)
	}
	return e.chatEvents(used, call.wantsUsage)
}

func (e *ending) chatEvents(used Usage, withUsage bool) []byte {
	choices := []object{}
	for _, index := range e.unfinished() {
		choices = append(choices, object{"index": index, "delta": object{}, "logprobs": nil, "finish_reason": "length"})
	}
	chunk := object{"id": unquote(e.id), "object": "chat.completion.chunk", "created": e.created, "model": unquote(e.model), "choices": choices}
	events := appendEvent(nil, chunk)
	if withUsage {
		input := used.Input + used.CachedInput + used.CacheWrite
		chunk["choices"] = []object{}
		chunk["usage"] = object{"prompt_tokens": input, "completion_tokens": used.Output, "total_tokens": input + used.Output}
		events = appendEvent(events, chunk)
	}
	return append(events, "data: [DONE]\n\n"...)
}

func (e *ending) messageEvents(used Usage) (events []byte) {
	if e.inBlock {
		events = appendEvent(events, object{"type": "content_block_stop", "index": e.index})
	}
	events = appendEvent(events, object{
		"type":  "message_delta",
		"delta": object{"stop_reason": "max_tokens", "stop_sequence": nil, "stop_details": nil, "container": nil},
		"usage": object{
			"input_tokens": used.Input, "cache_read_input_tokens": used.CachedInput, "cache_creation_input_tokens": used.CacheWrite,
			"output_tokens": used.Output, "output_tokens_details": nil, "server_tool_use": nil,
		},
	})
	return appendEvent(events, object{"type": "message_stop"})
}

func (e *ending) responseEvents(used Usage) (events []byte) {
	add := func(kind string, event object) {
		e.sequence++
		event["type"], event["sequence_number"] = kind, e.sequence
		events = appendEvent(events, event)
	}
	output := []object{}
	if string(e.itemType) == "message" && len(e.text) > 0 {
		id, text := unquote(e.itemID), unquote(e.text)
		part := object{"type": "output_text", "text": text, "annotations": []object{}}
		item := object{"type": "message", "id": id, "role": "assistant", "status": "incomplete", "content": []object{part}}
		add("response.output_text.done", object{"item_id": id, "output_index": e.index, "content_index": e.part, "text": text, "logprobs": []object{}})
		add("response.content_part.done", object{"item_id": id, "output_index": e.index, "content_index": e.part, "part": part})
		add("response.output_item.done", object{"output_index": e.index, "item": item})
		output = append(output, item)
	}
	input := used.Input + used.CachedInput + used.CacheWrite
	add("response.incomplete", object{"response": object{
		"id": unquote(e.id), "object": "response", "created_at": e.created, "model": unquote(e.model), "output": output,
		"status": "incomplete", "incomplete_details": object{"reason": "max_output_tokens"}, "error": nil,
		"instructions": nil, "metadata": nil, "temperature": nil, "top_p": nil, "tools": []object{}, "tool_choice": "auto", "parallel_tool_calls": true,
		"usage": object{
			"input_tokens": input, "output_tokens": used.Output, "total_tokens": input + used.Output,
			"input_tokens_details":  object{"cached_tokens": used.CachedInput, "cache_write_tokens": used.CacheWrite},
			"output_tokens_details": object{"reasoning_tokens": 0},
		},
	}})
	return events
}
