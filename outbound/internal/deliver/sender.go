package deliver

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"html"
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
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	oteltrace "go.opentelemetry.io/otel/trace"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/trace"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/subjects"
)

const (
	// maxResponseBytes is how much is read of a response's headers, and also of its body.
	maxResponseBytes = 64 << 10
	// keptResponseBytes is how much of a failing response's body is kept. The rest is read only so that the
	// connection can be used again.
	keptResponseBytes = 1 << 10
	// bodyTimeout bounds the reading of a body.
	bodyTimeout = time.Second
)

var errNotPublic = errors.New("the address is not public, and allow_networks does not list it")

// attemptResult is how an attempt ended.
type attemptResult struct {
	// status is the HTTP status, or 0 if no response came.
	status int
	// failure is empty for a 2xx. It never holds the URL's path, query or credentials.
	failure string
	// response is the start of a failing response's body, as valid UTF-8.
	response         string
	forbiddenAddress bool
	retryAfter       time.Duration
}

// connectionPool is the HTTP transport that all attempts share, and the settings that it was made with.
type connectionPool struct {
	mu        sync.Mutex
	transport *http.Transport
	allowed   []netip.Prefix
	timeout   time.Duration
	proxy     string
}

// Close closes the idle connections.
func (d *Deliverer) Close() {
	d.connections.mu.Lock()
	defer d.connections.mu.Unlock()
	if d.connections.transport != nil {
		d.connections.transport.CloseIdleConnections()
	}
}

// transportFor returns the shared transport. It makes a new one when the settings have changed, so that a
// connection is not used again once its address is no longer allowed.
func (p *connectionPool) transportFor(settings *policy.Outbound) *http.Transport {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.transport != nil {
		if slices.Equal(p.allowed, settings.AllowNetworks) && p.timeout == settings.Timeout && p.proxy == settings.Proxy {
			return p.transport
		}
		p.transport.CloseIdleConnections()
	}
	p.allowed, p.timeout, p.proxy = settings.AllowNetworks, settings.Timeout, settings.Proxy
	// Control is given the address that is about to be dialled, after DNS, so no DNS answer can get round the
	// check.
	dialer := &net.Dialer{Timeout: p.timeout, Control: func(_, address string, _ syscall.RawConn) error {
		if target, err := netip.ParseAddrPort(address); err != nil || !reachable(target.Addr(), settings.AllowNetworks) {
			return errNotPublic
		}
		return nil
	}}
	p.transport = &http.Transport{
		DialContext: dialer.DialContext, TLSHandshakeTimeout: p.timeout, ForceAttemptHTTP2: true,
		MaxIdleConns: 2048, MaxIdleConnsPerHost: 256, IdleConnTimeout: 30 * time.Second,
		DisableCompression: true, MaxResponseHeaderBytes: maxResponseBytes,
	}
	if settings.Proxy != "" {
		dialer.Control = nil // Only the proxy is dialled, and it is usually at a private address.
		p.transport.Proxy = throughProxy(settings, net.DefaultResolver.LookupNetIP)
	}
	return p.transport
}

// send makes the HTTP request. It follows no redirect, and uses no proxy but that of the policy.
func (d *Deliverer) send(ctx context.Context, a Attempt, leaving func()) attemptResult {
	ctx, cancel := context.WithTimeout(ctx, a.settings.Timeout)
	defer cancel()
	request, err := a.signedRequest(ctx, d.Now())
	transport := d.connections.transportFor(a.settings)
	leaving()
	if err != nil {
		return attemptResult{failure: "the stored webhook makes no valid request"}
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return describeFailure(err, request.URL, a.settings.Timeout)
	}
	defer response.Body.Close()
	result := attemptResult{status: response.StatusCode}
	if result.status/100 != 2 {
		result.failure = strings.TrimSpace(fmt.Sprint("HTTP ", result.status, " ", http.StatusText(result.status)))
		result.retryAfter, _ = retry.After(response.Header, d.Now())
	}
	// After a 101 the body is the bare connection, which no context would interrupt.
	if result.status == http.StatusSwitchingProtocols {
		return result
	}
	// The status has decided the attempt, so a failure to read the body changes nothing.
	defer time.AfterFunc(bodyTimeout, cancel).Stop()
	body := io.LimitReader(response.Body, maxResponseBytes)
	if result.failure != "" {
		whole, _ := io.ReadAll(body)
		text := withoutSecrets(string(whole), request.URL)
		result.response = strings.ToValidUTF8(text[:min(len(text), keptResponseBytes)], "?")
	}
	_, _ = io.Copy(io.Discard, body)
	return result
}

func (a Attempt) signedRequest(ctx context.Context, now time.Time) (*http.Request, error) {
	target, err := NormalizeURL(a.Webhook.URL) // An earlier release stored URLs as they were typed.
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(a.Webhook.Body))
	if err != nil {
		return nil, err
	}
	header := request.Header
	header.Set("User-Agent", "Weir")
	header.Set("Content-Type", "application/json")
	if !json.Valid(a.Webhook.Body) {
		header.Set("Content-Type", "text/plain; charset=utf-8")
	}
	if user := request.URL.User; user != nil {
		password, _ := user.Password()
		request.SetBasicAuth(user.Username(), password)
	}
	if parent := trace.ParentOf(ctx); parent != "" {
		header.Set(trace.HeaderName, parent)
	}
	for name, value := range a.Webhook.Headers {
		header.Set(name, value)
	}
	if header["Idempotency-Key"] != nil || header["X-Idempotency-Key"] != nil {
		request.GetBody = nil // With such a header, net/http would otherwise resend by itself, outside the pace.
	}
	id := headerSafe(a.Webhook.ID)
	signature, err := a.keys.Sign(id, now, a.Webhook.Body)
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

func describeFailure(err error, target *url.URL, timeout time.Duration) attemptResult {
	if network, ok := errors.AsType[net.Error](err); ok && network.Timeout() {
		return attemptResult{failure: "no answer within " + policy.FormatDuration(timeout)}
	}
	// For a malformed response, net/http quotes what it received. That may echo the request, so it is cut off.
	text, _, _ := strings.Cut(err.Error(), ` "`)
	return attemptResult{failure: fmt.Sprintf("%.200s", withoutSecrets(text, target)), forbiddenAddress: errors.Is(err, errNotPublic)}
}

// withoutSecrets takes a URL's path, query and password out of a text. Many error pages repeat them.
func withoutSecrets(text string, target *url.URL) string {
	const shortest = 4 // Anything shorter is no secret, and would match ordinary words.
	password, _ := target.User.Password()
	for _, secret := range []string{target.EscapedPath(), target.Path, target.RawQuery, html.EscapeString(target.RawQuery), password} {
		if len(secret) >= shortest {
			text = strings.ReplaceAll(text, secret, "…")
		}
	}
	return text
}

// sendInSpan makes an attempt within a span, if the webhook is part of a trace. The span names only the
// URL's host, since the rest may hold a secret.
func (d *Deliverer) sendInSpan(ctx context.Context, attempt Attempt, leaving func()) attemptResult {
	if !trace.IsOn() {
		return d.send(ctx, attempt, leaving)
	}
	hook := attempt.Webhook
	ctx, span := trace.Continue(ctx, parentOf(hook), "weir webhook attempt", oteltrace.WithSpanKind(oteltrace.SpanKindClient), oteltrace.WithAttributes(
		attribute.String("server.address", hook.Host()), attribute.String("weir.webhook.queue", hook.Queue),
		attribute.String("weir.webhook.id", hook.ID), attribute.Int("weir.webhook.attempt", hook.Attempts+1),
	))
	defer span.End()
	result := d.send(ctx, attempt, leaving)
	if result.status != 0 {
		span.SetAttributes(attribute.Int("http.response.status_code", result.status))
	}
	if result.failure != "" {
		span.SetStatus(codes.Error, result.failure)
	}
	return result
}

// parentOf returns the trace of the request that queued the webhook, or else one in the webhook's own headers.
func parentOf(hook *queue.Webhook) string {
	if hook.Traceparent != "" {
		return hook.Traceparent
	}
	for name, value := range hook.Headers {
		if strings.EqualFold(name, trace.HeaderName) {
			return value
		}
	}
	return ""
}
