package admin

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound/internal/deliver"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

func platform(t testing.TB) *policy.Policy {
	p, err := policy.Parse([]byte("extends: platform"))
	testenv.Must(t, err)
	return p
}

func withURL(url string) string { return fmt.Sprintf(`{"tenant":"a","body":"x","url":%q}`, url) }

func with(members string) string {
	return `{"tenant":"a","url":"https://example.com/hush",` + members + `}`
}

var refusals = map[string]string{
	`[]`: "bad_request: the request must be a JSON object",
	`{"url":"https://example.com","body":"x"}`: "bad_request: tenant: is required",
	`{"tenant":1.5}`:                                                                 "bad_request: tenant: must be a string or an integer",
	withURL(""):                                                                      "bad_request: url: is required",
	withURL("example.com/hush"):                                                      "bad_request: url: must begin",
	withURL("file:///hush"):                                                          "bad_request: url: must begin",
	withURL("https:hush"):                                                            "bad_request: url: has no host",
	withURL("https://:80/hush"):                                                      "bad_request: url: has no host",
	withURL("https://example.com:65536/hush"):                                        "bad_request: url: the port",
	withURL("https://example.com/hush%zz"):                                           "bad_request: url: is malformed",
	withURL("https://example.com/?hush=a\nb"):                                        "bad_request: url: has a line break",
	withURL("https://example.com/" + strings.Repeat("x", 4096)):                      "too_large: url",
	with(`"payload":null`):                                                           "bad_request: payload or body",
	with(`"payload":{},"body":"x"`):                                                  "bad_request: payload and body",
	with(`"body":{}`):                                                                "bad_request: body",
	with(`"body":"` + strings.Repeat("x", maxBodyBytes+1) + `"`):                     "too_large: body",
	with(`"body":"x","id":"` + strings.Repeat("x", 129) + `"`):                       "too_large: id",
	with(`"body":"x","queue":"payment"`):                                             `bad_request: queue: none is named "payment"; did you mean "payments"?`,
	with(`"body":"x","ttl_ms":-1`):                                                   "bad_request: ttl_ms",
	with(`"body":"x","ttl_ms":1e300`):                                                "bad_request: ttl_ms",
	with(`"body":"x","ttl":5`):                                                       "bad_request: ttl: unknown field",
	with(`"body":"x","headers":{"a b":"hush"}`):                                      `bad_request: headers: "a b" is not`,
	with(`"body":"x","headers":{"a":"hush\r\nHost: b"}`):                             "bad_request: headers: the value of A",
	with(`"body":"x","headers":{"a":"hush","A":"hush"}`):                             "bad_request: headers: A is given twice",
	with(`"body":"x","headers":{" hOST":"hush"}`):                                    "bad_request: headers: Host is set by Weir",
	with(`"body":"x","headers":{"WEBHOOK-SIGNATURE":"hush"}`):                        "bad_request: headers: Webhook-Signature is set",
	with(`"body":"x","headers":{"webhook_id":"hush"}`):                               "bad_request: headers: Webhook_id is set",
	with(`"body":"x","headers":{"content-length":"1"}`):                              "bad_request: headers: Content-Length is set",
	with(`"body":"x","headers":{"a":"` + strings.Repeat("x", maxHeaderBytes) + `"}`): "too_large: headers",
}

func TestRefusalsNameTheFieldAndQuoteNoSecret(t *testing.T) {
	p := platform(t)
	for request, want := range refusals {
		if _, err := parse([]byte(request), p); err == nil || !strings.HasPrefix(err.Error(), want) || strings.Contains(err.Error(), "hush") {
			t.Errorf("%.100s: got %v, want %s", request, err, want)
		}
	}
}

func TestUntidyWebhookIsReadAsMeant(t *testing.T) {
	got, err := parse([]byte(`{"tenant": 12, "id": null, "url": " HTTPS://Example.com/a\r\n", "payload": [1, 2] , "body": "",
		"queue": " Payments", "ttl_ms": 6e4, "headers": {"x-kind ": " goal\n"}}`), platform(t))
	testenv.Must(t, err)
	want := &queue.Webhook{
		Key: queue.Key{Queue: "payments", Tenant: "12"}, URL: "https://example.com/a", Body: []byte("[1, 2]"),
		TTLMS: 60_000, Headers: map[string]string{"X-Kind": "goal"},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

// FuzzParse demands that whatever is accepted makes a request that net/http can write.
func FuzzParse(f *testing.F) {
	for request := range refusals {
		if len(request) < 200 {
			f.Add([]byte(request))
		}
	}
	f.Add([]byte(withURL("https://rené:x@Bücher.example:443/a/../gól b?q='é'#top")))
	f.Add([]byte(with(`"payload":{"a":1},"id":7,"headers":{"a":"b"},"ttl_ms":5`)))
	p := platform(f)
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := parse(data, p)
		if err != nil {
			if _, coded := errors.AsType[*subjects.Error](err); !coded {
				t.Fatalf("an error without a code: %v", err)
			}
			return
		}
		// The URL is normalized once more as it is sent, which must change nothing.
		if again, err := deliver.NormalizeURL(m.URL); again != m.URL {
			t.Fatalf("%s is sent as %s, %v", m.URL, again, err)
		}
		request, err := http.NewRequest(http.MethodPost, m.URL, bytes.NewReader(m.Body))
		testenv.Must(t, err)
		for name, value := range m.Headers {
			request.Header.Set(name, value)
		}
		if err := request.Write(io.Discard); err != nil {
			t.Fatal(err)
		}
	})
}
