package testenv

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Link is a TCP proxy in front of a server. A test can stall it, cut it or make it lose a reply.
type Link struct {
	Address string

	loseReply atomic.Bool
	requests  atomic.Int64
	mu        sync.Mutex
	unstalled chan struct{} // closed while bytes may pass
	conns     []net.Conn
}

// StartLink listens on loopback and forwards to the target.
func StartLink(t testing.TB, target string) *Link {
	t.Helper()
	listener := listen(t)
	l := &Link{Address: listener.Addr().String(), unstalled: make(chan struct{})}
	l.Resume()

	var forwarders sync.WaitGroup
	accepting := make(chan struct{})
	go func() {
		defer close(accepting)
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				client.Close()
				continue
			}
			l.mu.Lock()
			l.conns = append(l.conns, client, server)
			l.mu.Unlock()
			forwarders.Go(func() { l.forward(client, server, false) })
			forwarders.Go(func() { l.forward(server, client, true) })
		}
	}()
	t.Cleanup(func() {
		listener.Close()
		<-accepting
		l.Cut()
		l.Resume()
		forwarders.Wait()
	})
	return l
}

// Stall holds every byte, in both directions, and leaves the connections open.
func (l *Link) Stall() {
	l.Resume() // If the link is stalled already, this frees whatever waits on the old channel.
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unstalled = make(chan struct{})
}

// Resume lets bytes pass again.
func (l *Link) Resume() {
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.unstalled:
	default:
		close(l.unstalled)
	}
}

// Cut closes the connections that are open now.
func (l *Link) Cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, conn := range l.conns {
		conn.Close()
	}
	l.conns = nil
}

// LoseNextReply drops the next bytes that the server sends, and closes their connection.
func (l *Link) LoseNextReply() { l.loseReply.Store(true) }

// ReplyWasLost says whether the reply that [Link.LoseNextReply] waited for has come and gone.
func (l *Link) ReplyWasLost() bool { return !l.loseReply.Load() }

// Requests counts how often the link has read bytes from a client, including while it was stalled.
func (l *Link) Requests() int64 { return l.requests.Load() }

// forward copies bytes in one direction until either connection ends.
func (l *Link) forward(from, to net.Conn, fromServer bool) {
	defer from.Close()
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil || (fromServer && l.loseReply.CompareAndSwap(true, false)) {
			return
		}
		if !fromServer {
			l.requests.Add(1)
		}
		l.mu.Lock()
		unstalled := l.unstalled
		l.mu.Unlock()
		<-unstalled
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
