package admin

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/suggest"
	"github.com/weir/weir/outbound/internal/deliver"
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

// request is a [subjects.Webhook] in the looser form that is accepted, where an id may be an integer.
type request struct {
	Tenant   rpc.ID            `json:"tenant"`
	URL      string            `json:"url"`
	Payload  json.RawMessage   `json:"payload"`
	Body     string            `json:"body"`
	ID       rpc.ID            `json:"id"`
	Headers  map[string]string `json:"headers"`
	Queue    string            `json:"queue"`
	TTLMS    float64           `json:"ttl_ms"`
	Priority string            `json:"priority"`
}

// parse validates a webhook. Its error is a [*subjects.Error], which never quotes a URL or a header's value.
func parse(data []byte, p *policy.Policy) (*queue.Webhook, error) {
	r, err := rpc.Decode[request](data)
	if err != nil {
		return nil, err
	}
	hook := &queue.Webhook{
		Key: queue.Key{Queue: cmp.Or(check.Name(r.Queue), policy.DefaultQueue), Tenant: string(r.Tenant)},
		ID:  string(r.ID), TTLMS: int64(math.Ceil(r.TTLMS)),
	}
	if _, known := p.Outbound.Queues[hook.Queue]; !known {
		return nil, rpc.BadRequest("queue: none is named %.64q%s", hook.Queue, suggest.Hint(hook.Queue, slices.Sorted(maps.Keys(p.Outbound.Queues))))
	}
	if r.TTLMS < 0 || r.TTLMS > float64(maxTTL.Milliseconds()) {
		return nil, rpc.BadRequest("ttl_ms: must be from 0 to 366 days")
	}
	switch check.Name(r.Priority) {
	case subjects.HighPriority:
		hook.Priority = subjects.HighPriority
	case "", "normal":
	default:
		return nil, rpc.BadRequest(`priority: must be "high" or "normal"`)
	}
	var urlErr, bodyErr, headersErr error
	hook.URL, urlErr = CleanURL(r.URL)
	hook.Body, bodyErr = r.body()
	hook.Headers, headersErr = cleanHeaders(r.Headers)
	if err := cmp.Or(r.Tenant.Required("tenant"), r.ID.Optional("id"), urlErr, bodyErr, headersErr); err != nil {
		return nil, err
	}
	return hook, nil
}

func (r *request) body() ([]byte, error) {
	switch noPayload := rpc.Absent(r.Payload); {
	case noPayload && r.Body == "":
		return nil, rpc.BadRequest("payload or body: one is required")
	case noPayload:
		return []byte(r.Body), rpc.CheckSize("body", len(r.Body), maxBodyBytes)
	case r.Body != "":
		return nil, rpc.BadRequest("payload and body: give only one")
	default:
		return r.Payload, rpc.CheckSize("payload", len(r.Payload), maxBodyBytes)
	}
}

// CleanURL checks a URL that a webhook is to be sent to, and returns it as it is stored.
func CleanURL(typed string) (string, error) {
	typed = strings.TrimSpace(typed)
	if typed == "" {
		return "", rpc.BadRequest("url: is required")
	}
	if err := rpc.CheckSize("url", len(typed), maxURLBytes); err != nil {
		return "", err
	}
	normal, err := deliver.NormalizeURL(typed)
	if err != nil {
		return "", rpc.BadRequest("url: %v", err)
	}
	return normal, nil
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
			return nil, rpc.BadRequest("headers: %.64q is not a header's name", name)
		case slices.Contains(reservedHeaders, http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))): // Some servers read _ as -.
			return nil, rpc.BadRequest("headers: %s is set by Weir", name)
		case repeated:
			return nil, rpc.BadRequest("headers: %.64s is given twice", name)
		case strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }):
			return nil, rpc.BadRequest("headers: the value of %.64s has a line break or a control character in it", name)
		}
		headers[name] = value
		size += len(name) + len(value)
	}
	return headers, rpc.CheckSize("headers", size, maxHeaderBytes)
}
