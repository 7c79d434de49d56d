package upstream

import (
	"context"
	"fmt"
	"net"
	"net/http"

	"github.com/weir/weir/limiter/client"
)

// relay carries a stream or a WebSocket between two connections, byte for byte.
//
// It exists to save memory. A response that net/http is serving holds four goroutines and their
// buffers, about 80 KB, for as long as it is open. A relay lets the handler return, and holds two
// shallow goroutines.
type relay struct {
	upstream    *Upstream
	client, app net.Conn
	lease       *client.Lease
	// stopWatching makes the context that would end the relay forget it.
	stopWatching func() bool
}

// startRelay takes the client's connection from its server, and writes the response's header on it.
func (e *exchange) startRelay(response *http.Response, body *dedicatedBody) error {
	conn, buffered, err := http.NewResponseController(e.writer).Hijack()
	if err != nil {
		return err
	}
	app, earlyFromApp := body.take()
	e.relayed = true
	r := &relay{upstream: e.upstream, client: conn, app: app, lease: e.Lease}

	twoWay := response.StatusCode == http.StatusSwitchingProtocols
	if twoWay {
		earlyFromClient, _ := buffered.Peek(buffered.Reader.Buffered())
		_, _ = app.Write(earlyFromClient) // The relay's first read reports a broken connection.
	} else {
		response.Header.Set("Connection", "close")
		response.Header["Transfer-Encoding"] = response.TransferEncoding // The app's own chunks are passed on.
	}
	// The writer keeps its first error for Flush to return.
	fmt.Fprintf(buffered, "HTTP/1.1 %03d %s\r\n", response.StatusCode, http.StatusText(response.StatusCode))
	_ = response.Header.Write(buffered)
	_, _ = buffered.WriteString("\r\n")
	_, _ = buffered.Write(earlyFromApp)
	if buffered.Flush() != nil {
		r.close()
	}

	r.upstream.running.Add(1)
	r.upstream.streams.Add(1)
	// Closing the client's connection would not end a relay that is waiting to write to the app.
	lifetime := r.upstream.lifetime
	if r.lease != nil {
		lifetime = r.lease.Context()
	}
	r.stopWatching = context.AfterFunc(lifetime, r.close)
	go r.fromApp()
	go r.fromClient(twoWay)
	return nil
}

func (r *relay) fromApp() {
	copyAsItComes(r.client, r.app)
	r.stopWatching()
	r.close()
	if r.lease != nil {
		r.lease.Release()
	}
	r.upstream.streams.Add(-1)
	r.upstream.running.Done()
}

// fromClient ends a one-way stream when the client hangs up or sends anything more. Passing that on
// would let it make further requests that nobody counts.
func (r *relay) fromClient(twoWay bool) {
	if twoWay {
		copyAsItComes(r.app, r.client)
	} else {
		_, _ = r.client.Read(make([]byte, 1))
	}
	r.close()
}

func (r *relay) close() {
	r.client.Close()
	r.app.Close()
}

// copyAsItComes copies until either connection fails. It waits with a small buffer, and borrows a
// large one only while there is more to read than the small one holds.
func copyAsItComes(to, from net.Conn) {
	small := make([]byte, 512)
	buffer := small
	for {
		n, readErr := from.Read(buffer)
		if _, writeErr := to.Write(buffer[:n]); readErr != nil || writeErr != nil {
			return
		}
		switch busy, borrowed := n >= len(small), len(buffer) > len(small); {
		case busy && !borrowed:
			buffer = buffers.Get()
		case !busy && borrowed:
			buffers.Put(buffer)
			buffer = small
		}
	}
}
