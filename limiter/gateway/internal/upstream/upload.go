package upstream

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
)

var errUpload = errors.New("the client did not finish its body")

// WhyUnreadable gives the answer to a request that could not be read to its end. When a connection
// fails or stalls, net/http ends the request's context, so any other error lies in what the client sent.
func WhyUnreadable(r *http.Request) (status int, detail string) {
	if r.Context().Err() != nil {
		return http.StatusRequestTimeout, "the request was cut short or came too slowly"
	}
	return http.StatusBadRequest, "the body's chunked encoding is malformed"
}

// upload is a request's body on its way from the client to the app.
type upload struct {
	io.ReadCloser
	// finished is true from the start in HTTP/2, where the rest of a body cannot be taken for a request.
	finished atomic.Bool
}

func newUpload(w http.ResponseWriter, r *http.Request) *upload {
	// An app may answer while it is still reading. HTTP/2, which lacks this switch, always allows it.
	_ = http.NewResponseController(w).EnableFullDuplex()
	u := &upload{ReadCloser: r.Body}
	u.finished.Store(r.ProtoMajor > 1)
	return u
}

func (u *upload) Read(into []byte) (int, error) {
	n, err := u.ReadCloser.Read(into)
	if errors.Is(err, io.EOF) {
		u.finished.Store(true)
	} else if err != nil {
		err = fmt.Errorf("%w: %w", errUpload, err)
	}
	return n, err
}

// closeAfterResponseIfUnfinished keeps the rest of a body from being read as the next request, which
// net/http does not prevent in full duplex. A nil upload does nothing.
func (u *upload) closeAfterResponseIfUnfinished(header http.Header) {
	if u != nil && !u.finished.Load() {
		header.Set("Connection", "close")
	}
}
