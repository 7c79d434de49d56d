package llm

import "bytes"

// maxLead bounds the length of a lead.
const maxLead = 512

// lead is the start of an event, up to its delta, and what reading that left behind. Most events of a stream begin
// as the last one did, so most of their bytes need not be read again.
type lead struct {
	text     []byte
	skimmer  skimmer
	document document
	line     line
}

// readLead takes in the lead of the event that data begins with, if it has one. It returns the rest, which is not empty.
func (r *reply) readLead(data []byte) (rest []byte) {
	last := &r.lead
	if n := len(last.text); 0 < n && n < len(data) && bytes.HasPrefix(data, last.text) {
		r.copyFrom(&last.skimmer)
		r.document.copyFrom(&last.document)
		r.line, r.inEvent, r.out = last.line, true, append(r.out, last.text...)
		return data[n:]
	}
	last.text = last.text[:0]
	text, _, found := bytes.Cut(data[:min(len(data), maxLead)], []byte(`"delta":{`))
	mayEndEvent := data[0] == '\n' || bytes.Contains(text, []byte("\n\n")) || bytes.ContainsRune(text, '\r')
	if !found || mayEndEvent {
		return data
	}
	for part := text; len(part) > 0; {
		part = r.readLine(part)
	}
	if r.document.size == 0 && r.current.bytes == 0 { // Output has to be read each time, since it may be kept.
		last.text, last.line = append(last.text, text...), r.line
		last.skimmer.copyFrom(&r.skimmer)
		last.document.copyFrom(&r.document)
	}
	return data[len(text):]
}

func (s *skimmer) copyFrom(from *skimmer) {
	path, value := s.path[:0], s.value[:0]
	*s = *from
	s.path, s.value = append(path, from.path...), append(value, from.value...) //nolint:gocritic // Its own memory is used again.
}

func (d *document) copyFrom(from *document) {
	kind := d.kind[:0]
	*d = *from
	d.kind = append(kind, from.kind...) //nolint:gocritic // Its own memory is used again.
}
