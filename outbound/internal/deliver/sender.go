// Package deliver makes one attempt at a webhook, and says what should follow from its result.
package deliver

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/secret"
	"github.com/weir/weir/subjects"
)

const (
	// maxResponseBytes of a response's headers are read, and as many of its body.
	maxResponseBytes = 64 << 10
	// bodyTimeout bounds the reading of a body, which serves only to keep the connection.
	bodyTimeout = time.Second
)

var errNotPublic = errors.New("the address is not public, and allow_networks does not list it")

// Result is how an attempt ended.
type Result struct {
	// Status is 0 if no response came.
	Status int
	// Error is empty for a 2xx. It never holds the URL's path, query or credentials.
	Error string
	// Forbidden means that the address may not be dialled.
	Forbidden  bool
	RetryAfter time.Duration
}

// Sender sends webhooks over a shared pool of connections. Its zero value is ready for use.
type Sender struct {
	mu        sync.Mutex
	transport *http.Transport
	allowed   []netip.Prefix
	timeout   time.Duration
}

// Close closes the idle connections.
func (s *Sender) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.transport != nil {
		s.transport.CloseIdleConnections()
	}
}

// pool starts afresh when the settings change, so no connection outlives its permission.
func (s *Sender) pool(settings *policy.Outbound) *http.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.transport != nil {
		if slices.Equal(s.allowed, settings.AllowNetworks) && s.timeout == settings.Timeout {
			return s.transport
		}
		s.transport.CloseIdleConnections()
	}
	s.allowed, s.timeout = settings.AllowNetworks, settings.Timeout
	// Control sees the very address that is dialled, so no DNS answer can slip past the rule.
	dialer := &net.Dialer{Timeout: s.timeout, Control: func(_, address string, _ syscall.RawConn) error {
		if target, err := netip.ParseAddrPort(address); err != nil || !reachable(target.Addr(), settings.AllowNetworks) {
			return errNotPublic
		}
		return nil
	}}
	s.transport = &http.Transport{
		DialContext: dialer.DialContext, TLSHandshakeTimeout: s.timeout, ForceAttemptHTTP2: true,
		MaxIdleConns: 2048, MaxIdleConnsPerHost: 256, IdleConnTimeout: 30 * time.Second,
		DisableCompression: true, MaxResponseHeaderBytes: maxResponseBytes,
	}
	return s.transport
}

// Attempt is one try at a webhook.
type Attempt struct {
	Message  *queue.Message
	Keys     secret.Keys
	Settings *policy.Outbound
	Now      func() time.Time
	// Starting is called once, when the request is signed and about to leave.
	Starting func()
}

// Send makes the attempt. It follows no redirect and uses no proxy.
func (s *Sender) Send(ctx context.Context, a Attempt) Result {
	ctx, cancel := context.WithTimeout(ctx, a.Settings.Timeout)
	defer cancel()
	request, err := a.request(ctx)
	transport := s.pool(a.Settings)
	if a.Starting(); err != nil {
		return Result{Error: "the stored webhook makes no valid request"}
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return failure(err, request.URL, a.Settings.Timeout)
	}
	defer response.Body.Close()
	// After a 101 the body is the bare connection, which no context would interrupt.
	if response.StatusCode != http.StatusSwitchingProtocols {
		defer time.AfterFunc(bodyTimeout, cancel).Stop()
		_, _ = io.CopyN(io.Discard, response.Body, maxResponseBytes) // The status has decided already.
	}

	result := Result{Status: response.StatusCode}
	if result.Status/100 != 2 {
		result.Error = strings.TrimSpace(fmt.Sprint("HTTP ", result.Status, " ", http.StatusText(result.Status)))
		result.RetryAfter = retryAfter(response.Header, a.Now())
	}
	return result
}

func (a Attempt) request(ctx context.Context) (*http.Request, error) {
	m, now := a.Message, a.Now()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, m.URL, bytes.NewReader(m.Body))
	if err != nil {
		return nil, err
	}
	header := request.Header
	header.Set("User-Agent", "Weir")
	if header.Set("Content-Type", "application/json"); !json.Valid(m.Body) {
		header.Set("Content-Type", "text/plain; charset=utf-8")
	}
	if user := request.URL.User; user != nil {
		password, _ := user.Password()
		request.SetBasicAuth(user.Username(), password)
	}
	for name, value := range m.Headers {
		header.Set(name, value)
	}
	if header["Idempotency-Key"] != nil || header["X-Idempotency-Key"] != nil {
		request.GetBody = nil // Or net/http would resend by itself, outside the pace.
	}
	id := headerSafe(m.ID)
	signature, err := a.Keys.Sign(id, now, m.Body)
	header.Set(standardwebhooks.HeaderWebhookID, id)
	header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	return request, err
}

// headerSafe escapes an id that would not reach a receiver unchanged, which would break its signature.
func headerSafe(id string) string {
	if strings.ContainsFunc(id, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return subjects.Escape(id)
	}
	return id
}

func failure(err error, target *url.URL, timeout time.Duration) Result {
	if network, ok := errors.AsType[net.Error](err); ok && network.Timeout() {
		return Result{Error: "no answer within " + policy.FormatDuration(timeout)}
	}
	// net/http quotes a malformed response, and that may echo the request.
	text, _, _ := strings.Cut(err.Error(), ` "`)
	if uri := target.RequestURI(); len(uri) > 1 {
		text = strings.ReplaceAll(text, uri, "/…")
	}
	return Result{Error: fmt.Sprintf("%.200s", text), Forbidden: errors.Is(err, errNotPublic)}
}
