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

	"github.com/weir/weir/internal/plainjson"
	"github.com/weir/weir/subjects"
)

// reader takes typed values from a JSON text, without reflection, because it runs for every check.
// After the first error every read does nothing, so callers look at err once, at the end.
//
// Plain JSON, which nearly every check is, is read by the scanner. Anything else is read by the decoder.
type reader struct {
	// source is a copy of the input. Plain strings are slices of it, which saves an allocation each.
	source  string
	plain   bool
	scanner plainjson.Scanner
	decoder jsontext.Decoder
	input   bytes.Buffer
	err     error
}

var readers = sync.Pool{New: func() any { return new(reader) }}

// read gives pass a reader of data, which must hold one JSON value, and returns the first error. If the
// data is not plain or has an error, pass is called a second time, and must then start afresh.
func read(data []byte, pass func(*reader), options ...jsontext.Options) error {
	r := readers.Get().(*reader)
	defer readers.Put(r)
	r.source = string(data)
	if r.scan(pass) {
		return nil
	}
	return r.decode(data, pass, options)
}

// scan says whether the source was plain, and pass found no error in it.
func (r *reader) scan(pass func(*reader)) bool {
	r.plain, r.scanner, r.err = true, plainjson.NewScanner(r.source), nil
	pass(r)
	return r.err == nil && r.scanner.Finished()
}

func (r *reader) decode(data []byte, pass func(*reader), options []jsontext.Options) error {
	r.plain, r.input, r.err = false, *bytes.NewBuffer(data), nil
	r.decoder.Reset(&r.input, options...)
	pass(r)
	if r.err == nil {
		if _, err := r.decoder.ReadToken(); !errors.Is(err, io.EOF) {
			r.fail(subjects.BadRequest, "not valid JSON: there is more after the first value")
		}
	}
	return r.err
}

// nextIs says whether the next value is an object or an array, as open says.
func (r *reader) nextIs(open jsontext.Kind) bool {
	if r.plain {
		return r.scanner.Peek() == byte(open)
	}
	return r.decoder.PeekKind() == open
}

// offset is where the last value ended.
func (r *reader) offset() int {
	if r.plain {
		return r.scanner.Offset()
	}
	return int(r.decoder.InputOffset())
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

// raw returns the next value as it was written, or "null" after an error.
func (r *reader) raw() string {
	if r.err != nil {
		return "null"
	}
	if r.plain {
		return r.scanner.Value()
	}
	value, err := r.decoder.ReadValue()
	if err != nil {
		r.failSyntax(err)
		return "null"
	}
	end := r.offset()
	return r.source[end-len(value) : end]
}

// each calls visit for every member of an object or element of an array; open says which is expected.
// Null and "" count as empty. For any other value the error says that the field must be what.
func (r *reader) each(field string, open jsontext.Kind, what string, visit func()) {
	if r.err != nil || !r.nextIs(open) {
		if value := r.raw(); value != "null" && value != `""` {
			r.fail(subjects.BadRequest, "%s: must be %s", field, what)
		}
		return
	}
	if r.plain {
		r.scanner.Elements(visit) // A plain object does not get this far; see members.
		return
	}
	_, err := r.decoder.ReadToken()
	r.failSyntax(err)
	for r.err == nil {
		if kind := r.decoder.PeekKind(); kind == '}' || kind == ']' {
			_, err = r.decoder.ReadToken()
			r.failSyntax(err)
			return
		}
		visit()
	}
}

// members calls visit with each name of an object. Visit must read the value.
func (r *reader) members(field string, visit func(name string)) {
	if r.plain && r.nextIs('{') {
		r.scanner.Members(visit)
		return
	}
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
	if digits, err := strconv.ParseUint(value, 10, 64); err == nil && digits <= MaxAmount {
		return int64(digits), true
	}
	if value[0] == '"' && InDollars(unquote(value)) {
		return r.dollars(field, unquote(value)), true
	}
	number, err := strconv.ParseFloat(value, 64)
	switch {
	case errors.Is(err, strconv.ErrSyntax):
		r.fail(subjects.BadRequest, "%s: must be a number", field)
	case number < 0:
		r.fail(subjects.BadRequest, "%s: must not be negative", field)
	case number > MaxAmount:
		r.fail(subjects.TooLarge, "%s: must be at most 10^12", field)
	case !isWhole(value):
		r.fail(subjects.BadRequest, "%s: must be a whole number", field)
	}
	return int64(number), true
}

func (r *reader) dollars(field, text string) int64 {
	amount, err := ParseDollars(text)
	if field != "units."+subjects.MicroUSD {
		r.fail(subjects.BadRequest, "%s: must be a number; only units.%s can be in dollars", field, subjects.MicroUSD)
	} else if err != nil {
		r.fail(subjects.BadRequest, "%s: %v", field, err)
	}
	return amount
}

// isWhole says whether a JSON number is a whole number. It looks at the digits, because a float would
// round 1.00000000000000000001 to 1. A number is whole if it is zero, or if all its significant digits
// stand before the point once the exponent has moved that.
func isWhole(number string) bool {
	mantissa, exponent, _ := strings.Cut(strings.ToLower(number), "e")
	integer, fraction, _ := strings.Cut(mantissa, ".")
	significant := strings.TrimRight(integer+fraction, "0")
	shift, _ := strconv.ParseInt(exponent, 10, 32) // It is 0 if absent, and clamped if huge.
	return strings.TrimLeft(significant, "-") == "" || int64(len(significant)) <= int64(len(integer))+shift
}

func (r *reader) boolean(field string) bool {
	value := r.raw()
	if value != "true" && value != "false" && value != "null" && value != `""` {
		r.fail(subjects.BadRequest, "%s: must be true or false", field)
	}
	return value == "true"
}
