package simulate

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// jsonLine picks a few values out of a line of JSON. A server's line has some thirty that a check does not need, and
// a full decoder takes longer to pass over those than all the rest of a simulation takes. Like the servers, it
// allows broken UTF-8 and repeated names. What it returns may be part of the line.
type jsonLine struct {
	// err is the first value that had the wrong type.
	err error
}

// read calls visit with each member of a line. Its error never quotes the line, which may hold secrets.
func (j *jsonLine) read(line []byte, visit func(name string, value gjson.Result)) error {
	text := string(line)
	switch object := gjson.Parse(text); {
	case object.IsObject() && gjson.Valid(text):
		j.each("", object, visit)
		return j.err
	case strings.Contains(text, "\r"):
		return errCarriageReturn
	}
	return errors.New("it is not one whole JSON object")
}

// each calls visit with each member of an object.
func (j *jsonLine) each(field string, object gjson.Result, visit func(name string, value gjson.Result)) {
	if j.has(field, object, object.IsObject()) {
		object.ForEach(func(name, value gjson.Result) bool {
			visit(name.Str, value)
			return true
		})
	}
}

// eachString calls visit with each string of an array.
func (j *jsonLine) eachString(field string, array gjson.Result, visit func(value string)) {
	if j.has(field, array, array.IsArray()) {
		array.ForEach(func(_, value gjson.Result) bool {
			visit(j.string(field, value))
			return true
		})
	}
}

// string replaces broken UTF-8, as a decoder would.
func (j *jsonLine) string(field string, value gjson.Result) string {
	if j.has(field, value, value.Type == gjson.String) && !utf8.ValidString(value.Str) {
		return string([]rune(value.Str))
	}
	return value.Str
}

// has returns hasRightType. Any other value is an error, but for null, which counts as empty.
func (j *jsonLine) has(field string, value gjson.Result, hasRightType bool) bool {
	if !hasRightType && value.Type != gjson.Null && j.err == nil {
		j.err = fmt.Errorf("%s: has the wrong type", field)
	}
	return hasRightType
}
