package upstream

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"sync"
	"time"
)

// inlineTransport sends plain reads to an app that speaks HTTP/1 in the clear, on their callers' goroutines.
// [http.Transport] hands every request to one goroutine and its response back from another, which a read does not
// need: nothing is left to send while the app answers. Any other request goes through that transport.
type inlineTransport struct {
	general *http.Transport
	// address is the app's host and port.
	address string

	mu sync.Mutex
	// idle has the longest idle connection first. closing says that closeStale is due to run.
	idle    []*appConn
	closing bool
}

// appConn is a connection to the app.
type appConn struct {
	net.Conn
	writer *bufio.Writer
	// reader reads through limited, which bounds a response's header.
	reader    *bufio.Reader
	limited   io.LimitedReader
	idleSince time.Time
}

// isPlainRead says that a request is only a header, and that it does no harm to send it twice.
func isPlainRead(r *http.Request) bool {
	return (r.Method == http.MethodGet || r.Method == http.MethodHead) && r.Body == nil && r.Header["Upgrade"] == nil
}

func (t *inlineTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if !canSeeQuiet || !isPlainRead(r) {
		return t.general.RoundTrip(r)
	}
	ctx := r.Context()
	for ctx.Err() == nil {
		c, err := t.connect(ctx)
		if err != nil {
			return nil, err
		}
		body := &inlineBody{transport: t, conn: c, ctx: ctx, claim: context.AfterFunc(ctx, func() { c.Close() })}
		response, err := c.exchange(r)
		if err == nil {
			return body.attachTo(response), nil
		}
		body.Close()
		// An app may close an idle connection just as it is used again.
		if ctx.Err() == nil && (c.idleSince.IsZero() || !errors.As(err, new(unansweredError))) {
			return nil, err
		}
	}
	return nil, context.Cause(ctx)
}

// connect prefers the connection that was used last, so that those which are not needed close.
func (t *inlineTransport) connect(ctx context.Context) (*appConn, error) {
	for c := t.takeIdle(); c != nil; c = t.takeIdle() {
		// Whatever an app has sent unasked must not become the response to another client's request.
		if c.reader.Buffered() == 0 && isQuiet(c.Conn) {
			return c, nil
		}
		c.Close()
	}
	conn, err := t.general.DialContext(ctx, "tcp", t.address)
	if err != nil {
		return nil, err
	}
	c := &appConn{Conn: conn, writer: bufio.NewWriter(conn), limited: io.LimitedReader{R: conn}}
	c.reader = bufio.NewReader(&c.limited)
	return c, nil
}

func (t *inlineTransport) takeIdle() (c *appConn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.idle) - 1; last >= 0 {
		c = t.idle[last]
		t.idle = slices.Delete(t.idle, last, last+1)
	}
	return c
}

// keep returns false if there is no room for another idle connection.
func (t *inlineTransport) keep(c *appConn) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.idle) == maxIdleConnections {
		return false
	}
	c.idleSince = time.Now()
	t.idle = append(t.idle, c)
	if !t.closing {
		t.closing = true
		time.AfterFunc(idleFor, t.closeStale)
	}
	return true
}

func (t *inlineTransport) closeStale() {
	t.mu.Lock()
	defer t.mu.Unlock()
	stale := 0
	for ; stale < len(t.idle) && time.Since(t.idle[stale].idleSince) >= idleFor; stale++ {
		t.idle[stale].Close()
	}
	t.idle = slices.Delete(t.idle, 0, stale)
	if t.closing = len(t.idle) > 0; t.closing {
		time.AfterFunc(idleFor-time.Since(t.idle[0].idleSince), t.closeStale)
	}
}

// unansweredError says that a connection failed before the first byte of a response.
type unansweredError struct{ error }

// exchange sends a request, and reads the header of its final response.
func (c *appConn) exchange(r *http.Request) (*http.Response, error) {
	// An app that refuses a long header may hang up before it has read it all. Its answer still counts.
	unsent := cmp.Or(r.Write(c.writer), c.writer.Flush())
	if unsent != nil && c.writer.Flush() == nil { // The fault is the request's, since a writer's would have lasted.
		return nil, unsent
	}
	c.limited.N = maxResponseHeaderBytes
	if _, err := c.reader.Peek(1); err != nil {
		return nil, unansweredError{err}
	}
	for {
		response, err := http.ReadResponse(c.reader, r)
		switch {
		case err != nil && c.limited.N == 0:
			return nil, fmt.Errorf("its response's header is longer than %d bytes", maxResponseHeaderBytes)
		case err != nil:
			return nil, err
		case response.StatusCode/100 != 1 || response.StatusCode == http.StatusSwitchingProtocols:
			c.limited.N = math.MaxInt64
			response.Close = response.Close || unsent != nil || response.StatusCode < http.StatusOK
			return response, nil //nolint:nilerr // The answer counts although the request was cut short.
		}
		if trace := httptrace.ContextClientTrace(r.Context()); trace != nil && trace.Got1xxResponse != nil {
			if err := trace.Got1xxResponse(response.StatusCode, textproto.MIMEHeader(response.Header)); err != nil {
				return nil, err
			}
			c.limited.N = maxResponseHeaderBytes
		}
	}
}

// inlineBody gives its connection back once it has been read to its end, and otherwise closes it.
type inlineBody struct {
	io.Reader
	transport *inlineTransport
	conn      *appConn
	reusable  bool
	// The end of ctx closes the connection, unless claim has been called. That is true only for the first to call it.
	ctx   context.Context
	claim func() bool
}

func (b *inlineBody) attachTo(response *http.Response) *http.Response {
	b.Reader, b.reusable = response.Body, !response.Close
	if response.Body == http.NoBody {
		b.release(b.reusable)
	} else {
		response.Body = b
	}
	return response
}

// hasArrived says that all of a response is known to be in memory. Ask before any of its body is read.
func hasArrived(response *http.Response) bool {
	body, isInline := response.Body.(*inlineBody)
	return isInline && response.ContentLength > 0 && response.ContentLength <= int64(body.conn.reader.Buffered())
}

func (b *inlineBody) Read(into []byte) (int, error) {
	n, err := b.Reader.Read(into)
	if errors.Is(err, io.EOF) {
		b.release(b.reusable)
	} else if err != nil {
		b.release(false)
		err = cmp.Or(context.Cause(b.ctx), err)
	}
	return n, err
}

func (b *inlineBody) Close() error {
	b.release(false)
	return nil
}

func (b *inlineBody) release(reusable bool) {
	if b.claim() && (!reusable || !b.transport.keep(b.conn)) {
		b.conn.Close()
	}
}
