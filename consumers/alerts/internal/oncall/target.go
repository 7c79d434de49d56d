// Package oncall delivers alerts to the systems that page people, which it calls targets.
//
// To add a kind of target, write a file like slack.go: a function that returns a [Target], with a
// name and a way to encode an alert. Queueing, pacing and retries are the same for all.
package oncall

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/secreturl"
)

const attemptTimeout = 10 * time.Second

// Target is one place that alerts are posted to.
type Target struct {
	// Name holds no secret, so it may be logged. The target's queue is named after it and not after
	// the URL or the key, so the pages that waited for a wrong one are sent once it is corrected.
	Name        string
	MinSeverity policy.Severity

	url    *url.URL
	encode func(admin.Alert) ([]byte, error)
	// minInterval is the least time between two posts.
	minInterval time.Duration
	// remindEvery, unless zero, is how often the target must hear again of what is firing.
	remindEvery time.Duration
	// blamesPage reads the body of a 400 answer, and says whether the page is at fault rather than the
	// key. If it is nil, a 400 always blames the page.
	blamesPage func(body []byte) bool
	// warning says what looks wrong with the target's settings, and sureToFail that it will take no page.
	warning    error
	sureToFail bool
}

// takes says whether an alert is posted to the target. One about its own failure would arrive only
// after the failure had ended.
func (t *Target) takes(alert admin.Alert) bool {
	return t.Wants(alert.Severity) && (alert.Name != admin.TargetFailing || alert.Subject != t.Name)
}

// queueName is the name of the target's durable consumer on the alert stream.
func (t *Target) queueName() string { return "oncall-" + digest(t.Name)[:12] }

// Wants says whether an alert is severe enough for the target.
func (t *Target) Wants(severity policy.Severity) bool { return Rank(severity) >= Rank(t.MinSeverity) }

// Rank returns a number that is higher for a more urgent severity.
func Rank(severity policy.Severity) int {
	return slices.Index([]policy.Severity{policy.Low, policy.Medium, policy.High, policy.Critical}, severity)
}

// parseURL reads a target's URL. Its errors hold no part of the URL, since a webhook's URL is its secret.
func parseURL(text string) (*url.URL, error) {
	text = strings.TrimSpace(text)
	if err := secreturl.Check(text); err != nil {
		return nil, err
	}
	parsed, err := url.Parse(text)
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Hostname() == "" {
		return nil, errors.New("must be a URL that starts with http:// or https://")
	}
	return parsed, nil
}

// refusal is an HTTP answer other than 2xx. It does not keep the body, which may repeat a secret.
type refusal struct {
	status     int
	retryAfter time.Duration
	// pageAtFault says that the target will never take this page, so it is dropped. After any other
	// refusal, such as for a wrong key or path, the page waits and is tried again.
	pageAtFault bool
}

func (r refusal) Error() string {
	return fmt.Sprintf("HTTP %d %s", r.status, http.StatusText(r.status))
}

// newClient returns a client that follows no redirect. Following one would turn the POST into a GET,
// whose success would then be taken for a delivery.
func newClient() *http.Client {
	return &http.Client{
		Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: 30 * time.Second},
		Timeout:       attemptTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// post sends an alert to the target once. An answer other than 2xx is returned as a [refusal].
func (t *Target) post(ctx context.Context, client *http.Client, alert admin.Alert) error {
	body, err := t.encode(alert)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, t.url.String(), bytes.NewReader(body))
	if err != nil {
		return withoutSecrets(err)
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "weir")
	response, err := client.Do(request)
	if err != nil {
		return withoutSecrets(err)
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(io.LimitReader(response.Body, 4<<10)) // The status is enough without it.
	if response.StatusCode/100 == 2 {
		return nil
	}
	refused := refusal{status: response.StatusCode}
	refused.retryAfter, _ = retry.After(response.Header, time.Now())
	switch response.StatusCode {
	case http.StatusBadRequest:
		refused.pageAtFault = t.blamesPage == nil || t.blamesPage(answer)
	case http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity:
		refused.pageAtFault = true
	}
	return refused
}

// withoutSecrets says in its own words why a request failed. The errors of net/http may quote the
// URL, its host or what the server sent back, and for a webhook any of those may be the secret.
func withoutSecrets(err error) error {
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return errors.New("the URL's host name could not be resolved")
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return errors.New("its TLS certificate is untrusted, has expired or is for another host")
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if failed, ok := errors.AsType[*url.Error](err); ok && failed.Timeout() {
		return fmt.Errorf("no answer within %v", attemptTimeout)
	}
	return errors.New("the connection ended without a valid HTTP answer")
}

// digest returns a short name for a list of texts. Stored names are made from it, so it must never change.
func digest(parts ...string) string {
	framed, _ := json.Marshal(parts) // Strings always encode.
	sum := sha256.Sum256(framed)
	return hex.EncodeToString(sum[:16])
}

// Truncate shortens a text to at most maxBytes, and marks the cut.
func Truncate(text string, maxBytes int) string {
	const mark = "…"
	if len(text) <= maxBytes {
		return text
	}
	return strings.ToValidUTF8(text[:maxBytes-len(mark)], "") + mark
}

// Webhook returns a target that gets each alert as the JSON of an [admin.Alert].
func Webhook(address string) (*Target, error) {
	endpoint, err := parseURL(address)
	return &Target{
		Name: "webhook", MinSeverity: policy.Low, url: endpoint,
		encode: func(alert admin.Alert) ([]byte, error) { return json.Marshal(alert) },
	}, err
}
