package listen_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway/internal/listen"
)

func TestConnectionsPastABoundAreClosedUntilThereIsRoom(t *testing.T) {
	for isProxy, allowed := range map[bool]int{false: 2, true: 3} {
		listener, err := listen.Open("127.0.0.1:0", listen.Bounds{Connections: 3, PerClient: 2, Stall: time.Minute, IsProxy: func(netip.Addr) bool { return isProxy }})
		testenv.Must(t, err)
		defer listener.Close()
		accepted := make(chan net.Conn, 10)
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				accepted <- conn
			}
		}()
		dial := func() net.Conn {
			conn, err := net.Dial("tcp", listener.Addr().String())
			testenv.Must(t, err)
			t.Cleanup(func() { conn.Close() })
			return conn
		}
		var last net.Conn
		for range allowed {
			dial()
			last = <-accepted
		}
		if _, err := dial().Read(make([]byte, 1)); !errors.Is(err, io.EOF) || listener.DroppedConnections() != 1 {
			t.Errorf("one more than %d got %v", allowed, err)
		}
		last.Close()
		last.Close() // Closing twice frees only one place.
		dial()
		<-accepted
		if open := listener.OpenConnections(); open != int64(allowed) {
			t.Errorf("%d are open, want %d", open, allowed)
		}
	}
}

func TestAnIPv6NetworkIsOneClient(t *testing.T) {
	if a, b := check.ClientNetwork(listen.Peer("[2001:db8::1]:1")), check.ClientNetwork(listen.Peer("[2001:db8::2%eth0]:2")); a != b || !a.IsValid() {
		t.Errorf("%s and %s", a, b)
	}
}
