package check

import (
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"unicode"

	"golang.org/x/text/cases"

	"github.com/weir/weir/subjects"
)

func checkWith(fields string) string { return `{"resource":"r",` + fields + `}` }

func numberedList(n int, format string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(items, ",")
}

var badChecks = map[string]string{
	``:                               "bad_request: not valid JSON: the message is empty",
	`hello`:                          "bad_request: not valid JSON",
	`{"resource":"r"`:                "bad_request: not valid JSON",
	`{"resource":"r",}`:              "bad_request: not valid JSON",
	`{"resource":"r"} {}`:            "bad_request: not valid JSON: there is more",
	"{\"resource\":\"\xff\"}":        "bad_request: not valid JSON: invalid UTF-8",
	`[]`:                             "bad_request: check: must be a JSON object",
	`{}`:                             "bad_request: resource: is required",
	`null`:                           "bad_request: resource: is required",
	`{"resource":" "}`:               "bad_request: resource: is required",
	`{"resource":7}`:                 "bad_request: resource: must be a string",
	checkWith(`"tennant":"t"`):       `bad_request: unknown field "tennant"; did you mean "tenant"?`,
	checkWith(`"Tenant":"t"`):        `bad_request: unknown field "Tenant"; did you mean "tenant"?`,
	checkWith(`"user":"a","user":1`): `bad_request: not valid JSON: duplicate object member name "user"`,
	checkWith(`"user":1.5`):          "bad_request: user: must be a string or an integer",
	checkWith(`"user":true`):         "bad_request: user: must be a string or an integer",
	checkWith(`"cost":-1`):           "bad_request: cost: must not be negative",
	checkWith(`"cost":0.5`):          "bad_request: cost: must be a whole number",
	checkWith(`"cost":1e-400`):       "bad_request: cost: must be a whole number",
	checkWith(`"cost":1.00000000000000000001`): "bad_request: cost: must be a whole number",
	checkWith(`"cost":"1"`):                    "bad_request: cost: must be a number",
	checkWith(`"cost":1000000000001`):          "too_large: cost: must be at most 10^12",
	checkWith(`"cost":1e999`):                  "too_large: cost: must be at most 10^12",
	checkWith(`"units":{"tokens":-4}`):         "bad_request: units.tokens: must not be negative",
	checkWith(`"units":{"a":1,"A":2}`):         "bad_request: units.a: given twice",
	checkWith(`"units":[1]`):                   "bad_request: units: must be a JSON object",
	checkWith(`"attrs":{"a":{}}`):              "bad_request: attrs.a: must be a string",
	checkWith(`"scopes":"admin"`):              "bad_request: scopes: must be a list of strings",
	checkWith(`"scopes":[1]`):                  "bad_request: scopes: must be a string",
	checkWith(`"detail":1`):                    "bad_request: detail: must be true or false",
	checkWith(`"ip":"192.0.2"`):                `bad_request: ip: "192.0.2" is not an IP address`,
	checkWith(`"ip":"192.0.2.7, 192.0.2.8"`):   "is not an IP address",
	checkWith(`"intent":"two words"`):          "bad_request: intent: must be a short code",

	checkWith(`"intent":"` + strings.Repeat("x", 65) + `"`):     "too_large: intent: 65 bytes",
	checkWith(`"user":"` + strings.Repeat("x", 513) + `"`):      "too_large: user: 513 bytes",
	checkWith(`"tenant":"` + strings.Repeat("x", 129) + `"`):    "too_large: tenant: 129 bytes",
	checkWith(`"id":"` + strings.Repeat("x", 129) + `"`):        "too_large: id: 129 bytes",
	checkWith(`"scopes":[` + numberedList(65, `"%d"`) + `]`):    "too_large: scopes: 65",
	checkWith(`"attrs":{` + numberedList(33, `"%d":"v"`) + `}`): "too_large: attrs: 33",
	checkWith(`"id":1` + strings.Repeat(" ", 16<<10)):           "too_large: check:",
}

func TestBadChecksNameTheFieldAndTheCause(t *testing.T) {
	for text, want := range badChecks {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.80s: got %v, want %s", text, err, want)
		}
	}
}

func digest(t *testing.T, fields string) [32]byte {
	t.Helper()
	request, err := Parse([]byte(checkWith(fields)))
	if err != nil {
		t.Fatalf("%s: %v", fields, err)
	}
	return request.Digest()
}

func TestSpellingsOfOneCheck(t *testing.T) {
	for _, same := range [][]string{
		{`"user":"81"`, `"user":81`, "\r\n\t\"user\" : \"\\u0038\\u0031\" ", `"user":"81","headers":true,"detail":true`},
		{`"cost":1`, `"cost":null`, `"cost":1.0`, `"cost":10e-1`, `"user":"","scopes":[],"attrs":{"a":""},"units":{"n":null},"ip":null`},
		{`"account":"ada@example.org"`, `"account":" Ada@Example.ORG\n"`},
		{`"account":"ren\u00e9"`, `"account":"rene\u0301"`, `"account":"RENE\u0301\u00a0"`, `"account":"\uff52en\u00c9"`},
		{`"account":"\u01f0"`, `"account":"J\u030c"`},
		{`"attrs":{"r\u00f4le":"a"}`, `"attrs":{"Ro\u0302le":"a"}`},
		{`"scopes":["a","b"]`, `"scopes":["b","a","b"]`},
		{`"units":{"a":1,"b":4000}`, `"units":{"B":4e3,"a":1}`},
	} {
		for _, other := range same[1:] {
			if digest(t, other) != digest(t, same[0]) {
				t.Errorf("%s differs from %s", other, same[0])
			}
		}
	}
}

// Stored counters are found by these names.
func TestANameInNormalFormIsUnchanged(t *testing.T) {
	for _, name := range []string{"ada@example.org", "ren\u00e9@example.org", "straße", "οδος", "ışık", "山田", "김민준"} {
		if got := Name(name); got != name {
			t.Errorf("%q became %q", name, got)
		}
	}
}

func TestDifferentChecksHaveDifferentDigests(t *testing.T) {
	seen := map[[32]byte]string{}
	for _, fields := range []string{
		`"id":"a"`, `"user":"a"`, `"token":"a"`, `"api_key":"a"`, `"tenant":"a"`, `"node":"a"`, `"account":"a"`, `"tier":"a"`,
		`"intent":"a"`, `"service":"a"`, `"operation":"a"`, `"ip":"::1"`, `"ip":"::2"`, `"cost":0`, `"cost":2`,
		`"user":"a","token":"bc"`, `"user":"ab","token":"c"`, `"scopes":["a","b"]`, `"attrs":{"a":"b"}`, `"units":{"a":1}`, `"units":{"a":2}`,
		`"user":"ren\u00e9"`, `"user":"rene\u0301"`, // An application may hold these ids for two people.
	} {
		if other, clash := seen[digest(t, fields)]; clash {
			t.Errorf("%s is taken for %s", fields, other)
		}
		seen[digest(t, fields)] = fields
	}
}

func TestAddressesAsTheyAreCounted(t *testing.T) {
	for want, spellings := range map[string][]string{
		"192.0.2.7":         {"192.0.2.7", "192.0.2.7:4711", "::ffff:192.0.2.7", "[::FFFF:c000:207]:80", " 192.0.2.7 "},
		"2001:db8:1:2::/64": {"2001:db8:1:2::1", "2001:DB8:1:2:ffff::9", "[2001:db8:1:2::7]", "[2001:db8:1:2::7%eth0]:443"},
	} {
		for _, spelling := range spellings {
			if request, err := Parse([]byte(checkWith(`"ip":"` + spelling + `"`))); err != nil || request.IP != want {
				t.Errorf("%q: got %+v, %v, want %s", spelling, request, err, want)
			}
		}
	}
}

func TestSplitBatch(t *testing.T) {
	checks, err := SplitBatch([]byte(" [ {\"a\":1,\"a\":2} , 7,\"\xff\"]\n"))
	if got := fmt.Sprintf("%q", checks); err != nil || got != `["{\"a\":1,\"a\":2}" "7" "\"\xff\""]` {
		t.Errorf("got %s, %v", got, err)
	}
	for text, want := range map[string]string{
		`{}`: "must be a JSON array", `null`: "must be a JSON array", `[{},`: "not valid JSON", "[" + numberedList(1001, "%d") + "]": "too_large",
	} {
		if _, err := SplitBatch([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20s: got %v, want %s", text, err, want)
		}
	}
}

func TestSettlementKeepsWhatItDoesNotName(t *testing.T) {
	const reserved = `{"check":{"resource":"r","cost":3,"units":{"a":5,"b":6}}`
	s, err := ParseSettlement([]byte(reserved + `,"units":{"a":0}}`))
	if got := fmt.Sprint(s.Reserved.Units, s.Real.Units, s.Real.Cost); err != nil || got != "map[a:5 b:6] map[a:0 b:6] 3" {
		t.Errorf("got %s, %v", got, err)
	}
	for text, want := range map[string]string{
		reserved + `,"units":{"c":1}}`: "units.c: the check reserved none",
		reserved + `,"unit":{}}`:       `did you mean "units"`,
		`{"cost":1}`:                   "check: is required",
	} {
		if _, err := ParseSettlement([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}

// FuzzParse compares the parser with encoding/json: whatever it accepts must be valid, and mean the same, there.
func FuzzParse(f *testing.F) {
	for text := range badChecks {
		f.Add([]byte(text[:min(len(text), 200)]))
	}
	f.Add([]byte(checkWith(`"user":"a\n","ip":"[::1]:1","scopes":["s"],"attrs":{"k":"v"},"units":{"u":3},"cost":2,"detail":true`)))
	f.Fuzz(func(t *testing.T, data []byte) {
		_, batchErr := SplitBatch(data)
		_, settleErr := ParseSettlement(data)
		request, err := Parse(data)
		for _, err := range []error{batchErr, settleErr, err} {
			if _, coded := errors.AsType[*subjects.Error](err); (err == nil && !json.Valid(data)) || (err != nil && !coded) {
				t.Fatalf("%q gave %v", data, err)
			}
		}
		var plain subjects.Check
		if err == nil && json.Unmarshal(data, &plain) == nil && (plain.Resource != request.Resource || plain.User != request.User) {
			t.Fatalf("%q was read as %+v", data, request)
		}
	})
}

func TestEveryLetterFoldsAsItsOtherCasesDo(t *testing.T) {
	for letter := range rune(0x1F000) {
		if !unicode.IsUpper(letter) && !unicode.IsLower(letter) && !unicode.IsTitle(letter) {
			continue
		}
		text := string(letter)
		for _, other := range []string{string(unicode.SimpleFold(letter)), cases.Fold().String(text), Fold(text)} {
			if Fold(other) != Fold(text) {
				t.Errorf("%+q folds to %+q, and %+q to %+q", text, Fold(text), other, Fold(other))
			}
		}
	}
}

func FuzzAScannedCheckEqualsTheDecodedOne(f *testing.F) {
	for _, fields := range []string{
		`"user":7,"ip":"192.0.2.7","scopes":["b","a"],"attrs":{"A":"x"},"units":{"tokens":0},"cost":2,"detail":true`,
		` "user" : "a\"b\\" `, `"user":"\u0061"`, `"user":"a","user":"b"`, `"us\u0065r":"a"`, `"cost":1e3`, `"cost":01`, `"cost":1.0`,
		`"scopes":["a",]`, `"scopes":null`, `"attrs":{"a":"1","a":""}`, `"user":nullx`, `"user":"a"}{`, "\"user\":\"\x00\"",
	} {
		f.Add(checkWith(fields))
	}
	f.Fuzz(func(t *testing.T, text string) {
		var scanned, decoded Request
		r := &reader{source: text}
		if !r.scan(func(r *reader) { r.readCheck(&scanned) }) {
			return
		}
		err := r.decode([]byte(text), func(r *reader) { r.readCheck(&decoded) }, nil)
		if err != nil || !reflect.DeepEqual(scanned, decoded) {
			t.Errorf("scanned %+v, but decoded %+v, %v", scanned, decoded, err)
		}
	})
}

func TestAUsualCheckNeedsNoDecoder(t *testing.T) {
	r := &reader{source: `{"resource": "r", "user": 7, "scopes": ["a"], "units": {"tokens": 10}, "headers": true}` + "\n"}
	if !r.scan(func(r *reader) { r.readCheck(new(Request)) }) {
		t.Errorf("the scanner gave up: %v", r.err)
	}
}
