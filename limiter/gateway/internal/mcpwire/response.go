package mcpwire

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"slices"

	"github.com/weir/weir/limiter/internal/mcpcall"
)

// maxInspectedBytes is the largest message of a server's that is looked into. A larger one passes as it is.
const maxInspectedBytes = 4 << 20

// Traits is what a server says of a tool that matters to its charge.
type Traits struct {
	ReadOnly bool
	// HasOwnIntent says that the tool itself has an argument named intent.
	HasOwnIntent bool
}

// Editor changes a server's response on its way to the client. Each field is optional.
type Editor struct {
	// InputRequired is told of each result that asks for input, before the client can see it.
	InputRequired func(id json.RawMessage, requestState string)
	// Listed is told of each page of tools, and of the cursor of the next.
	Listed func(tools map[string]Traits, nextCursor string)
	// DeclareIntent adds the intent argument to each tool that Listed is told of.
	DeclareIntent bool
	// Hold is asked before so many bytes are kept in memory. A message that it refuses passes as it is.
	Hold func(size int) bool
	// Answers are the gateway's own responses to those messages of a batch that it did not pass on.
	Answers []json.RawMessage
}

// Edit replaces the response's body. A stream of events stays a stream.
func (e *Editor) Edit(response *http.Response) error {
	mediaType, _, _ := mime.ParseMediaType(response.Header.Get("Content-Type"))
	var body io.Reader
	switch {
	case response.StatusCode == http.StatusAccepted && len(e.Answers) > 0:
		// Only notifications were passed on, so the gateway's answers are the only ones.
		response.StatusCode = http.StatusOK
		response.Header.Set("Content-Type", "application/json")
		body = bytes.NewReader(encode(e.Answers))
	case response.StatusCode != http.StatusOK, response.Header.Get("Content-Encoding") != "":
		return nil
	case mediaType == "text/event-stream":
		events := &eventEditor{editor: e, source: bufio.NewReader(response.Body)}
		for _, answer := range e.Answers {
			events.ready = slices.Concat(events.ready, []byte("event: message\ndata: "), answer, []byte("\n\n"))
		}
		body = events
	case mediaType == "application/json":
		start, err := e.readStart(response.Body)
		if err != nil {
			return err
		}
		body = e.withAnswers(e.editAll(start), response.Body)
	default:
		return nil
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{body, response.Body}
	response.ContentLength = -1
	response.Header.Del("Content-Length")
	return nil
}

func (e *Editor) mayHold(size int) bool {
	return size <= maxInspectedBytes && (e.Hold == nil || e.Hold(size))
}

// readStart reads as much of a body as may be held.
func (e *Editor) readStart(body io.Reader) ([]byte, error) {
	var start bytes.Buffer
	for size := 4 << 10; e.mayHold(size); size *= 2 {
		if _, err := start.ReadFrom(io.LimitReader(body, int64(size-start.Len()))); err != nil || start.Len() < size {
			return start.Bytes(), err
		}
	}
	return start.Bytes(), nil
}

// withAnswers puts the gateway's answers at the front of a JSON body, of which start has been read.
func (e *Editor) withAnswers(start []byte, rest io.Reader) io.Reader {
	if len(e.Answers) == 0 {
		return io.MultiReader(bytes.NewReader(start), rest)
	}
	opening := bytes.TrimSuffix(encode(e.Answers), []byte("]"))
	// Some servers answer a batch of one request with a lone message.
	items, isArray := bytes.CutPrefix(bytes.TrimLeft(start, " \t\r\n"), []byte("["))
	closing := []byte("]")
	if isArray {
		closing = nil
	}
	if first := bytes.TrimSpace(items); len(first) > 0 && first[0] != ']' {
		opening = append(opening, ',')
	}
	return io.MultiReader(bytes.NewReader(opening), bytes.NewReader(items), rest, bytes.NewReader(closing))
}

// editAll edits one message or an array of them. It returns anything else as it is.
func (e *Editor) editAll(body []byte) []byte {
	mayAskForInput := e.InputRequired != nil && bytes.Contains(body, []byte(`"input_required"`))
	mayListTools := e.Listed != nil && bytes.Contains(body, []byte(`"tools"`))
	if !mayAskForInput && !mayListTools {
		return body
	}
	var batch []json.RawMessage
	if json.Unmarshal(body, &batch) != nil {
		return e.edit(body)
	}
	for i := range batch {
		batch[i] = e.edit(batch[i])
	}
	return encode(batch)
}

func (e *Editor) edit(message json.RawMessage) json.RawMessage {
	envelope := members(message)
	result := members(envelope["result"])
	if e.InputRequired != nil && text(result["resultType"]) == "input_required" {
		e.InputRequired(envelope["id"], text(result["requestState"]))
	}
	var tools []json.RawMessage
	if e.Listed == nil || json.Unmarshal(result["tools"], &tools) != nil {
		return message
	}
	listed := map[string]Traits{}
	for i := range tools {
		tool := members(tools[i])
		schema, added := mcpcall.DeclareIntent(tool["inputSchema"])
		listed[text(tool["name"])] = Traits{ReadOnly: string(members(tool["annotations"])["readOnlyHint"]) == "true", HasOwnIntent: !added}
		if added {
			tools[i] = tool.with("inputSchema", schema)
		}
	}
	e.Listed(listed, text(result["nextCursor"]))
	if !e.DeclareIntent {
		return message
	}
	if result["cacheScope"] != nil {
		result["cacheScope"] = json.RawMessage(`"private"`) // Callers who are not agents get another list.
	}
	return envelope.with("result", result.with("tools", encode(tools)))
}

// eventEditor edits each message that a stream of server-sent events holds on one line, which is how
// the official servers write them. It holds back no more than the line that it is reading.
type eventEditor struct {
	editor *Editor
	source *bufio.Reader
	ready  []byte
	// midLine says that the start of the current line was too long to keep, and has been passed on.
	midLine bool
	err     error
}

func (e *eventEditor) Read(into []byte) (int, error) {
	if len(e.ready) == 0 && e.err == nil {
		e.ready, e.err = e.nextLine()
	}
	if len(e.ready) == 0 {
		return 0, e.err
	}
	n := copy(into, e.ready)
	if e.ready = e.ready[n:]; len(e.ready) == 0 {
		e.ready = nil // An empty end of the line would keep all of it in memory.
	}
	return n, nil
}

func (e *eventEditor) nextLine() ([]byte, error) {
	var line []byte
	for {
		part, err := e.source.ReadSlice('\n')
		line = append(line, part...)
		if errors.Is(err, bufio.ErrBufferFull) {
			if e.midLine || !e.editor.mayHold(len(line)) {
				e.midLine = true
				return line, nil
			}
			continue
		}
		if data, isData := bytes.CutPrefix(line, []byte("data:")); isData && !e.midLine && err == nil {
			message := bytes.TrimSpace(data)
			if edited := e.editor.editAll(message); !bytes.Equal(edited, message) {
				line = slices.Concat([]byte("data: "), edited, []byte("\n"))
			}
		}
		e.midLine = false
		return line, err
	}
}
