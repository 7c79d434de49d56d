package httpcall

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// Timing times how long a service takes to begin its response to an HTTP request. It leaves out what is the
// client's doing, so that a client cannot lower everyone's limits by sending slowly or hanging up.
type Timing struct {
	ctx     context.Context
	started time.Time
	report  func(took time.Duration, failed bool)
	body    *timedBody
	ended   atomic.Bool
}

// StartTiming begins to time a request, and returns the request to serve in its place.
func StartTiming(r *http.Request, report func(took time.Duration, failed bool)) (*Timing, *http.Request) {
	timed := &Timing{ctx: r.Context(), started: time.Now(), report: report}
	if r.Body != nil && r.Body != http.NoBody {
		timed.body = &timedBody{ReadCloser: r.Body}
		r = r.WithContext(r.Context()) // This makes a copy, since net/http still needs the body that it made.
		r.Body = timed.body
	}
	return timed, r
}

// End reports the request with the status of its response. Only the first call counts.
func (r *Timing) End(status int) {
	if r.ended.Swap(true) {
		return
	}
	took := time.Since(r.started)
	if r.body != nil {
		if r.body.reading.Load() || r.body.broken.Load() {
			return
		}
		took -= time.Duration(r.body.waited.Load())
	}
	r.report(took, status >= http.StatusInternalServerError && !errors.Is(r.ctx.Err(), context.Canceled))
}

// timedBody adds up how long its reader has waited for the client.
type timedBody struct {
	io.ReadCloser
	waited          atomic.Int64
	reading, broken atomic.Bool
}

func (b *timedBody) Read(into []byte) (int, error) {
	b.reading.Store(true)
	defer b.reading.Store(false)
	started := time.Now()
	n, err := b.ReadCloser.Read(into)
	b.waited.Add(int64(time.Since(started)))
	if err != nil && !errors.Is(err, io.EOF) {
		b.broken.Store(true)
	}
	return n, err
}
