package listen_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway/internal/listen"
)

// port is a listener with room for 8 connections, of which a client may have 4.
type port struct {
	*listen.Listener
	t        *testing.T
	accepted chan net.Conn
}

func openPort(t *testing.T, isProxy bool) *port {
	listener, err := listen.Open("127.0.0.1:0", listen.Bounds{Connections: 8, PerClient: 4, Stall: time.Minute, IsProxy: func(netip.Addr) bool { return isProxy }})
	testenv.Must(t, err)
	t.Cleanup(func() { listener.Close() })
	p := &port{listener, t, make(chan net.Conn, 20)}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			p.accepted <- conn
		}
	}()
	return p
}

func (p *port) dial() net.Conn {
	conn, err := net.Dial("tcp", p.Addr().String())
	testenv.Must(p.t, err)
	p.t.Cleanup(func() { conn.Close() })
	testenv.Must(p.t, conn.SetDeadline(time.Now().Add(testenv.Patience)))
	return conn
}

// fill opens busy connections until one is dropped, and returns both ends of the last that was not.
func (p *port) fill() (client, served net.Conn) {
	for {
		next := p.dial()
		testenv.Eventually(p.t, "a verdict", func() bool { return len(p.accepted) > 0 || p.DroppedConnections() > 0 })
		if len(p.accepted) == 0 {
			p.expectClosed(next)
			return client, served
		}
		client, served = next, <-p.accepted
		p.Track(served, http.StateActive)
	}
}

func (p *port) expectClosed(conn net.Conn) {
	p.t.Helper()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		p.t.Fatalf("the connection is not closed: %v", err)
	}
}

func TestBusyConnectionsAreBoundedAndAnIdleOneGivesWay(t *testing.T) {
	for _, isProxy := range []bool{false, true} {
		p := openPort(t, isProxy)
		client, served := p.fill()
		full := p.OpenConnections()
		if (full == 4) == isProxy || full > 8 {
			t.Errorf("%d are open for a proxy (%v)", full, isProxy)
		}
		p.Track(served, http.StateIdle)
		p.dial()
		p.expectClosed(client)
		newest := <-p.accepted
		served.Close() // Its place has been passed on already.
		if open := p.OpenConnections(); open != full {
			t.Errorf("%d are open, want %d", open, full)
		}
		newest.Close()
		if open := p.OpenConnections(); open != full-1 {
			t.Errorf("%d are open, want %d", open, full-1)
		}
	}
}

func TestAnIPv6NetworkIsOneClient(t *testing.T) {
	if a, b := check.ClientNetwork(listen.Peer("[2001:db8::1]:1")), check.ClientNetwork(listen.Peer("[2001:db8::2%eth0]:2")); a != b || !a.IsValid() {
		t.Errorf("%s and %s", a, b)
	}
}
