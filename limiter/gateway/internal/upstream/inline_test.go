//go:build unix

package upstream

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
)

// scriptedApp is an app whose side of each connection the test writes by hand.
type scriptedApp struct {
	t         *testing.T
	listener  *net.TCPListener
	transport *inlineTransport
}

func newScriptedApp(t *testing.T) *scriptedApp {
	t.Parallel()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	testenv.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	testenv.Must(t, listener.SetDeadline(time.Now().Add(testenv.Patience)))
	return &scriptedApp{t, listener, &inlineTransport{general: newTransport(), address: listener.Addr().String()}}
}

type result struct {
	body string
	err  error
}

// ask reads at most ten bytes of the response.
func (a *scriptedApp) ask(ctx context.Context, method string) <-chan result {
	request, err := http.NewRequestWithContext(ctx, method, "http://"+a.transport.address, nil)
	testenv.Must(a.t, err)
	done := make(chan result, 1)
	go func() {
		var body []byte
		response, err := a.transport.RoundTrip(request)
		if err == nil {
			body, err = io.ReadAll(io.LimitReader(response.Body, 10))
			response.Body.Close()
		}
		done <- result{string(body), err}
	}()
	return done
}

func (a *scriptedApp) accept() net.Conn {
	a.t.Helper()
	conn, err := a.listener.Accept()
	testenv.Must(a.t, err)
	a.t.Cleanup(func() { conn.Close() })
	testenv.Must(a.t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

// answer reads a request, and writes the text.
func (a *scriptedApp) answer(conn net.Conn, text string) {
	a.t.Helper()
	_, err := http.ReadRequest(bufio.NewReader(conn))
	testenv.Must(a.t, err)
	_, _ = io.WriteString(conn, text) // The transport may hang up on it.
}

func (a *scriptedApp) expect(asked <-chan result, body string) {
	a.t.Helper()
	if got := <-asked; got != (result{body: body}) {
		a.t.Fatalf("got %q, %v; want %q", got.body, got.err, body)
	}
}

func (a *scriptedApp) expectClosed(conn net.Conn) {
	a.t.Helper()
	_, err := conn.Read(make([]byte, 1))
	if failure, failed := errors.AsType[net.Error](err); err == nil || (failed && failure.Timeout()) {
		a.t.Fatalf("the connection is still in use: %v", err)
	}
}

// idleConn returns a connection that has served one request.
func (a *scriptedApp) idleConn() net.Conn {
	asked, conn := a.ask(a.t.Context(), http.MethodGet), a.accept()
	a.answer(conn, okWith("first"))
	a.expect(asked, "first")
	return conn
}

func okWith(body string) string {
	return fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
}

func TestAConnectionServesOneReadAfterAnotherAndClosesWhenIdle(t *testing.T) {
	app := newScriptedApp(t)
	conn := app.idleConn()
	for _, c := range []struct{ method, response, body string }{
		{http.MethodHead, "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n", ""},
		{http.MethodGet, "HTTP/1.1 204 No Content\r\n\r\n", ""},
		{http.MethodGet, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nSum: 1\r\n\r\n", "ab"},
		{http.MethodGet, okWith("last"), "last"},
	} {
		asked := app.ask(t.Context(), c.method)
		app.answer(conn, c.response)
		app.expect(asked, c.body)
	}
	app.expectClosed(conn)
}

func TestAConnectionThatIsNotCleanServesNoOtherRead(t *testing.T) {
	for name, c := range map[string]struct{ method, response, body, later string }{
		"a body after HEAD":      {method: http.MethodHead, response: okWith(okWith("stray"))},
		"more than its length":   {response: okWith("a") + okWith("stray"), body: "a"},
		"a response when idle":   {response: okWith("a"), body: "a", later: okWith("stray")},
		"a body that is left":    {response: "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n0123456789", body: "0123456789"},
		"the app wants to close": {response: "HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n"},
		"another protocol":       {response: "HTTP/1.1 101 Switching Protocols\r\n\r\n"},
	} {
		t.Run(name, func(t *testing.T) {
			app := newScriptedApp(t)
			asked, conn := app.ask(t.Context(), c.method), app.accept()
			app.answer(conn, c.response)
			app.expect(asked, c.body)
			if c.later != "" {
				_, err := io.WriteString(conn, c.later)
				testenv.Must(t, err)
				time.Sleep(50 * time.Millisecond) // Not every system's loopback delivers within the write.
			}
			asked = app.ask(t.Context(), http.MethodGet)
			app.answer(app.accept(), okWith("own"))
			app.expect(asked, "own")
			app.expectClosed(conn)
		})
	}
}

func TestAReadIsSentAgainOnlyIfAnIdleConnectionClosedUnanswered(t *testing.T) {
	app := newScriptedApp(t)
	hangUp := func(conn net.Conn, after string) {
		app.answer(conn, after)
		conn.Close()
	}
	conn := app.idleConn()
	asked := app.ask(t.Context(), http.MethodGet)
	hangUp(conn, "")
	conn = app.accept()
	app.answer(conn, okWith("again"))
	app.expect(asked, "again")

	asked = app.ask(t.Context(), http.MethodGet)
	if hangUp(conn, "HTTP/1.1 200"); (<-asked).err == nil {
		t.Error("half a response was taken for one")
	}
	asked = app.ask(t.Context(), http.MethodGet)
	if hangUp(app.accept(), ""); (<-asked).err == nil {
		t.Error("a new connection that closed gave a response")
	}
}

func TestAReadWhoseClientLeavesClosesItsConnection(t *testing.T) {
	for name, sent := range map[string]string{"before the header": "", "in the body": "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\na"} {
		t.Run(name, func(t *testing.T) {
			app := newScriptedApp(t)
			ctx, leave := context.WithCancel(t.Context())
			asked, conn := app.ask(ctx, http.MethodGet), app.accept()
			app.answer(conn, sent)
			leave()
			if got := <-asked; !errors.Is(got.err, context.Canceled) {
				t.Errorf("got %v", got.err)
			}
			app.expectClosed(conn)
		})
	}
}

func TestEarlyHintsAreToldAndAResponsesHeaderIsBounded(t *testing.T) {
	app := newScriptedApp(t)
	var told []string
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
		told = append(told, fmt.Sprint(status, " ", header.Get("Link")))
		return nil
	}})
	asked, conn := app.ask(ctx, http.MethodGet), app.accept()
	app.answer(conn, "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n"+okWith("final"))
	if app.expect(asked, "final"); !slices.Equal(told, []string{"103 </a>", "102 "}) {
		t.Errorf("told %q", told)
	}
	asked = app.ask(ctx, http.MethodGet)
	app.answer(conn, "HTTP/1.1 204 No Content\r\nLong: "+strings.Repeat("a", maxResponseHeaderBytes)+"\r\n\r\n")
	if got := <-asked; got.err == nil {
		t.Error("a header past the bound was read")
	}
}
