// Package listen opens the gateway's ports, and bounds what clients can hold open on them.
package listen

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/check"
)

// Bounds says what clients may hold.
type Bounds struct {
	// Connections is how many may be open on one port.
	Connections int
	// PerClient is how many of them one address, or one IPv6 /64, may have.
	PerClient int
	// Stall is how long one write may wait for a client that does not read.
	Stall time.Duration
	// IsProxy says which peers speak for many clients, and so are not held to PerClient.
	IsProxy func(netip.Addr) bool
}

// Listener closes the connections that are past its bounds as soon as it accepts them. It also knows
// the connections that a handler has taken over from its server, which the server has forgotten.
type Listener struct {
	net.Listener
	bounds Bounds

	mu       sync.Mutex
	open     map[*conn]struct{}
	byClient map[netip.Prefix]int
	// emptied is signalled whenever the last open connection closes.
	emptied chan struct{}
	dropped int64
}

// Open listens on a TCP address.
func Open(address string, bounds Bounds) (*Listener, error) {
	inner, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	return &Listener{
		Listener: inner, bounds: bounds,
		open: map[*conn]struct{}{}, byClient: map[netip.Prefix]int{}, emptied: make(chan struct{}, 1),
	}, nil
}

// IsLoopback says whether only this machine can connect.
func (l *Listener) IsLoopback() bool { return Peer(l.Addr().String()).IsLoopback() }

// Peer is the address in a host and port. It is the zero address for anything else.
func Peer(hostPort string) netip.Addr {
	parsed, _ := netip.ParseAddrPort(hostPort)
	return parsed.Addr().Unmap().WithZone("")
}

// Accept returns the next connection that is within the bounds.
func (l *Listener) Accept() (net.Conn, error) {
	for {
		accepted, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		peer := Peer(accepted.RemoteAddr().String())
		tracked := &conn{Conn: accepted, listener: l, client: check.ClientNetwork(peer)}
		if l.add(tracked, l.bounds.IsProxy(peer)) {
			return tracked, nil
		}
		accepted.Close()
	}
}

func (l *Listener) add(c *conn, isProxy bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.open) >= l.bounds.Connections || (!isProxy && l.byClient[c.client] >= l.bounds.PerClient) {
		l.dropped++
		return false
	}
	l.open[c] = struct{}{}
	l.byClient[c.client]++
	return true
}

func (l *Listener) remove(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.open[c]; !known {
		return
	}
	delete(l.open, c)
	l.byClient[c.client]--
	if l.byClient[c.client] == 0 {
		delete(l.byClient, c.client)
	}
	if len(l.open) == 0 {
		select {
		case l.emptied <- struct{}{}:
		default:
		}
	}
}

// OpenConnections is how many connections are open.
func (l *Listener) OpenConnections() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return int64(len(l.open))
}

// DroppedConnections is how many connections have been closed for being past a bound.
func (l *Listener) DroppedConnections() int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.dropped
}

// Drain waits until every connection has closed. When ctx ends, it closes those that are left.
func (l *Listener) Drain(ctx context.Context) {
	for ctx.Err() == nil {
		if l.OpenConnections() == 0 {
			return
		}
		select {
		case <-l.emptied:
		case <-ctx.Done():
		}
	}
	l.mu.Lock()
	left := slices.Collect(maps.Keys(l.open))
	l.mu.Unlock()
	for _, c := range left {
		c.Close()
	}
}

type conn struct {
	net.Conn
	listener *Listener
	client   netip.Prefix
}

// Write has a deadline of its own each time, so a response may last for hours as long as it is read.
func (c *conn) Write(data []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(c.listener.bounds.Stall)); err != nil {
		return 0, err
	}
	return c.Conn.Write(data)
}

func (c *conn) Close() error {
	c.listener.remove(c)
	return c.Conn.Close()
}

// CloseWrite lets net/http deliver a refusal to a client that is still sending its body.
func (c *conn) CloseWrite() error {
	if tcp, ok := c.Conn.(*net.TCPConn); ok {
		return tcp.CloseWrite()
	}
	return errors.ErrUnsupported
}
