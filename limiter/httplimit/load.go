package httplimit

import (
	"bufio"
	"net"
	"net/http"
	"time"

	"github.com/weir/weir/limiter/internal/httpcall"
)

// reportingLoad returns a handler that reports how next serves each request, if the settings ask for that.
func (l *Limiter) reportingLoad(next http.Handler) http.Handler {
	if !l.cfg.ReportLoad {
		return next
	}
	report := func(took time.Duration, failed bool) { l.weir.ReportCall(l.cfg.Service, took, failed) }
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if l.exempt(r) {
			next.ServeHTTP(w, r)
			return
		}
		timed, r := httpcall.StartTiming(r, report)
		defer timed.End(http.StatusInternalServerError) // This is the first End only after a panic.
		next.ServeHTTP(&timedResponse{w, timed}, r)
		timed.End(http.StatusOK)
	})
}

// timedResponse ends the timing of a request when its response begins.
type timedResponse struct {
	http.ResponseWriter
	timed *httpcall.Timing
}

func (t *timedResponse) WriteHeader(status int) {
	if status >= http.StatusOK { // An informational header comes before the real one.
		t.timed.End(status)
	}
	t.ResponseWriter.WriteHeader(status)
}

func (t *timedResponse) Write(data []byte) (int, error) {
	t.timed.End(http.StatusOK)
	return t.ResponseWriter.Write(data)
}

func (t *timedResponse) Flush() {
	t.timed.End(http.StatusOK)
	_ = http.NewResponseController(t.ResponseWriter).Flush() // The next write reports a broken connection.
}

func (t *timedResponse) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	t.timed.End(http.StatusSwitchingProtocols)
	return http.NewResponseController(t.ResponseWriter).Hijack()
}

func (t *timedResponse) Unwrap() http.ResponseWriter { return t.ResponseWriter }
