// Package headers writes a decision as HTTP response headers.
package headers

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/subjects"
)

// For returns the headers of a decision made at now. The window is that of the decision's rule, or
// zero if it has none.
func For(d *subjects.Decision, window time.Duration, now time.Time) map[string]string {
	h := map[string]string{"X-RateLimit-Resource": printable(d.Resource)}
	if d.RetryAfterMS > 0 {
		h["Retry-After"] = decimal(seconds(d.RetryAfterMS))
	}
	if d.Reset == 0 {
		return h
	}
	h["X-RateLimit-Limit"] = decimal(d.Limit)
	h["X-RateLimit-Remaining"] = decimal(d.Remaining)
	h["X-RateLimit-Reset"] = decimal(d.Reset)

	name := `"` + d.Rule + `"`
	quota := name + ";q=" + decimal(d.Limit)
	if window > 0 {
		quota += ";w=" + decimal(seconds(window.Milliseconds()))
	}
	wait := seconds(d.RetryAfterMS)
	if wait == 0 {
		wait = max(0, d.Reset-now.Unix())
	}
	h["RateLimit-Policy"] = quota
	h["RateLimit"] = name + ";r=" + decimal(d.Remaining) + ";t=" + decimal(wait)
	return h
}

func decimal(n int64) string { return strconv.FormatInt(n, 10) }

func seconds(ms int64) int64 { return (ms + 999) / 1000 }

// printable percent-encodes whatever could end a header or be mangled in one.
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
