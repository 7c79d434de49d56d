package route

import (
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// accountOf gives the account that a POST has, or else the error. The headers are written as "Name: value".
func accountOf(t testing.TB, table *Table, target, body string, headers ...string) (string, error) {
	t.Helper()
	request := Request{Method: "POST", Target: target, Header: http.Header{}, Proxied: true, Body: func() ([]byte, error) { return []byte(body), nil }}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	matches, err := table.Match(request, subjects.Check{})
	if err != nil {
		return "", err
	}
	return matches[len(matches)-1].Check.Account, nil
}

func tableWithFields(t testing.TB) *Table {
	p, err := policy.Parse([]byte(`
gateway:
  routes:
    - {path: /body, fields: {account: body.email}}
    - {path: /nested, fields: {account: body.user.email}}
    - {path: /query, fields: {account: query.email}}
    - {path: /header, fields: {account: header.x-email}}
    - {path: "/path/{email}/", fields: {account: path.email}}
    - {path: "/rest/{email...}", fields: {account: path.email}}`))
	if err != nil {
		t.Fatal(err)
	}
	return NewTable(p)
}

const (
	asJSON  = "Content-Type: application/json"
	asForm  = "Content-Type: application/x-www-form-urlencoded"
	asParts = "Content-Type: multipart/form-data; boundary=B"
)

// parts makes a multipart form of parts that each begin with the parameters of their Content-Disposition.
func parts(each ...string) (body string) {
	for _, part := range each {
		body += "--B\r\nContent-Disposition: form-data; " + part + "\r\n"
	}
	return body + "--B--\r\n"
}

const adasPart = "name=\"email\"\r\n\r\nada"

// Each request is its target, its body and its headers.
var (
	plainRequests = [][]string{
		{"/body", `{"email": " ada ", "email_again": "x", "friend": {"email": "x"}, "a": 1, "a": 2}`, asJSON + "; charset=UTF-8"},
		{"/body", `{"\u0065mail": "\u0061da", "password": "50%;email=a&b=%"}`, "Content-Type: application/vnd.api+json"},
		{"/body", `{"email": "ada"}`, "Content-Type: text/plain;charset=UTF-8"},
		{"/body", `{"email": "ada"}`, asForm},
		{"/body?email=ada&next=/", "password=a;b%&%65mail=+%61da", asForm + "; charset=ISO-8859-1", "Content-Encoding: identity"},
		{"/body", parts(adasPart, "name=\"photo\"; filename=\"a.png\"\r\n\r\n{\x00:"), asParts},
		{"/body", parts("name=email\r\nContent-Type: text/plain; charset=utf-8\r\n\r\nada"), `Content-Type: multipart/form-data; boundary="B"`},
		{"/nested", `{"email": "x", "user": {"email": "ada"}}`, asJSON},
		{"/nested", "user%5Bemail%5D=ada&user%5Bpassword%5D=x", asForm},
		{"/query?a=1&email=%61da", "\x00 a file", "Content-Type: image/png"},
		{"/query?email=ada", "a=1", asForm},
		{"/header", "", "X-Email: ada"},
		{"/path/%61da/x/../y", ""},
		{"/PATH/ada", ""},
		{"/rest/ada", ""},
	}
	doubtfulRequests = [][]string{
		{"/body", `{}`, asJSON},
		{"/body", `{"email": " "}`, asJSON},
		{"/body", `{"email": null}`, asJSON},
		{"/body", `{"email": ["ada"]}`, asJSON},
		{"/body", `{"email": {"$ne": ""}}`, asJSON},
		{"/body", `{"email": 1.0}`, asJSON},
		{"/body", `{"email": 10000000000000001}`, asJSON},
		{"/body", `{"email": "x", "\u0065mail": "ada"}`, asJSON},
		{"/body", `{"email": "x", "EMAIL": "ada"}`, asJSON},
		{"/body", `{"email": "x", "e_maıl": "ada"}`, asJSON},
		{"/body", `{"email": "x", "email\u0000a": "ada"}`, asJSON},
		{"/body", `{"email": "ada\u0000x"}`, asJSON},
		{"/body", `{"email": "a\u200bda"}`, asJSON},
		{"/body", `{"email": "\ufeffada"}`, asJSON},
		{"/body", `{"email": "ada\ud800"}`, asJSON},
		{"/body", `{"email": "x"} {"email": "ada"}`, asJSON},
		{"/body", `[{"email": "ada"}]`, asJSON},
		{"/body", `{"email": "x", "a": "&email=ada&"}`, asJSON},
		{"/body", `{"email": "ada", "a": "&email=x&"}`, asForm},
		{"/body", `/*&email=x&*/{email: "ada"}`, asForm},
		{"/body", `email=x`, asJSON},
		{"/body", `{"email": "+AGE-da"}`, asJSON + "; charset=utf-7"},
		{"/body", `{"email": "x"}`, asJSON + `; a="; charset=utf-7"`},
		{"/body", `{"email": "x"}`, asJSON, "Content-Encoding: gzip"},
		{"/body", `{"email": "x"}`, asJSON, "Content_Encoding: gzip"},
		{"/body", `{"email": "x"}`, asJSON, asParts},
		{"/body", `{"email": "x"}`, asJSON, "Connection: content-type"},
		{"/body", `<a><email>ada</email><!--&email=x&--></a>`, "Content-Type: application/xml"},
		{"/body?email=ada", `{"email": "x"}`, asJSON},
		{"/body", "email=x&email=ada", asForm},
		{"/body", "email=x&+email=ada", asForm},
		{"/body", "email=x&email[0]=ada", asForm},
		{"/body", "email=x&[email]=ada", asForm},
		{"/body", "email=x&%u0065mail=ada", asForm},
		{"/body", "email=x&a=1;email=ada", asForm},
		{"/body", "email=ada;1", asForm},
		{"/body", "email=%u0061da", asForm},
		{"/body", "email=ada%A0", asForm},
		{"/body", "email=%C3%A9&_charset_=latin1", asForm},
		{"/body", "email=%C3%A9", asForm + "; charset=iso-8859-1"},
		{"/body", parts(adasPart, adasPart), asParts},
		{"/body", parts(adasPart, "name=\"a\"; name*=utf-8''email\r\n\r\nx"), asParts},
		{"/body", parts(adasPart, "name=\"a\"\r\nContent-Disposition: form-data; name=\"email\"\r\n\r\nx"), asParts},
		{"/body", parts(adasPart, "name=\"a\"\r\n\r\n\n--B\nContent-ID: email\n\nx"), asParts},
		{"/body", parts("name=\"email\"\r\nContent-Transfer-Encoding: base64\r\n\r\nYWRh"), asParts},
		{"/body", parts("name=\"email\"\r\nContent-Type: text/plain; charset=utf-7\r\n\r\n+AGE-da"), asParts},
		{"/body", parts("name=\"email\"; filename=\"a\"\r\n\r\nx"), asParts},
		{"/body", `{"email": "x"}` + "\r\n" + parts(adasPart), asParts},
		{"/body", parts(adasPart) + parts(adasPart), asParts},
		{"/nested", `{"user": {"email": "x"}, "User": {"email": "ada"}}`, asJSON},
		{"/query", ""},
		{"/query?email=x&Email=ada", ""},
		{"/query?email=ada#1", ""},
		{"/query?email=x", "email=ada", asForm},
		{"/header", "", "X-Email: x", "X-Email: ada"},
		{"/header", "", "X-Email: x", "X_Email: ada"},
		{"/header", "", "X-Email: x", "Connection: x-email"},
		{"/path/%2561da/", ""},
		{"/path/ada;1/", ""},
		{"/path/x/../ada/", ""},
		{"/rest/x/../ada", ""},
	}
)

func TestAFieldIsFoundHoweverAnHonestClientWritesIt(t *testing.T) {
	table := tableWithFields(t)
	for _, r := range plainRequests {
		if got, err := accountOf(t, table, r[0], r[1], r[2:]...); got != "ada" {
			t.Errorf("%q: got %q, %v", r, got, err)
		}
	}
	if got, err := accountOf(t, table, "/body", `{"email": 42}`); got != "42" {
		t.Errorf("a number: got %q, %v", got, err)
	}
}

func TestAFieldThatAnAppMightReadDifferentlyIsAnError(t *testing.T) {
	table := tableWithFields(t)
	for _, r := range doubtfulRequests {
		if got, err := accountOf(t, table, r[0], r[1], r[2:]...); err == nil {
			t.Errorf("%q: got %q", r, got)
		}
	}
}

// An app that reads an accepted body with Go's own parsers, whatever its type, finds the same account or none.
func FuzzABodyHasOneAccount(f *testing.F) {
	table := tableWithFields(f)
	for _, r := range append(plainRequests, doubtfulRequests...) {
		f.Add(r[1])
	}
	f.Fuzz(func(t *testing.T, body string) {
		for _, contentType := range []string{asJSON, asForm, asParts} {
			got, err := accountOf(t, table, "/body", body, contentType)
			if err != nil {
				continue
			}
			var decoded struct{ Email string }
			_ = json.NewDecoder(strings.NewReader(body)).Decode(&decoded)
			form, _ := url.ParseQuery(body)
			for _, found := range append(form["email"], decoded.Email) {
				if found != "" && strings.TrimSpace(found) != got {
					t.Errorf("%s: Weir reads %q, and the app %q", contentType, got, found)
				}
			}
		}
	})
}

func BenchmarkAFieldInALargeBody(b *testing.B) {
	const size = 1 << 20
	table := tableWithFields(b)
	for name, r := range map[string][2]string{
		"plain":   {`{"email":"ada","a":"` + strings.Repeat("x", size) + `"}`, asJSON},
		"members": {`{"email":"ada"` + strings.Repeat(`,"e":1`, size/6) + `}`, asJSON},
		"pairs":   {"email=ada" + strings.Repeat("&e=", size/3), asForm},
		"parts":   {parts(append(slices.Repeat([]string{"name=e\r\n\r\n"}, size/50), adasPart)...), asParts},
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if got, err := accountOf(b, table, "/body", r[0], r[1]); got != "ada" {
					b.Fatal(got, err)
				}
			}
		})
	}
}
