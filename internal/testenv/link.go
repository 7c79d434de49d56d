package testenv

import (
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Link is a TCP proxy to a server that the test started, which the test can break.
type Link struct {
	Address string

	loseReply atomic.Bool
	requests  atomic.Int64
	mu        sync.Mutex
	flowing   chan struct{} // closed while bytes may pass
	conns     []net.Conn
}

// StartLink listens on loopback and forwards to the target.
func StartLink(t testing.TB, target string) *Link {
	t.Helper()
	listener := listen(t)
	l := &Link{Address: listener.Addr().String(), flowing: make(chan struct{})}
	l.Resume()

	var pumps sync.WaitGroup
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
			pumps.Go(func() { l.pump(client, server, false) })
			pumps.Go(func() { l.pump(server, client, true) })
		}
	}()
	t.Cleanup(func() {
		listener.Close()
		<-accepting
		l.Cut()
		l.Resume()
		pumps.Wait()
	})
	return l
}

// Stall holds every byte, in both directions, and leaves the connections open.
func (l *Link) Stall() {
	l.Resume()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.flowing = make(chan struct{})
}

// Resume lets bytes pass again.
func (l *Link) Resume() {
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.flowing:
	default:
		close(l.flowing)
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

// Requests counts the writes of clients that have reached the link, held or not.
func (l *Link) Requests() int64 { return l.requests.Load() }

func (l *Link) pump(from, to net.Conn, replies bool) {
	defer from.Close()
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		if err != nil || (replies && l.loseReply.CompareAndSwap(true, false)) {
			return
		}
		if !replies {
			l.requests.Add(1)
		}
		l.mu.Lock()
		flowing := l.flowing
		l.mu.Unlock()
		<-flowing
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}
