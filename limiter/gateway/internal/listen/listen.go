// Package listen opens the gateway's ports, and bounds what clients can hold open on them.
package listen

import (
	"context"
	"crypto/tls"
	"errors"
	"maps"
	"math"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/fair"
)

// sampleSize bounds the work of making room for one connection.
const sampleSize = 512

// Bounds says what clients may hold.
type Bounds struct {
	// Connections is how many may be open on one port.
	Connections int
	// PerClient is how many of them one address, or one IPv6 /64, may have while it is alone. The fuller
	// the port, the fewer it may have.
	PerClient int
	// Stall is how long one write may wait for a client that does not read.
	Stall time.Duration
	// IsProxy says which peers speak for many clients, and so are not held to PerClient.
	IsProxy func(netip.Addr) bool
}

// Listener keeps its connections within its bounds. When a new one does not fit, an idle one gives way, and
// failing that the new one is closed. It also knows the
// connections that a handler has taken over from its server, which the server has forgotten.
type Listener struct {
	net.Listener
	bounds Bounds

	mu     sync.Mutex
	open   map[*conn]struct{}
	shares *fair.Shares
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
		open: map[*conn]struct{}{}, shares: fair.NewShares(bounds.PerClient, bounds.Connections), emptied: make(chan struct{}, 1),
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
		owner, isProxy := l.ownerOf(accepted.RemoteAddr().String())
		c := &conn{Conn: accepted, listener: l, owner: owner}
		if !isProxy {
			c.idleSince.Store(time.Now().UnixNano()) // On a gRPC port it stays idle, since only proxies are served there.
		}
		givesWay := l.add(c, isProxy)
		if givesWay != nil {
			givesWay.Conn.Close()
		}
		if givesWay != c {
			return c, nil
		}
	}
}

func (l *Listener) ownerOf(hostPort string) (owner fair.Owner, isProxy bool) {
	peer := Peer(hostPort)
	if l.bounds.IsProxy(peer) {
		return fair.Named(hostPort), true // With its port, each connection counts as a client.
	}
	return fair.Named(check.ClientNetwork(peer).String()), false
}

// BeginStream counts a request in HTTP/2 as one more connection of its client, until end is called. It takes as
// much memory as one, and may take another to the app.
func (l *Listener) BeginStream(remoteAddr string) (end func(), ok bool) {
	owner, isProxy := l.ownerOf(remoteAddr)
	l.mu.Lock()
	idle, ok := l.takeShare(owner, isProxy)
	l.mu.Unlock()
	if idle != nil {
		idle.Conn.Close()
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.shares.Release(owner, 1)
	}, ok
}

// add returns the connection that must be closed, if any. That is c itself if there is no room for it.
func (l *Listener) add(c *conn, isProxy bool) *conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	idle, ok := l.takeShare(c.owner, isProxy)
	if !ok {
		l.dropped++
		return c
	}
	l.open[c] = struct{}{}
	return idle
}

// takeShare may take the share of an idle connection, which the caller must then close.
func (l *Listener) takeShare(owner fair.Owner, isProxy bool) (idle *conn, ok bool) {
	if l.shares.Take(owner, 1) {
		return nil, true
	}
	// A client that has more than most may only replace its own.
	onlyOwn := !isProxy && l.shares.AboveAverage(owner)
	if idle = l.longIdle(func(other *conn) bool { return !onlyOwn || other.owner == owner }); idle == nil {
		return nil, false
	}
	delete(l.open, idle)
	l.shares.Move(idle.owner, owner, 1)
	return idle, true
}

// longIdle returns the longest idle of a random sample of the connections, or nil if none of those is.
func (l *Listener) longIdle(eligible func(*conn) bool) *conn {
	var longest *conn
	earliest, seen := int64(math.MaxInt64), 0
	for c := range l.open {
		if since := c.idleSince.Load(); since != 0 && since < earliest && eligible(c) {
			longest, earliest = c, since
		}
		if seen++; seen == sampleSize {
			break
		}
	}
	return longest
}

// Track is an [http.Server]'s ConnState. A connection is idle until a request's whole header has arrived.
func (l *Listener) Track(served net.Conn, state http.ConnState) {
	if secured, isTLS := served.(*tls.Conn); isTLS {
		served = secured.NetConn()
	}
	c, isOurs := served.(*conn)
	switch {
	case !isOurs:
	case state == http.StateNew, state == http.StateIdle:
		c.idleSince.Store(time.Now().UnixNano())
	default:
		c.idleSince.Store(0)
	}
}

func (l *Listener) remove(c *conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, known := l.open[c]; !known {
		return
	}
	delete(l.open, c)
	l.shares.Release(c.owner, 1)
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

// DroppedConnections is how many connections have been closed at once for lack of room.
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
	owner    fair.Owner
	// idleSince is in Unix nanoseconds. It is 0 while a request is being served.
	idleSince atomic.Int64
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
