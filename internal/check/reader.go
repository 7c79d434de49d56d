package check

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/subjects"
)

// reader takes typed values from a JSON text. After its first fault every read does nothing, so
// callers look at err once, at the end.
type reader struct {
	decoder jsontext.Decoder
	input   bytes.Buffer
	// source is a copy of the input. Plain strings are slices of it, which saves an allocation each.
	source string
	err    error
}

var readers = sync.Pool{New: func() any { return new(reader) }}

// read runs one pass over data, which must hold a single JSON value.
func read(data []byte, pass func(*reader), options ...jsontext.Options) error {
	r := readers.Get().(*reader)
	defer readers.Put(r)
	r.input, r.source, r.err = *bytes.NewBuffer(data), string(data), nil
	r.decoder.Reset(&r.input, options...)
	if pass(r); r.err == nil {
		if _, err := r.decoder.ReadToken(); !errors.Is(err, io.EOF) {
			r.fail(subjects.BadRequest, "not valid JSON: there is more after the first value")
		}
	}
	return r.err
}

func (r *reader) fail(code subjects.Code, format string, args ...any) {
	if r.err == nil {
		r.err = &subjects.Error{Code: code, Message: fmt.Sprintf(format, args...)}
	}
}

func (r *reader) failSyntax(err error) {
	if errors.Is(err, io.EOF) {
		r.fail(subjects.BadRequest, "not valid JSON: the message is empty")
	} else if err != nil {
		r.fail(subjects.BadRequest, "not valid JSON: %.200s", strings.TrimPrefix(err.Error(), "jsontext: "))
	}
}

// raw returns the next value as it was written, or "null" after a fault.
func (r *reader) raw() string {
	if r.err != nil {
		return "null"
	}
	value, err := r.decoder.ReadValue()
	if err != nil {
		r.failSyntax(err)
		return "null"
	}
	end := int(r.decoder.InputOffset())
	return r.source[end-len(value) : end]
}

// each calls visit at every member or element of the next value, which starts with open or is null.
func (r *reader) each(field string, open jsontext.Kind, what string, visit func()) {
	if r.err != nil || r.decoder.PeekKind() != open {
		if value := r.raw(); value != "null" && value != `""` {
			r.fail(subjects.BadRequest, "%s: must be %s", field, what)
		}
		return
	}
	_, err := r.decoder.ReadToken()
	for r.failSyntax(err); r.err == nil; visit() {
		if kind := r.decoder.PeekKind(); kind == '}' || kind == ']' {
			_, err = r.decoder.ReadToken()
			r.failSyntax(err)
			return
		}
	}
}

// members calls visit with each name of an object. Visit must read the value.
func (r *reader) members(field string, visit func(name string)) {
	r.each(field, '{', "a JSON object", func() {
		if name := r.raw(); r.err == nil {
			visit(unquote(name))
		}
	})
}

func unquote(quoted string) string {
	if !strings.Contains(quoted, `\`) {
		return quoted[1 : len(quoted)-1]
	}
	text, _ := jsontext.AppendUnquote(nil, quoted) // The decoder has validated it.
	return string(text)
}

func (r *reader) text(field string) string {
	value := r.raw()
	if value[0] == '"' {
		return r.bounded(field, unquote(value), MaxValueBytes)
	}
	if value != "null" {
		r.fail(subjects.BadRequest, "%s: must be a string", field)
	}
	return ""
}

// id reads a string, or an integer as its digits.
func (r *reader) id(field string, maxBytes int) string {
	value := r.raw()
	switch {
	case value[0] == '"':
		value = unquote(value)
	case value == "null":
		value = ""
	case strings.Trim(value, "-0123456789") != "":
		r.fail(subjects.BadRequest, "%s: must be a string or an integer", field)
	}
	return r.bounded(field, value, maxBytes)
}

func (r *reader) bounded(field, value string, maxBytes int) string {
	if len(value) > maxBytes {
		r.fail(subjects.TooLarge, "%s: %d bytes is more than the %d allowed", field, len(value), maxBytes)
	}
	return value
}

// amount reads a whole number. Forms such as 4000.0 and 4e3 are whole too.
func (r *reader) amount(field string) (amount int64, present bool) {
	value := r.raw()
	if value == "null" || value == `""` {
		return 0, false
	}
	number, err := strconv.ParseFloat(value, 64)
	switch {
	case errors.Is(err, strconv.ErrSyntax):
		r.fail(subjects.BadRequest, "%s: must be a number", field)
	case number < 0:
		r.fail(subjects.BadRequest, "%s: must not be negative", field)
	case number > MaxAmount:
		r.fail(subjects.TooLarge, "%s: must be at most 10^12", field)
	case !whole(value):
		r.fail(subjects.BadRequest, "%s: must be a whole number", field)
	}
	return int64(number), true
}

// whole looks at a JSON number's digits, since its nearest float may be whole when it is not.
func whole(number string) bool {
	mantissa, exponent, _ := strings.Cut(strings.ToLower(number), "e")
	integer, fraction, _ := strings.Cut(mantissa, ".")
	significant := strings.TrimRight(integer+fraction, "0")
	shift, _ := strconv.ParseInt(exponent, 10, 32) // It is 0 if absent, and clamped if huge.
	return strings.TrimLeft(significant, "-") == "" || int64(len(significant)) <= int64(len(integer))+shift
}

func (r *reader) flag(field string) bool {
	value := r.raw()
	if value != "true" && value != "false" && value != "null" && value != `""` {
		r.fail(subjects.BadRequest, "%s: must be true or false", field)
	}
	return value == "true"
}
