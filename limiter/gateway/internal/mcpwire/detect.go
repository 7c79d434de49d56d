package mcpwire

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
)

// maxNameBytes is more than "tools/call" takes with every letter escaped.
const maxNameBytes = 128

// Detector finds a tool call in a body of any kind and length, piece by piece, in a fixed amount of memory.
// It is for the paths of an app that are not meant for MCP, whose bodies need not even be JSON.
// The zero value is ready to use.
type Detector struct {
	// Found says that the body is a message, or a batch with a message, whose method is tools/call.
	Found bool
	// over says that the body's first value has ended, or that it is neither an object nor an array.
	over bool

	// messageDepth is the depth of a message's members: 1, or 2 in a batch.
	depth, messageDepth int
	inString, escaped   bool
	// current is the start of the string being read, and previous is the letters of the one before it.
	current  []byte
	previous string
}

// Scan takes the next piece of the body, and says whether the answer is known.
func (d *Detector) Scan(piece []byte) bool {
	for _, c := range piece {
		switch {
		case d.Found || d.over:
			return true
		case c == 0: // Without its NULs, a message in UTF-16 or UTF-32 reads like any other.
		case d.inString:
			d.scanString(c)
		case d.depth == 0:
			d.scanStart(c)
		case c == '"':
			d.inString, d.current = true, append(d.current[:0], c)
		case c == '{', c == '[':
			d.depth++
		case c == '}', c == ']':
			d.depth--
			d.over = d.depth == 0
		}
	}
	return d.Found || d.over
}

func (d *Detector) scanStart(c byte) {
	switch c {
	case '{':
		d.depth, d.messageDepth = 1, 1
	case '[':
		d.depth, d.messageDepth = 1, 2
	case ' ', '\t', '\r', '\n', 0xEF, 0xBB, 0xBF, 0xFE, 0xFF: // The last five make up the byte order marks.
	default:
		d.over = true
	}
}

func (d *Detector) scanString(c byte) {
	if len(d.current) < maxNameBytes {
		d.current = append(d.current, c)
	}
	d.inString, d.escaped = d.escaped || c != '"', !d.escaped && c == '\\'
	if !d.inString && d.depth == d.messageDepth {
		letters := lettersOf(text(d.current))
		d.Found, d.previous = d.previous == "method" && letters == "toolscall", letters
	}
}

// Guard returns the rest of a body that is too long to wait for. A read of it fails rather than give the end
// of a tool call's method, so the app never has a whole one.
func (d *Detector) Guard(rest io.ReadCloser) io.ReadCloser { return guarded{rest, d} }

type guarded struct {
	io.ReadCloser
	detector *Detector
}

func (g guarded) Read(into []byte) (int, error) {
	n, err := g.ReadCloser.Read(into)
	if g.detector.Scan(into[:n]); g.detector.Found {
		return 0, &http.MaxBytesError{Limit: MaxBodyBytes}
	}
	return n, err
}

// CheckDetectable returns an error for JSON that a server could decode, but in which a [Detector] is blind.
func CheckDetectable(header http.Header) error {
	isJSON := slices.ContainsFunc(header["Content-Type"], func(written string) bool {
		return strings.Contains(strings.ToLower(written), "application/json")
	})
	if isJSON && (!isUncompressed(header) || !isUTF8(header)) {
		return errors.New("this app has an MCP route, so JSON for it must be UTF-8 with no Content-Encoding")
	}
	return nil
}
