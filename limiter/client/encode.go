package client

import (
	"encoding/json"
	"slices"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// usualCheckBytes is room for the JSON of most checks.
const usualCheckBytes = 192

// appendAnyForm appends a check in the compact form if it has one, and otherwise as JSON.
func appendAnyForm(data []byte, c *subjects.Check) []byte {
	if part, ok := compact.AppendCheck(data, c); ok {
		return part
	}
	return appendJSON(data, c)
}

// appendAsJSON appends the JSON of a check that appendAnyForm wrote.
func appendAsJSON(data, request []byte) []byte {
	var c subjects.Check
	if compact.ReadCheck(request, &c) {
		return appendJSON(data, &c)
	}
	return append(data, request...)
}

// encode writes a check as JSON. It does without reflection, which is faster and keeps the check off the heap.
func encode(c *subjects.Check) []byte { return appendJSON(make([]byte, 0, usualCheckBytes), c) }

func appendJSON(data []byte, c *subjects.Check) []byte {
	data = appendQuoted(append(data, `{"resource":`...), c.Resource)
	for _, field := range [...]struct{ key, value string }{
		{`,"service":`, c.Service}, {`,"operation":`, c.Operation}, {`,"user":`, c.User}, {`,"token":`, c.Token},
		{`,"api_key":`, c.APIKey}, {`,"tenant":`, c.Tenant}, {`,"node":`, c.Node}, {`,"ip":`, c.IP},
		{`,"account":`, c.Account}, {`,"tier":`, c.Tier}, {`,"intent":`, c.Intent}, {`,"id":`, c.ID},
	} {
		if field.value != "" {
			data = appendQuoted(append(data, field.key...), field.value)
		}
	}
	if len(c.Scopes) > 0 {
		data = append(data, `,"scopes":[`...)
		for _, scope := range c.Scopes {
			data = append(appendQuoted(data, scope), ',')
		}
		data[len(data)-1] = ']' // This replaces the last comma.
	}
	data = appendEntries(data, `,"attrs":{`, c.Attrs, appendQuoted)
	data = appendEntries(data, `,"units":{`, c.Units, appendNumber)
	if c.Cost != 0 {
		data = appendNumber(append(data, `,"cost":`...), c.Cost)
	}
	if c.Headers {
		data = append(data, `,"headers":true`...)
	}
	if c.Detail {
		data = append(data, `,"detail":true`...)
	}
	return append(data, '}')
}

// appendEntries writes a map in the order of its names, because Weir knows a repeated refusal by its text.
func appendEntries[V any](data []byte, opening string, entries map[string]V, appendValue func([]byte, V) []byte) []byte {
	if len(entries) == 0 {
		return data
	}
	names := make([]string, 0, 4)
	for name := range entries {
		names = append(names, name)
	}
	slices.Sort(names)
	data = append(data, opening...)
	for _, name := range names {
		data = append(appendValue(append(appendQuoted(data, name), ':'), entries[name]), ',')
	}
	data[len(data)-1] = '}' // This replaces the last comma.
	return data
}

func appendNumber(data []byte, number int64) []byte { return strconv.AppendInt(data, number, 10) }

func appendQuoted(data []byte, text string) []byte {
	data, _ = jsontext.AppendQuote(data, text) // Invalid UTF-8 becomes U+FFFD, as it does in marshal.
	return data
}

// marshal uses encoding/json. The faster library that reads replies would not leave out a cost of 0,
// which has to be absent in order to count as 1.
func marshal[T subjects.Check | subjects.Settle](request T) []byte {
	data, _ := json.Marshal(request) // Strings, numbers and collections of them always encode.
	return data
}
