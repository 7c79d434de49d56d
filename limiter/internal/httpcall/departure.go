package httpcall

import (
	"bytes"
	"io"
	"net/http"
)

// maxEarlyBodyBytes bounds what is read of the body of a request that waits.
const maxEarlyBodyBytes = 32 << 10

// WatchForDeparture makes a request's context end if its client leaves while it waits. Over HTTP/1, net/http
// notices that only once the body has been read, so this reads a small one ahead, and replaces r.Body.
func WatchForDeparture(r *http.Request) {
	if _, watched := r.Body.(*earlyBody); watched || r.Body == nil || r.ProtoMajor != 1 || r.ContentLength == 0 || r.ContentLength > maxEarlyBodyBytes {
		return
	}
	body := &earlyBody{ReadCloser: r.Body, read: make(chan struct{})}
	r.Body = body
	go func() { // A slow body must not make the call miss its turn.
		defer close(body.read)
		_, body.err = body.start.ReadFrom(io.LimitReader(body.ReadCloser, maxEarlyBodyBytes+1))
	}()
}

// earlyBody is a body whose start is being read ahead.
type earlyBody struct {
	io.ReadCloser
	// start and err are set once read is closed.
	read  chan struct{}
	start bytes.Buffer
	err   error
}

func (b *earlyBody) Read(into []byte) (int, error) {
	switch <-b.read; {
	case b.start.Len() > 0:
		return b.start.Read(into)
	case b.err != nil:
		return 0, b.err
	}
	return b.ReadCloser.Read(into)
}
