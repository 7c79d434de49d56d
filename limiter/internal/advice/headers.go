// Package advice turns a decision into what its caller needs: response headers, and how long to wait after a
// refusal that gives no retry time, or when little of a limit is left.
package advice

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/subjects"
)

// Quota says what a decision's limit is a limit of. The zero value is a number of requests.
type Quota struct {
	// Window is the time that the limit applies to, or zero if there is none.
	Window time.Duration
	// Unit is what the rule counts in place of requests, such as tokens.
	Unit string
	// Concurrent marks a limit on the leases that are held at one time.
	Concurrent bool
}

// Headers returns the headers of a decision that was made at now.
func Headers(d *subjects.Decision, quota Quota, now time.Time) map[string]string {
	headers := map[string]string{"X-RateLimit-Resource": printable(d.Resource)}
	wait := secondsRoundedUp(d.RetryAfterMS)
	if wait > 0 {
		headers["Retry-After"] = strconv.FormatInt(wait, 10)
	}
	if d.Reset == 0 { // No rule counted the check.
		return headers
	}
	if wait == 0 {
		wait = max(0, d.Reset-now.Unix())
	}
	// The values are cut from one string, because most responses of a server have them.
	text := append(append(append(make([]byte, 0, 192), '"'), d.Rule...), `";q=`...)
	limitAt := len(text)
	text = strconv.AppendInt(text, d.Limit, 10)
	limitEnd := len(text)
	text = quota.appendParameters(text)
	stateAt := len(text)
	text = append(append(append(text, '"'), d.Rule...), `";r=`...)
	remainingAt := len(text)
	text = strconv.AppendInt(text, d.Remaining, 10)
	remainingEnd := len(text)
	text = strconv.AppendInt(append(text, ";t="...), wait, 10)
	resetAt := len(text)
	values := string(strconv.AppendInt(text, d.Reset, 10))

	headers["RateLimit-Policy"], headers["X-RateLimit-Limit"] = values[:stateAt], values[limitAt:limitEnd]
	headers["RateLimit"], headers["X-RateLimit-Remaining"] = values[stateAt:resetAt], values[remainingAt:remainingEnd]
	headers["X-RateLimit-Reset"] = values[resetAt:]
	return headers
}

// appendParameters writes the unit and the window as the IETF draft for RateLimit-Policy defines them. The
// draft has no name for units such as tokens. They go by their own name, because a quota without a
// unit would be read as requests.
func (q Quota) appendParameters(text []byte) []byte {
	switch {
	case q.Concurrent:
		text = append(text, `;qu="concurrent-requests"`...)
	case q.Unit != "":
		text = strconv.AppendQuote(append(text, ";qu="...), printable(q.Unit))
	}
	if q.Window > 0 {
		text = strconv.AppendInt(append(text, ";w="...), secondsRoundedUp(q.Window.Milliseconds()), 10)
	}
	return text
}

func isUnprintable(b byte) bool { return b < ' ' || b > '~' || b == '%' }

func secondsRoundedUp(ms int64) int64 { return (ms + 999) / 1000 }

// printable percent-encodes every byte that could end a header or be altered in one.
func printable(text string) string {
	if !slices.ContainsFunc([]byte(text), isUnprintable) {
		return text
	}
	var out strings.Builder
	for _, b := range []byte(text) {
		if isUnprintable(b) {
			fmt.Fprintf(&out, "%%%02X", b)
		} else {
			out.WriteByte(b)
		}
	}
	return out.String()
}
