package retry

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"time"
)

// longestStatedSeconds caps a stated wait, so that an absurd one cannot overflow a Duration.
const longestStatedSeconds = math.MaxUint32

// After reads the Retry-After header of a response, and says whether it stated a wait. The header
// may hold seconds, with or without a fraction, or a date. A date is measured from the response's
// own Date header where there is one, because the sender's clock may differ from now.
func After(header http.Header, now time.Time) (wait time.Duration, stated bool) {
	text := header.Get("Retry-After")
	seconds, err := strconv.ParseFloat(text, 64)
	if (err == nil || errors.Is(err, strconv.ErrRange)) && seconds >= 0 {
		return time.Duration(min(seconds, longestStatedSeconds) * float64(time.Second)), true
	}
	until, err := http.ParseTime(text)
	if err != nil {
		return 0, false
	}
	if sent, err := http.ParseTime(header.Get("Date")); err == nil {
		now = sent
	}
	return max(until.Sub(now), 0), true
}
