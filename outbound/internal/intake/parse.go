package intake

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/outbound/internal/field"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

const (
	maxBodyBytes   = 256 << 10
	maxURLBytes    = 4096
	maxHeaders     = 32
	maxHeaderBytes = 8 << 10
	maxTTL         = 366 * 24 * time.Hour
)

var (
	headerName = regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")
	// reservedHeaders carry the signature, choose the virtual host, or frame the request.
	reservedHeaders = []string{
		"Webhook-Id", "Webhook-Timestamp", "Webhook-Signature", "Host",
		"Content-Length", "Transfer-Encoding", "Trailer", "Te", "Connection", "Proxy-Connection", "Keep-Alive", "Upgrade", "Expect",
	}
)

// request is a [subjects.Webhook] as any language may write it.
type request struct {
	Tenant  field.ID          `json:"tenant"`
	URL     string            `json:"url"`
	Payload json.RawMessage   `json:"payload"`
	Body    string            `json:"body"`
	ID      field.ID          `json:"id"`
	Headers map[string]string `json:"headers"`
	Queue   string            `json:"queue"`
	TTLMS   float64           `json:"ttl_ms"`
}

func badRequest(format string, args ...any) error {
	return rpc.Errorf(subjects.BadRequest, format, args...)
}

// parse validates a webhook. Its error is a [*subjects.Error], which never quotes a URL or a header's value.
func parse(data []byte, p *policy.Policy) (*queue.Message, error) {
	r, err := rpc.Decode[request](data)
	if err != nil {
		return nil, err
	}
	m := &queue.Message{
		Key: queue.Key{Queue: cmp.Or(check.Name(r.Queue), policy.DefaultQueue), Tenant: string(r.Tenant)},
		ID:  string(r.ID), URL: strings.TrimSpace(r.URL), TTLMS: int64(math.Ceil(r.TTLMS)),
	}
	if _, known := p.Outbound.Queues[m.Queue]; !known {
		return nil, badRequest("queue: none is named %.64q%s", m.Queue, suggest.Hint(m.Queue, slices.Sorted(maps.Keys(p.Outbound.Queues))))
	}
	if r.TTLMS < 0 || r.TTLMS > float64(maxTTL.Milliseconds()) {
		return nil, badRequest("ttl_ms: must be from 0 to 366 days")
	}
	var bodyErr, headersErr error
	m.Body, bodyErr = r.body()
	m.Headers, headersErr = cleanHeaders(r.Headers)
	if err := cmp.Or(r.Tenant.Require("tenant"), r.ID.Bound("id"), checkURL(m.URL), bodyErr, headersErr); err != nil {
		return nil, err
	}
	return m, nil
}

func (r *request) body() ([]byte, error) {
	switch noPayload := field.Absent(r.Payload); {
	case noPayload && r.Body == "":
		return nil, badRequest("payload or body: one is required")
	case noPayload:
		return []byte(r.Body), field.Bound("body", len(r.Body), maxBodyBytes)
	case r.Body != "":
		return nil, badRequest("payload and body: give only one")
	default:
		return r.Payload, field.Bound("payload", len(r.Payload), maxBodyBytes)
	}
}

func checkURL(text string) error {
	if err := field.Bound("url", len(text), maxURLBytes); err != nil {
		return err
	}
	target, err := url.Parse(text)
	switch {
	case text == "":
		return badRequest("url: is required")
	case strings.ContainsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }):
		return badRequest("url: has a space or a control character in it; percent-encode it")
	case err != nil:
		return badRequest("url: is malformed; check its host, port and percent-encoding")
	case target.Scheme != "http" && target.Scheme != "https":
		return badRequest("url: must begin with http:// or https://")
	case target.Hostname() == "":
		return badRequest("url: has no host")
	}
	if port, err := strconv.ParseUint(cmp.Or(target.Port(), "80"), 10, 16); err != nil || port == 0 {
		return badRequest("url: the port must be from 1 to 65535")
	}
	return nil
}

func cleanHeaders(written map[string]string) (map[string]string, error) {
	if len(written) > maxHeaders {
		return nil, rpc.Errorf(subjects.TooLarge, "headers: %d is more than the %d allowed", len(written), maxHeaders)
	}
	headers, size := make(map[string]string, len(written)), 0
	for name, value := range written {
		name, value = http.CanonicalHeaderKey(strings.TrimSpace(name)), strings.TrimSpace(value)
		_, repeated := headers[name]
		switch {
		case !headerName.MatchString(name):
			return nil, badRequest("headers: %.64q is not a header's name", name)
		case slices.Contains(reservedHeaders, http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))): // CGI reads _ as -.
			return nil, badRequest("headers: %s is set by Weir", name)
		case repeated:
			return nil, badRequest("headers: %.64s is given twice", name)
		case strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }):
			return nil, badRequest("headers: the value of %.64s has a line break or a control character in it", name)
		}
		headers[name] = value
		size += len(name) + len(value)
	}
	return headers, field.Bound("headers", size, maxHeaderBytes)
}
