// Package advice turns a decision into what its caller needs: response headers, and how long to wait after a
// refusal that gives no retry time, or when little of a limit is left.
package advice

import (
	"fmt"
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
		headers["Retry-After"] = decimal(wait)
	}
	if d.Reset == 0 { // No rule counted the check.
		return headers
	}
	headers["X-RateLimit-Limit"] = decimal(d.Limit)
	headers["X-RateLimit-Remaining"] = decimal(d.Remaining)
	headers["X-RateLimit-Reset"] = decimal(d.Reset)

	if wait == 0 {
		wait = max(0, d.Reset-now.Unix())
	}
	name := `"` + d.Rule + `"`
	headers["RateLimit-Policy"] = name + ";q=" + decimal(d.Limit) + quota.parameters()
	headers["RateLimit"] = name + ";r=" + decimal(d.Remaining) + ";t=" + decimal(wait)
	return headers
}

// parameters writes the unit and the window as the IETF draft for RateLimit-Policy defines them. The
// draft has no name for units such as tokens. They go by their own name, because a quota without a
// unit would be read as requests.
func (q Quota) parameters() string {
	parameters := ""
	switch {
	case q.Concurrent:
		parameters = `;qu="concurrent-requests"`
	case q.Unit != "":
		parameters = ";qu=" + strconv.Quote(printable(q.Unit))
	}
	if q.Window > 0 {
		parameters += ";w=" + decimal(secondsRoundedUp(q.Window.Milliseconds()))
	}
	return parameters
}

func decimal(n int64) string { return strconv.FormatInt(n, 10) }

func secondsRoundedUp(ms int64) int64 { return (ms + 999) / 1000 }

// printable percent-encodes every byte that could end a header or be altered in one.
func printable(text string) string {
	var out strings.Builder
	for _, b := range []byte(text) {
		if b < ' ' || b > '~' || b == '%' {
			fmt.Fprintf(&out, "%%%02X", b)
		} else {
			out.WriteByte(b)
		}
	}
	return out.String()
}
