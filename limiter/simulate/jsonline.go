package simulate

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
)

// maxDepth bounds the recursion over objects and arrays that are inside each other.
const maxDepth = 100

// jsonLine picks a few values out of a line of JSON. A server's line has some thirty that a check does not need, and
// a full decoder takes longer to pass over those than all the rest of a simulation takes. Like the servers, it
// allows broken UTF-8 and repeated names. What it returns is part of the line.
type jsonLine struct {
	text      string
	at, depth int
	// err is the first thing that was wrong. Nothing more is read after it.
	err error
}

var errNotJSON = errors.New("it is not one whole JSON object")

// eachOfLine reads the whole line as [jsonLine.each] does. Its error never quotes the line, which may hold secrets.
func (j *jsonLine) eachOfLine(visit func(name string)) error {
	if j.peek() != '{' {
		j.fail(errNotJSON)
	}
	if j.each("", visit); j.peek() != 0 || j.at < len(j.text) {
		j.fail(errNotJSON)
	}
	if errors.Is(j.err, errNotJSON) && strings.Contains(j.text, "\r") {
		return errCarriageReturn
	}
	return j.err
}

// each calls visit with each name of an object, and passes over any value that visit does not read.
func (j *jsonLine) each(field string, visit func(name string)) {
	for more := j.open(field, '{', '}'); more; more = j.next('}') {
		if j.peek() != '"' {
			j.fail(errNotJSON)
		}
		name := j.string(field)
		if !j.take(':') {
			j.fail(errNotJSON)
			return
		}
		j.peek()
		before := j.at
		if visit(name); j.at == before {
			j.raw()
		}
	}
}

// eachString calls visit with each string of an array.
func (j *jsonLine) eachString(field string, visit func(value string)) {
	for more := j.open(field, '[', ']'); more; more = j.next(']') {
		visit(j.string(field))
	}
}

// string reads a string, or null as an empty one.
func (j *jsonLine) string(field string) string {
	if j.peek() != '"' {
		j.null(field)
		return ""
	}
	start := j.at
	if j.skipString() {
		return j.text[start+1 : j.at-1]
	}
	text, _ := jsontext.AppendUnquote(nil, j.text[start:j.at]) // It replaces broken UTF-8, and reports that.
	return string(text)
}

// null reads a value that is not of the field's type.
func (j *jsonLine) null(field string) {
	if j.raw() != "null" {
		j.fail(fmt.Errorf("%s: has the wrong type", field))
	}
}

// raw reads any value, and returns it as it was written.
func (j *jsonLine) raw() string {
	first := j.peek()
	start := j.at
	switch first {
	case '"':
		j.skipString()
	case '{':
		j.each("", func(string) {})
	case '[':
		for more := j.open("", '[', ']'); more; more = j.next(']') {
			j.raw()
		}
	default:
		j.skipBare()
	}
	if j.err != nil {
		return ""
	}
	return j.text[start:j.at]
}

// skipBare passes over a number, true, false or null.
func (j *jsonLine) skipBare() {
	text, end := j.text, j.at
	for end < len(text) && text[end] > ' ' && text[end] != ',' && text[end] != '}' && text[end] != ']' {
		end++
	}
	word := text[j.at:end]
	if j.at = end; !isUsualWord(word) && !jsontext.Value(word).IsValid() {
		j.fail(errNotJSON)
	}
}

// isUsualWord is true of true, false, null and a number without a sign or an exponent.
func isUsualWord(word string) bool {
	whole, fraction, hasPoint := strings.Cut(word, ".")
	if isDigits(whole) {
		return (whole[0] != '0' || len(whole) == 1) && (!hasPoint || isDigits(fraction))
	}
	return word == "true" || word == "false" || word == "null"
}

func isDigits(text string) bool {
	for _, b := range []byte(text) {
		if b < '0' || b > '9' {
			return false
		}
	}
	return text != ""
}

// standsForItself is true of the ASCII that a string holds without an escape.
var standsForItself = func() (table [256]bool) {
	for b := ' '; b < utf8.RuneSelf; b++ {
		table[b] = b != '"' && b != '\\'
	}
	return table
}()

// skipString passes over a string, and says whether it is just what stands between its quotes.
func (j *jsonLine) skipString() (plain bool) {
	text := j.text
	plain = true
	for at := j.at + 1; at < len(text); at++ {
		switch b := text[at]; {
		case standsForItself[b]:
		case b == '"':
			j.at = at + 1
			return plain
		case b >= utf8.RuneSelf:
			plain = false
		case b == '\\' && isEscape(text[at+1:]):
			at, plain = at+1, false
		default:
			at = len(text)
		}
	}
	j.fail(errNotJSON)
	return false
}

// isEscape says whether a text may follow a backslash.
func isEscape(text string) bool {
	if len(text) > 4 && text[0] == 'u' {
		return strings.Trim(text[1:5], "0123456789abcdefABCDEF") == ""
	}
	return text != "" && strings.IndexByte(`"\/bfnrt`, text[0]) >= 0
}

// open enters an object or an array, and says whether anything is in it. Null counts as empty.
func (j *jsonLine) open(field string, opening, closing byte) bool {
	switch {
	case !j.take(opening):
		j.null(field)
	case j.depth == maxDepth:
		j.fail(errNotJSON)
	case !j.take(closing):
		j.depth++
		return true
	}
	return false
}

// next reads what follows a member or an element, and says whether another is to come.
func (j *jsonLine) next(closing byte) bool {
	if j.take(',') {
		return true
	}
	if j.depth--; !j.take(closing) {
		j.fail(errNotJSON)
	}
	return false
}

func (j *jsonLine) take(b byte) bool {
	if j.peek() != b {
		return false
	}
	j.at++
	return true
}

// peek returns the next byte that is not white space, or 0 at the end.
func (j *jsonLine) peek() byte {
	for ; j.at < len(j.text); j.at++ {
		if b := j.text[j.at]; b > ' ' || (b != ' ' && b != '\t' && b != '\r' && b != '\n') {
			return b
		}
	}
	return 0
}

func (j *jsonLine) fail(err error) {
	if j.at = len(j.text); j.err == nil {
		j.err = err
	}
}
