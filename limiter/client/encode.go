package client

import (
	"encoding/json"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/subjects"
)

// encode writes a check. The usual one, of names and ids, is written without reflection, which is
// faster and keeps the check off the heap.
func encode(c *subjects.Check) []byte {
	if len(c.Attrs) > 0 || len(c.Units) > 0 || c.Cost != 0 || c.Detail {
		return marshal(*c)
	}
	data := quote(append(make([]byte, 0, 192), `{"resource":`...), c.Resource)
	for _, field := range [...]struct{ key, value string }{
		{`,"service":`, c.Service}, {`,"operation":`, c.Operation}, {`,"user":`, c.User}, {`,"token":`, c.Token},
		{`,"api_key":`, c.APIKey}, {`,"tenant":`, c.Tenant}, {`,"node":`, c.Node}, {`,"ip":`, c.IP},
		{`,"account":`, c.Account}, {`,"tier":`, c.Tier}, {`,"intent":`, c.Intent}, {`,"id":`, c.ID},
	} {
		if field.value != "" {
			data = quote(append(data, field.key...), field.value)
		}
	}
	if len(c.Scopes) > 0 {
		data = append(data, `,"scopes":[`...)
		for _, scope := range c.Scopes {
			data = append(quote(data, scope), ',')
		}
		data[len(data)-1] = ']'
	}
	if c.Headers {
		data = append(data, `,"headers":true`...)
	}
	return append(data, '}')
}

func quote(data []byte, text string) []byte {
	data, _ = jsontext.AppendQuote(data, text) // Invalid UTF-8 becomes U+FFFD, as it does in marshal.
	return data
}

// marshal uses the standard encoder, whose omitempty leaves out a cost of 0.
func marshal[T subjects.Check | subjects.Settle](request T) []byte {
	data, _ := json.Marshal(request) // Strings, numbers and collections of them always encode.
	return data
}
