package simulate

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

const routes = `
extends: simple
gateway:
  trusted_proxies: [10.0.0.0/8]
  routes:
    - {path: "POST /export", resource: export, cost: 5}
    - {path: "shop.example/", resource: shop}
    - {path: /café, resource: cafe}
`

func parsePolicy(t testing.TB, text string) *policy.Policy {
	p, err := policy.Parse([]byte(text))
	testenv.Must(t, err)
	return p
}

// describe gives a call's time of day and what its last check has.
func describe(call Call) string {
	at := call.Time.UTC().Format("15:04:05.999")
	if call.Settlement != nil {
		return fmt.Sprint(at, " settle ", call.Settlement.Real.Cost)
	}
	c := call.Draft[len(call.Draft)-1]
	return strings.Join(strings.Fields(fmt.Sprintln(at, c.IP, c.Resource, c.Operation, c.Cost, c.User, c.APIKey[:min(4, len(c.APIKey))])), " ")
}

const (
	when    = " [04/Jan/2027:10:30:00 +0100] "
	traefik = `{"StartUTC":"2027-01-04T09:30:00.25Z","RequestMethod":"POST","RequestPath":"/export?a=1","Duration":5,`
	caddy   = `"request":{"remote_ip":"192.0.2.7","method":"GET","host":"a","uri":"/"`
)

// samples holds, by format, pairs of a line and its description or a part of its error.
var samples = map[string][][2]string{
	"combined": {
		{`192.0.2.7 - -` + when + `"POST /export?a=1 HTTP/1.1" 200 5 "-" "curl"`, "09:30:00 192.0.2.7 export write 5"},
		{`2001:db8::7 - ada [x] l` + when + `"GET /a b HTTP/2.0" 200 -`, "09:30:00 2001:db8::/64 http read 1 ada [x] l"},
		{`192.0.2.7 - ""` + when + `"GET /caf\xC3\xA9" 200 5`, "09:30:00 192.0.2.7 cafe read 1"},
		{`192.0.2.7 - -` + when + `"DELETE /a\" 200 \\ HTTP/1.1" 400 5 "\" \"" "-"`, "09:30:00 192.0.2.7 http mutate 1"},
		{`192.0.2.7 - -` + when + `"POST /static/../export HTTP/1.1" 200 5`, "09:30:00 192.0.2.7 export write 5"},
		{`shop.example:443 192.0.2.7 - ada` + when + `"GET / HTTP/1.1" 200 5`, "09:30:00 192.0.2.7 shop read 1 ada"},
		{`10.0.0.1 - -` + when + `"GET / HTTP/1.1" 200 5 "-" "a b" "198.51.100.1, 192.0.2.7"`, "09:30:00 192.0.2.7 http read 1"},
		{`192.0.2.7 - -` + when + `"GET / HTTP/1.1" 200 5 "-" "-" "198.51.100.1"`, "09:30:00 192.0.2.7 http read 1"},
		{`192.0.2.7, 10.0.0.1 - -` + when + `"GET /?q="a" HTTP/1.1" 200 5 "-" "-" 7 "app@file" "http://10.0.0.2" 1ms`, "09:30:00 192.0.2.7 http read 1"},
		{`unix: - - [2027-01-04T09:30:00+00:00] "OPTIONS /export HTTP/1.1" 204 0`, "09:30:00 127.0.0.1 preflight read 1"},
		{`192.0.2.7 - -` + when + `"\x16\x03\x01 \x02" 400 5 "-" "-"`, "no HTTP request"},
		{`192.0.2.7 - -` + when + `"-" 408 0 "-" "-"`, "no HTTP request"},
		{`192.0.2.7 - -` + when + `"GET /cut`, "does not have the form"},
		{`shop.example 198.51.100.1 10.0.0.9 - -` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`198.51.100.1 10.0.0.9 - -` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`192.0.2.7 - [192.0.2.7] - -` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`192.0.2.7 - - shop.example` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`10.0.0.9 - 192.0.2.7` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`192.0.2.7 shop.example ada` + when + `"GET / HTTP/1.1" 200 5`, "fields before its time"},
		{`host.example - -` + when + `"GET / HTTP/1.1" 200 5`, "not an IP address"},
		{`192.0.2.7 - - [04/01/2027:10:30:00] "GET / HTTP/1.1" 200 5`, "its time is not like"},
	},
	"traefik-json": {
		{traefik + `"ClientHost":"192.0.2.7","ClientUsername":"-","request_X-Api-Key":"k"}`, "09:30:00.25 192.0.2.7 export write 5 8254"},
		{traefik + `"ClientAddr":"192.0.2.7:5","ClientUsername":"ada"}`, "09:30:00.25 192.0.2.7 export write 5 ada"},
		{traefik + `"ClientHost":"192.0.2.7","request_X-Api-Key":"REDACTED"}`, "09:30:00.25 192.0.2.7 export write 5"},
		{`{"level":"info","message":"Starting"}`, "no RequestMethod"},
	},
	"caddy-json": {
		{`{"ts":1799055002.5,"duration":1.25,` + caddy + `,"headers":{"X-Api-Key":["k"]}}}`, "09:30:01.25 192.0.2.7 http read 1 8254"},
		{`{"ts":1799055000500.0,"user_id":"ada",` + caddy + `,"client_ip":"192.0.2.8"}}`, "09:30:00.5 192.0.2.8 http read 1 ada"},
		{`{"ts":1799055000500000000,` + caddy + `}}`, "09:30:00.5 192.0.2.7 http read 1"},
		{`{"ts":"2027-01-04T10:30:01.000+0100","duration":"500ms",` + caddy + `}}`, "09:30:00.5 192.0.2.7 http read 1"},
		{`{"ts":1799055000,"logger":"http.log.error.log0",` + caddy + `}}`, "not an entry of the access log"},
		{`{` + caddy + `}}`, "no time"},
	},
	"weir": {
		{`{"time":"2027-01-04T09:30:00.5Z","check":{"resource":"r","user":7}}`, "09:30:00.5 r 1 7"},
		{`{"time":"2027-01-04T09:30:00Z","settle":{"check":{"resource":"r","id":"1"},"cost":3}}`, "09:30:00 settle 3"},
		{`{"time":"2027-01-04T09:30:00Z","check":{"resource":"r","usr":"a"}}`, `unknown field "usr"`},
		{`{"time":"yesterday","check":{"resource":"r"}}`, "its time is not like"},
		{`{"check":{"resource":"r"}}`, "no time"},
		{`{"time":"2027-01-04T09:30:00Z"}`, "either"},
		{`{"time":"2027-01-04T09:30:00Z","che`, "not one whole JSON object"},
	},
}

func TestALineFillsTheFieldsThatItShowsAndCountsByItsStatus(t *testing.T) {
	p := parsePolicy(t, `
gateway:
  routes:
    - path: /{org}/
      fields: {tenant: path.org, attrs.page: query.page, user: header.X-User, account: body.email}
      count: {served: 2xx}`)
	for _, c := range []struct{ format, line, want string }{
		{"combined", `192.0.2.7 - -` + when + `"POST /acme/?page=2 HTTP/1.1" 200 5`, "acme 2 map[served:1]"},
		{"combined", `192.0.2.7 - -` + when + `"POST /acme/?page=2 HTTP/1.1" 500 5`, "acme 2 map[served:0]"},
		{"combined", `192.0.2.7 - -` + when + `"POST /acme/?page=2 HTTP/1.1" 499`, "acme 2 map[served:1]"},
		{"traefik-json", strings.Replace(traefik, "/export?a", "/a/?page", 1) + `"ClientHost":"192.0.2.7","request_X-User":"ada","DownstreamStatus":204}`, "a 1 ada map[served:1]"},
		{"caddy-json", `{"ts":1799055000,"status":404,` + strings.Replace(caddy, `"/"`, `"/a/?page=3"`, 1) + `}}`, "a 3 map[served:0]"},
	} {
		convert, err := newConverter(c.format, p, nil)
		testenv.Must(t, err)
		call, err := convert([]byte(c.line))
		testenv.Must(t, err)
		made := call.Draft[0]
		if got := fmt.Sprintln(made.Tenant, made.Attrs["page"], made.User, made.Account, made.Units); !slices.Equal(strings.Fields(got), strings.Fields(c.want)) {
			t.Errorf("%s: got %s", c.line, got)
		}
	}
}

func TestLinesAsServersWriteThem(t *testing.T) {
	for format, lines := range samples {
		convert, err := newConverter(format, parsePolicy(t, routes), nil)
		testenv.Must(t, err)
		for _, sample := range lines {
			call, err := convert([]byte(sample[0]))
			if err != nil && !strings.Contains(err.Error(), sample[1]) {
				t.Errorf("%s: %v", sample[0], err)
			} else if err == nil && describe(call) != sample[1] {
				t.Errorf("%s\n got %s\nwant %s", sample[0], describe(call), sample[1])
			}
		}
	}
}

func TestLogsAreReadAsContainersAndConsolesHandThemOut(t *testing.T) {
	const at = "2027-01-04T09:30:00.1Z "
	docker := func(part string) string {
		return fmt.Sprintf(`{"log":%q,"stream":"stdout","time":"2027-01-04T09:30:00Z"}`, part) + "\n"
	}
	for format, lines := range samples {
		line, want := lines[0][0], lines[0][1]
		cut := len("192.0.2.7 - ")
		for _, log := range []string{
			"web-1  | " + line, "\x1b[36mweb_1  | \x1b[0m" + line, "web-1  | " + at + line, at + line, "[pod/web-5d/nginx] " + line,
			"Jan  4 09:30:00 host nginx[71]: " + line, at + "stdout F " + line, docker(line + "\n"),
			at + "stdout P " + line[:cut] + "\n" + at + "stderr F \n" + at + "stdout F " + line[cut:],
			docker(strings.Repeat(" ", 16<<10)+line[:cut]) + docker(line[cut:]+"\r\n"),
		} {
			traffic, err := OpenTraffic(TrafficConfig{Paths: []string{"-"}, Stdin: strings.NewReader(log), Format: format, Draft: parsePolicy(t, routes)})
			testenv.Must(t, err)
			calls := slices.Collect(func(yield func(Call) bool) { traffic.Calls(t.Context(), yield) })
			if len(calls) != 1 || describe(calls[0]) != want || traffic.Skipped != 0 {
				t.Errorf("%.300q gave %d calls: %v %v", log, len(calls), traffic.Err, traffic.Unreadable)
			}
		}
	}
}

func TestTheFormatJustTriedIsNeverSuggested(t *testing.T) {
	if advice := adviceFor([]byte(samples["traefik-json"][0][0]), "Traefik_JSON"); strings.Contains(advice, "traefik") {
		t.Error(advice)
	}
}

func TestEachPolicyUsesItsOwnRoutes(t *testing.T) {
	convert, err := newConverter("Combined", parsePolicy(t, routes), parsePolicy(t, "extends: simple"))
	testenv.Must(t, err)
	call, err := convert([]byte(samples["combined"][0][0]))
	testenv.Must(t, err)
	if call.Draft[0].Resource != "export" || call.Current[0].Resource != "http" {
		t.Errorf("got %+v and %+v", call.Draft[0], call.Current[0])
	}
}

// FuzzLines gives every line to every format.
func FuzzLines(f *testing.F) {
	var converters []converter
	for _, format := range Formats {
		convert, err := newConverter(format, parsePolicy(f, routes), nil)
		testenv.Must(f, err)
		converters = append(converters, convert)
		for _, sample := range samples[format] {
			f.Add([]byte(sample[0]))
		}
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		_, _ = new(unwrapper).unwrap(line)
		for _, convert := range converters {
			overwritten := bytes.Clone(line)
			call, err := convert(overwritten)
			if err != nil {
				continue
			}
			before := describe(call)
			clear(overwritten)
			if describe(call) != before || call.Time.Unix() <= 0 {
				t.Fatalf("%s became %s", before, describe(call))
			}
			for _, request := range call.Draft {
				if request.Resource == "" || len(request.User) > check.MaxValueBytes || (request.IP != "") != request.Addr.IsValid() {
					t.Fatalf("the check is not valid: %+v", request)
				}
			}
		}
	})
}

// readFiles takes pairs of a file's name and its content, in the combined format.
func readFiles(t *testing.T, files ...string) (r *Traffic, calls []Call) {
	cfg, dir := TrafficConfig{Format: "combined", Draft: parsePolicy(t, routes)}, t.TempDir()
	for pair := range slices.Chunk(files, 2) {
		cfg.Paths = append(cfg.Paths, filepath.Join(dir, pair[0]))
		testenv.Must(t, os.WriteFile(filepath.Join(dir, pair[0]), []byte(pair[1]), 0o600))
	}
	r, err := OpenTraffic(cfg)
	testenv.Must(t, err)
	defer r.Close()
	return r, slices.Collect(func(yield func(Call) bool) { r.Calls(t.Context(), yield) })
}

func logOf(user string, seconds ...int) string {
	var log strings.Builder
	for _, second := range seconds {
		at := testenv.Epoch.Add(time.Duration(second) * time.Second).Format("02/Jan/2006:15:04:05 -0700")
		log.WriteString("192.0.2.7 - " + user + " [" + at + "] \"GET / HTTP/1.1\" 200 5\n")
	}
	return log.String()
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write([]byte(text))
	w.Close()
	return packed.String()
}

func TestFilesAreMergedByTimeHoweverTheyWereSaved(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(logOf("d", 7))
	r, calls := readFiles(t,
		"access.log", strings.Repeat("\x00", 2*maxLineBytes)+strings.TrimSpace(logOf("a", 9, 5)+logOf("b", 5)),
		"access.log.1.GZ", gzipped(logOf("c", 1))+gzipped(logOf("c", 6)), "empty.log", "", "empty.gz", "",
		"windows.log", "\uFEFF"+strings.ReplaceAll(logOf("e", 3, 8), "\n", "\r\n\r\n"), "powershell.log", utf16,
	)
	var got string
	for _, call := range calls {
		got += fmt.Sprint(call.Draft[0].User, call.Time.Second())
	}
	if _, percent := r.Progress(); got != "c1e3a5b5c6d7e8a9" || r.Err != nil || r.Skipped != 0 || percent != 100 {
		t.Errorf("got %s, %v, %v, %d%%", got, r.Err, r.Unreadable, percent)
	}
}

func TestLinesAreSortedAcrossBatches(t *testing.T) {
	// The first batch is cut just before the lines of second 1.
	log := strings.Repeat(logOf("-", 0), maxDisorder) + strings.Repeat(logOf("-", 2), maxDisorder) + logOf("-", 1, 1)
	_, calls := readFiles(t, "a.log", log)
	if len(calls) != 2*maxDisorder+2 || !slices.IsSortedFunc(calls, func(a, b Call) int { return a.Time.Compare(b.Time) }) {
		t.Errorf("%d calls are not in order", len(calls))
	}
}

func TestUnreadableLinesAreCountedAndTheFirstAreShown(t *testing.T) {
	long := strings.Replace(logOf("-", 2), " HTTP", "?"+strings.Repeat("q", 100_000)+" HTTP", 1)
	r, calls := readFiles(t, "a.log", "\n"+strings.Repeat("x", 2*maxLineBytes)+"\n"+logOf("-", 1)+strings.Repeat("junk\n", 7)+long)
	if len(calls) != 2 || r.Skipped != 8 || len(r.Unreadable) != maxShown ||
		!strings.Contains(r.Unreadable[0], "a.log:2: it is longer") || !strings.Contains(r.Unreadable[1], "a.log:4: it does not") {
		t.Errorf("got %d calls, and skipped %d: %q", len(calls), r.Skipped, r.Unreadable)
	}
}

func TestAFileThatCannotBeReadIsAnError(t *testing.T) {
	whole := gzipped(logOf("-", 1, 2, 3))
	for want, files := range map[string][]string{
		"try --format caddy-json":                              {"a.log", logOf("-", 1), "b.log", samples["caddy-json"][0][0]},
		"try --format traefik-json":                            {"a.log", samples["traefik-json"][0][0]},
		"the other formats are weir, traefik-json, caddy-json": {"a.log", "junk"},
		"carriage return":                                      {"a.log", strings.ReplaceAll(logOf("-", 1, 2), "\n", "\r")},
		"the input is empty":                                   {"a.log", "\n"},
		"a.gz: unexpected EOF":                                 {"a.gz", whole[:len(whole)-9]},
	} {
		if r, _ := readFiles(t, files...); r.Err == nil || !strings.Contains(r.Err.Error(), want) {
			t.Errorf("got %v, want %s", r.Err, want)
		}
	}
}
