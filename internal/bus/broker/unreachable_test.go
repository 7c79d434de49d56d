package broker

import (
	"net"
	"testing"
)

func TestAServerThatGoesAwayDuringItsGreetingIsWorthWaitingFor(t *testing.T) {
	for name, leave := range map[string]func(*net.TCPConn){
		"closes": func(conn *net.TCPConn) { conn.Close() },
		"resets": func(conn *net.TCPConn) {
			_ = conn.SetLinger(0)
			conn.Close()
		},
	} {
		listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			if conn, err := listener.AcceptTCP(); err == nil {
				_, _ = conn.Write([]byte("INFO {}\r\n"))
				_, _ = conn.Read(make([]byte, 4096))
				leave(conn)
			}
		}()
		if _, err := Dial(listener.Addr().String(), Access{}); !Unreachable(err) {
			t.Errorf("a server that %s the connection gave %v, which would end the process", name, err)
		}
		listener.Close()
	}
}
