// Package warn keeps a warning that every request could cause from flooding a log. It is for the
// packages that callers import, to which rate.Sometimes would be a new dependency.
package warn

import (
	"sync/atomic"
	"time"
)

const intervalSeconds = 10

// Sometimes runs a function at most once in 10 seconds. The zero value is ready to use.
type Sometimes struct{ lastUnix atomic.Int64 }

// Do calls log, unless it has done so in the last 10 seconds.
func (s *Sometimes) Do(log func()) {
	now, last := time.Now().Unix(), s.lastUnix.Load()
	if now-last >= intervalSeconds && s.lastUnix.CompareAndSwap(last, now) {
		log()
	}
}
