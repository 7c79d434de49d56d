package broker

import (
	"fmt"
	"strings"
	"sync/atomic"

	"go.uber.org/zap"
)

// serverLog passes the server's warnings and errors to zap. The server reports two kinds of failure
// only through its logger, so they are picked out here.
type serverLog struct {
	*zap.SugaredLogger
	// fatal receives the error for which a stand-alone server would have exited.
	fatal chan error
	// writeFailure receives the first error after which a stream refuses all writes.
	writeFailure *atomic.Pointer[error]
}

func (l serverLog) Noticef(format string, args ...any) { l.Debugf(format, args...) }
func (l serverLog) Tracef(string, ...any)              {}

func (l serverLog) Errorf(format string, args ...any) {
	l.SugaredLogger.Errorf(format, args...)
	if !strings.Contains(strings.ToLower(format), "critical write error") {
		return
	}
	for _, arg := range args {
		if cause, ok := arg.(error); ok {
			l.writeFailure.CompareAndSwap(nil, &cause)
		}
	}
}

func (l serverLog) Fatalf(format string, args ...any) {
	select {
	case l.fatal <- fmt.Errorf(format, args...):
	default:
	}
}
