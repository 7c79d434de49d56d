package llm

import (
	"bytes"
	"io"
	"net/http"
	"strings"
)

// Budget pays for a reply.
type Budget interface {
	// Cover says whether a stream may go on until it has so many tokens of output.
	Cover(output int64) bool
	// Settle is told once what the call used, before the client can see that the reply has ended. Reasoned
	// says that some of the output was reasoning.
	Settle(used Usage, reasoned bool)
}

// maxHeldEvent is how much of an event is held back until its end. The rest of a longer one passes as it comes.
const maxHeldEvent = 4 << 10

// reply is the body of a successful response, on its way to the client.
type reply struct {
	tally
	budget Budget
	// source is the decompressed form of body.
	source, body io.ReadCloser
	isStream     bool
	settled      bool
	// cutOff says that the budget has ended the stream.
	cutOff bool

	// out is what has been read and not passed on. The first ready bytes of it may go, and the rest is
	// the start of an event.
	out   []byte
	ready int
	err   error
	// passing says that the start of the present event has gone already.
	passing bool
	// inEvent says that some of the present event has been read.
	inEvent bool
	line    line
	lead    lead
}

// line is the part of a line of a stream that has been read.
type line struct {
	length int
	// notData says that it does not begin with "data:".
	notData bool
	// afterReturn says that the last line ended with a carriage return, which a line feed may follow.
	afterReturn bool
}

// Follow replaces the body of a response with one that tells the budget what the call uses.
func Follow(call Call, response *http.Response, budget Budget) error {
	source, err := Decompress(response.Header, response.Body)
	if err != nil {
		return err
	}
	r := &reply{tally: tally{call: call}, budget: budget, source: source, body: response.Body}
	kind := strings.ToLower(response.Header.Get("Content-Type"))
	r.isStream = strings.HasPrefix(kind, "text/event-stream") || (call.Stream && !strings.Contains(kind, "json"))
	if r.isStream || response.Header["Content-Encoding"] != nil {
		response.ContentLength = -1
		response.Header.Del("Content-Length")
		response.Header.Del("Content-Encoding")
	}
	response.Body = r
	return nil
}

func (r *reply) Read(into []byte) (int, error) {
	if !r.isStream {
		n, err := r.source.Read(into)
		if r.skim(into[:n], &r.tally); r.closed || err != nil {
			r.settle()
		}
		return n, err
	}
	for r.ready == 0 && r.err == nil && len(into) > 0 {
		r.fill(into)
	}
	n := copy(into, r.out[:r.ready])
	r.out, r.ready = r.out[:copy(r.out, r.out[n:])], r.ready-n
	if r.ready > 0 {
		return n, nil
	}
	return n, r.err
}

// Close settles, if the reply has not come to its end, and ends the call to the provider.
func (r *reply) Close() error {
	err := r.body.Close()
	_ = r.source.Close() // It only repeats the error of a read.
	r.settle()
	return err
}

func (r *reply) settle() {
	if !r.settled {
		r.settled = true
		r.endDocument()
		r.budget.Settle(r.usage(), r.stated.reasoning > 0)
	}
}

// fill reads once, by way of a buffer that it borrows.
func (r *reply) fill(buffer []byte) {
	n, err := r.source.Read(buffer)
	var last ending
	for data := buffer[:n]; len(data) > 0; {
		if !r.inEvent {
			data = r.readLead(data)
		}
		wasCut := r.cutOff
		if data = r.readLine(data); r.cutOff && !wasCut {
			last = r.ending.clone() // What has arrived after this is paid for too, but the client does not see it.
		}
	}
	switch {
	case r.cutOff:
		_ = r.Close() // Nothing more is wanted of the provider.
		r.out, err = append(r.out[:r.ready], last.events(r.call, r.usage())...), io.EOF
	case err != nil:
		r.settle()
	case r.passing || len(r.out)-r.ready > maxHeldEvent:
		r.passing = true
	default:
		return
	}
	r.ready, r.err = len(r.out), err
}

// readLine takes in data up to the end of a line, and returns the rest.
func (r *reply) readLine(data []byte) (rest []byte) {
	const field = "data:"
	if r.line.afterReturn && data[0] == '\n' {
		if r.out, r.line = append(r.out, '\n'), (line{}); r.ready == len(r.out)-1 && !r.cutOff {
			r.ready++ // It is the very end of an event that has gone.
		}
		return data[1:]
	}
	r.inEvent = true
	text, _, ends := bytes.Cut(data, []byte("\n"))
	text, _, returns := bytes.Cut(text, []byte("\r"))
	inField := min(len(text), max(0, len(field)-r.line.length))
	if inField > 0 && string(text[:inField]) != field[r.line.length:][:inField] {
		r.line.notData = true
	}
	if !r.line.notData {
		r.skim(text[inField:], &r.tally)
	}
	r.line.length, r.line.afterReturn = r.line.length+len(text), false
	if !ends && !returns {
		r.out = append(r.out, data...)
		return nil
	}
	r.out = append(r.out, data[:len(text)+1]...)
	if r.line.length == 0 {
		r.endEvent()
	}
	r.line = line{afterReturn: returns}
	return data[len(text)+1:]
}

func (r *reply) endEvent() {
	r.inEvent = false
	finishes := r.document.finishes
	tokens, onlyUsage := r.endDocument()
	if r.cutOff {
		return
	}
	if onlyUsage && r.call.Endpoint == Chat && !r.call.wantsUsage && !r.passing {
		r.out = r.out[:r.ready]
	}
	r.ready, r.passing = len(r.out), false
	switch {
	case r.over:
		r.settle()
	case tokens > 0 && !r.settled && (!finishes || len(r.ending.unfinished()) > 0):
		r.cutOff = !r.budget.Cover(r.output() + tokens) // The next event is likely to be as long as this one.
	}
}
