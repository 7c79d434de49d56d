// Package oncall delivers alerts to the systems that page people.
package oncall

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/policy"
)

const attemptTimeout = 10 * time.Second

// Target is one place that alerts are posted to.
type Target struct {
	// Name is safe to show. It also names the target's queue, so that a mended URL inherits the
	// pages that were waiting for the wrong one.
	Name        string
	MinSeverity policy.Severity

	url    *url.URL
	encode func(alertadmin.Alert) ([]byte, error)
	// pace is the least time between two posts.
	pace time.Duration
	// reminder, unless zero, is how often the target must hear again of what is firing.
	reminder time.Duration
}

// Wants says whether an alert is severe enough for the target.
func (t *Target) Wants(severity policy.Severity) bool { return Rank(severity) >= Rank(t.MinSeverity) }

// Rank is higher for a more urgent severity.
func Rank(severity policy.Severity) int {
	return slices.Index([]policy.Severity{policy.Low, policy.Medium, policy.High, policy.Critical}, severity)
}

// parseURL keeps the URL out of its error, since a webhook's URL is its secret.
func parseURL(text string) (*url.URL, error) {
	parsed, err := url.Parse(strings.TrimSpace(text))
	if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Hostname() == "" {
		return nil, errors.New("must be a URL that starts with http:// or https://")
	}
	return parsed, nil
}

// refusal is an answer other than success. Its body is left out, since it may echo a secret.
type refusal struct {
	status     int
	retryAfter time.Duration
}

func (r refusal) Error() string {
	return fmt.Sprintf("HTTP %d %s", r.status, http.StatusText(r.status))
}

// final says that the page itself is at fault. A wrong key or path would fail every page alike, so
// those wait for the setting to be mended.
func (r refusal) final() bool {
	return slices.Contains([]int{http.StatusBadRequest, http.StatusRequestEntityTooLarge, http.StatusUnprocessableEntity}, r.status)
}

// newClient follows no redirect, which would turn the POST into a GET and pass for a delivery.
func newClient() *http.Client {
	return &http.Client{
		Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: 30 * time.Second},
		Timeout:       attemptTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

// post is one attempt.
func (t *Target) post(ctx context.Context, client *http.Client, alert alertadmin.Alert) error {
	body, err := t.encode(alert)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, t.url.String(), bytes.NewReader(body))
	if err != nil {
		return withoutURL(err)
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "weir")
	response, err := client.Do(request)
	if err != nil {
		return withoutURL(err)
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, 4<<10) // Only so that the connection can be used again.
	if response.StatusCode/100 == 2 {
		return nil
	}
	return refusal{response.StatusCode, retryAfter(response.Header.Get("Retry-After"))}
}

func withoutURL(err error) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return failed.Err
	}
	return err
}

func retryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if at, err := http.ParseTime(header); err == nil {
		return time.Until(at)
	}
	return 0
}

// digest is a short, stable name for a list of texts.
func digest(parts ...string) string {
	framed, _ := json.Marshal(parts) // Strings always encode.
	sum := sha256.Sum256(framed)
	return hex.EncodeToString(sum[:16])
}

// Clip shortens a text to at most so many bytes, and marks the cut.
func Clip(text string, most int) string {
	const mark = "…"
	if len(text) <= most {
		return text
	}
	return strings.ToValidUTF8(text[:most-len(mark)], "") + mark
}
