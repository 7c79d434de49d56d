package rig

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"regexp"
	"slices"
	"sync"
	"time"
)

// partName finds the name of a part. Every part is set up to give its name when it connects, as a user
// name or the like. That is how a relay knows the caller, since all connections come from one address.
var partName = regexp.MustCompile(`(weir|nats|redis|sentinel)[1-3]`)

// greetingBytes is how much of a connection is searched for the caller's name.
const greetingBytes = 4096

// network is the relays through which the parts reach each other. Each server has one relay in front of it.
type network struct {
	mu       sync.Mutex
	changed  *sync.Cond
	isCutOff map[string]bool
	links    map[*link]bool
	sockets  []io.Closer
	closed   bool
	// redisReplies holds when each Redis sent bytes to a caller that may be a Weir.
	redisReplies map[string][]time.Time
}

// link is one connection through a relay.
type link struct {
	caller, server         string
	callerConn, serverConn net.Conn
	// callerSpoke says that the caller has sent something.
	callerSpoke bool
}

func newNetwork() *network {
	n := &network{isCutOff: map[string]bool{}, links: map[*link]bool{}, redisReplies: map[string][]time.Time{}}
	n.changed = sync.NewCond(&n.mu)
	return n
}

func loopback(port int) string { return fmt.Sprint("127.0.0.1:", port) }

// listen listens on a port below the range that the system hands out, so that no other program is given it while its
// process is dead. Rigs and tests keep off each other's ports by holding the UDP port of the same number.
func (n *network) listen() (listener net.Listener, port int, err error) {
	for range 1000 {
		port = 10000 + rand.IntN(20000)
		var claim net.PacketConn
		if claim, err = net.ListenPacket("udp", loopback(port)); err != nil {
			continue
		}
		n.sockets = append(n.sockets, claim)
		if listener, err = net.Listen("tcp", loopback(port)); err == nil {
			return listener, port, nil
		}
	}
	return nil, 0, fmt.Errorf("find a free port: %w", err)
}

// freePort picks a port for a process to listen on.
func (n *network) freePort() (int, error) {
	listener, port, err := n.listen()
	if err != nil {
		return 0, err
	}
	return port, listener.Close()
}

// endpoint is the port on which a server listens, and the port of its relay.
type endpoint struct{ direct, relayed int }

// newEndpoint picks a port for a server, and starts a relay to it.
func (n *network) newEndpoint(server string) (endpoint, error) {
	direct, err := n.freePort()
	if err != nil {
		return endpoint{}, err
	}
	listener, relayed, err := n.listen()
	if err != nil {
		return endpoint{}, err
	}
	n.sockets = append(n.sockets, listener)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go n.relay(conn, server, direct)
		}
	}()
	return endpoint{direct, relayed}, nil
}

func (n *network) relay(callerConn net.Conn, server string, port int) {
	serverConn, err := net.Dial("tcp", loopback(port))
	if err != nil {
		callerConn.Close()
		return
	}
	l := &link{server: server, callerConn: callerConn, serverConn: serverConn}
	n.update(func() { n.links[l] = true })
	go n.forward(l, serverConn, callerConn)
	n.forward(l, callerConn, serverConn)
	n.update(func() { delete(n.links, l) })
}

// forward copies one direction of a link. While either end is cut off, it holds back the bytes and also
// the news that a connection has closed.
func (n *network) forward(l *link, from, to net.Conn) {
	defer from.Close()
	defer to.Close()
	var greeting []byte
	buffer := make([]byte, 16<<10)
	for {
		size, err := from.Read(buffer)
		n.mu.Lock()
		if from == l.callerConn && l.caller == "" && len(greeting) < greetingBytes {
			greeting = append(greeting, buffer[:size]...)
			l.caller, l.callerSpoke = string(partName.Find(greeting)), len(greeting) > 0
		}
		for !n.closed && (n.isCutOff[l.caller] || n.isCutOff[l.server]) {
			n.changed.Wait()
		}
		if from == l.serverConn && slices.Contains(redisNames, l.server) && (l.caller == "" || slices.Contains(weirNames, l.caller)) {
			n.redisReplies[l.server] = append(n.redisReplies[l.server], time.Now())
		}
		n.mu.Unlock()
		if err != nil {
			return
		}
		if _, err := to.Write(buffer[:size]); err != nil {
			return
		}
	}
}

func (n *network) update(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	n.changed.Broadcast()
}

func (n *network) cutOff(part string) { n.update(func() { n.isCutOff[part] = true }) }

func (n *network) rejoin(part string) { n.update(func() { delete(n.isCutOff, part) }) }

func (n *network) closeConnections(part string) {
	n.update(func() {
		for l := range n.links {
			if l.caller == part || l.server == part {
				l.callerConn.Close()
				l.serverConn.Close()
			}
		}
	})
}

// unnamedCallers describes each link whose caller is unknown. Cutting off that caller would miss it.
// A pool may hold a connection that it has not used yet, which will give its name when it is.
func (n *network) unnamedCallers() (problems []string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for l := range n.links {
		if l.callerSpoke && l.caller == "" {
			problems = append(problems, "a caller of "+l.server+" has not given its name")
		}
	}
	return problems
}

// redisRepliesSince returns the times of each Redis's replies, counted from start.
func (n *network) redisRepliesSince(start time.Time) map[string][]time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	replies := map[string][]time.Duration{}
	for server, times := range n.redisReplies {
		for _, at := range times {
			replies[server] = append(replies[server], at.Sub(start))
		}
	}
	return replies
}

// close stops the relays. Their links end with the processes.
func (n *network) close() {
	for _, socket := range n.sockets {
		socket.Close()
	}
	n.update(func() { n.closed = true })
}
