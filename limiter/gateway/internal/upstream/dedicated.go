package upstream

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
)

const maxResponseHeaderBytes = 1 << 20

// dedicatedTransport sends one request on a connection of its own, which a relay can then take over.
// An [http.Transport] never gives a connection up, and keeps two goroutines and two buffers for each.
type dedicatedTransport struct{ settings *http.Transport }

// dedicatedBody is a response's body, with the connection that it arrives on.
type dedicatedBody struct {
	io.Reader
	conn     net.Conn
	buffered *bufio.Reader
	// keepOpen stops the end of the request from closing the connection.
	keepOpen func() bool
	taken    bool
}

func (t dedicatedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	conn, err := t.dial(request)
	if err != nil {
		return nil, err
	}
	limited := &io.LimitedReader{R: conn, N: maxResponseHeaderBytes}
	body := &dedicatedBody{conn: conn, buffered: bufio.NewReaderSize(limited, 1024)}
	body.keepOpen = context.AfterFunc(request.Context(), func() { conn.Close() })

	sent := *request
	sent.Close = request.Header.Get("Upgrade") == "" // The app then ends the response by closing.
	response, err := roundTrip(&sent, conn, body.buffered)
	if err != nil {
		body.Close()
		return nil, err
	}
	limited.N = 1<<63 - 1
	body.Reader, response.Body = response.Body, body
	return response, nil
}

func (t dedicatedTransport) dial(request *http.Request) (net.Conn, error) {
	target, dialer := request.URL, &net.Dialer{Timeout: dialTimeout}
	if target.Scheme == "https" {
		secure := tls.Dialer{NetDialer: dialer, Config: t.settings.TLSClientConfig}
		return secure.DialContext(request.Context(), "tcp", net.JoinHostPort(target.Hostname(), cmp.Or(target.Port(), "443")))
	}
	return dialer.DialContext(request.Context(), "tcp", net.JoinHostPort(target.Hostname(), cmp.Or(target.Port(), "80")))
}

// roundTrip skips informational responses, such as early hints.
func roundTrip(request *http.Request, conn net.Conn, buffered *bufio.Reader) (*http.Response, error) {
	if err := request.Write(conn); err != nil {
		return nil, err
	}
	for {
		response, err := http.ReadResponse(buffered, request)
		if err != nil || response.StatusCode >= http.StatusOK || response.StatusCode == http.StatusSwitchingProtocols {
			return response, err
		}
	}
}

// take hands the connection over, with the bytes of the body that were read along with the header.
func (b *dedicatedBody) take() (net.Conn, []byte) {
	b.keepOpen()
	b.taken = true
	early, _ := b.buffered.Peek(b.buffered.Buffered()) // What is buffered can always be read.
	return b.conn, early
}

func (b *dedicatedBody) Close() error {
	if b.taken {
		return nil
	}
	b.keepOpen()
	return b.conn.Close()
}
