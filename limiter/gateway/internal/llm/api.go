// Package llm reads and rewrites the calls and replies of OpenAI's and Anthropic's APIs, so that the proxy
// can charge for tokens. It asks no limiter, logs nothing, and leaves alone whatever it does not know.
package llm

import (
	"compress/gzip"
	"compress/zlib"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"path"
	"regexp"
	"strings"

	"github.com/klauspost/compress/zstd"
)

// Endpoint is what a request asks of a provider.
type Endpoint uint8

// The endpoints. Those from Chat on are counted.
const (
	// Uncountable requests may spend in a way that cannot be read here.
	Uncountable Endpoint = iota
	// Free requests spend nothing.
	Free
	Chat
	Responses
	Embeddings
	Messages
)

var posts = []struct {
	suffix   string
	endpoint Endpoint
}{
	{"/chat/completions", Chat}, {"/responses", Responses}, {"/embeddings", Embeddings}, {"/messages", Messages},
	{"/messages/count_tokens", Free}, {"/responses/input_tokens", Free}, {"/moderations", Free}, {"/cancel", Free},
}

// plainPath has no character at which some server would end a path or decode it.
var plainPath = regexp.MustCompile(`^[A-Za-z0-9/._~:@-]+$`)

// EndpointOf goes by the end of a request's path, since servers that copy these APIs each have a prefix.
func EndpointOf(r *http.Request) Endpoint {
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodDelete:
		if r.ContentLength == 0 && !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
			return Free
		}
	case http.MethodPost:
		written := strings.TrimSuffix(r.URL.EscapedPath(), "/")
		for _, post := range posts {
			if strings.HasSuffix(written, post.suffix) && plainPath.MatchString(written) && path.Clean(written) == written {
				return post.endpoint
			}
		}
	}
	return Uncountable
}

// Usage is a number of tokens of each kind. The kinds do not overlap.
type Usage struct{ Input, CachedInput, CacheWrite, Output int64 }

// Problem is an answer of the proxy's own.
type Problem struct {
	Status  int
	Message string
	// Lasting marks a 429 that a short wait will not end.
	Lasting bool
}

// Write answers in the form of the API that a request is for.
func (p Problem) Write(w http.ResponseWriter, r *http.Request) {
	openAI, anthropic, code := "invalid_request_error", "invalid_request_error", any(nil)
	switch {
	case p.Status == http.StatusUnauthorized:
		anthropic, code = "authentication_error", "invalid_api_key"
	case p.Status == http.StatusForbidden:
		anthropic = "permission_error"
	case p.Status == http.StatusRequestEntityTooLarge:
		anthropic = "request_too_large"
	case p.Status == http.StatusTooManyRequests && p.Lasting:
		openAI, anthropic, code = "insufficient_quota", "rate_limit_error", "insufficient_quota"
		w.Header().Set("X-Should-Retry", "false") // Without it, both SDKs retry every 429.
	case p.Status == http.StatusTooManyRequests:
		openAI, anthropic, code = "rate_limit_error", "rate_limit_error", "rate_limit_exceeded"
	case p.Status >= http.StatusInternalServerError:
		openAI, anthropic = "server_error", "api_error"
	}
	body := object{"error": object{"message": p.Message, "type": openAI, "param": nil, "code": code}}
	if r.Header.Get("Anthropic-Version") != "" || EndpointOf(r) == Messages {
		body = object{"type": "error", "error": object{"type": anthropic, "message": p.Message}, "request_id": nil}
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(body) // If the client has gone, there is nobody to tell.
}

// object is a JSON object to be written.
type object = map[string]any

// ErrEncoding means that a body is compressed in a way that cannot be read here.
var ErrEncoding = errors.New("the Content-Encoding must be gzip, deflate or zstd, if there is one")

// maxZstdWindow is the largest window that HTTP allows (RFC 9659).
const maxZstdWindow = 8 << 20

// Decompress reads a body as its header's Content-Encoding says. Closing the result does not close the body.
func Decompress(header http.Header, body io.Reader) (io.ReadCloser, error) {
	switch strings.ToLower(strings.Join(header["Content-Encoding"], ",")) {
	case "", "identity":
		return io.NopCloser(body), nil
	case "gzip":
		return gzip.NewReader(body)
	case "deflate":
		return zlib.NewReader(body)
	case "zstd":
		decoder, err := zstd.NewReader(body, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return nil, ErrEncoding
}
