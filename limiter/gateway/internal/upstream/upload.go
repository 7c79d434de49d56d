package upstream

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"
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

// upload is a request's body on its way from the client to the app. It may take as long as it needs,
// provided that it never stalls.
type upload struct {
	io.ReadCloser
	controller *http.ResponseController
	stall      time.Duration
	finished   atomic.Bool
}

func newUpload(w http.ResponseWriter, body io.ReadCloser, stall time.Duration) *upload {
	controller := http.NewResponseController(w)
	// An app may answer while it is still reading. HTTP/2, which lacks this switch, always allows it.
	_ = controller.EnableFullDuplex()
	return &upload{ReadCloser: body, controller: controller, stall: stall}
}

func (u *upload) Read(into []byte) (int, error) {
	if u.finished.Load() {
		return 0, io.EOF // A deadline that was set now would end a long response.
	}
	_ = u.controller.SetReadDeadline(time.Now().Add(u.stall)) // The read reports a broken connection.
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
