package doctor

import (
	"context"
	"net"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/broker"
)

const (
	natsPings Topic = "NATS pings"

	// pingWait is long enough for two pings at the advised interval. A server sends its first after
	// about 2 s, whatever its settings.
	pingWait = 3 * broker.PingInterval
)

// checkPings waits for two pings until ctx ends, since NATS shows its settings only to its system account.
// A connection that does nothing writes only to answer a ping, and that can be seen even through TLS.
func checkPings(ctx context.Context, url string, access broker.Access) Finding {
	answers := make(chan struct{}, 1)
	nc, err := dialOnce(url, access, nats.SetCustomDialer(watchingDialer{answers}))
	if err != nil {
		return natsPings.NotChecked("a second connection failed: %v", err)
	}
	defer nc.Close()
	<-answers // This was the greeting.
	for range 2 {
		select {
		case <-answers:
		case <-ctx.Done():
			return natsPings.Warning("are slow, so a frozen replica would keep its share of the checks for longer, and by default for minutes").
				MendBy(`set ping_interval: "%v" and ping_max: %d on every server`, broker.PingInterval, broker.MaxPingsOut)
		}
	}
	return natsPings.OK("come every few seconds; ping_max cannot be seen, and should be %d", broker.MaxPingsOut)
}

// watchingDialer makes connections that signal whenever they send something.
type watchingDialer struct{ writes chan<- struct{} }

func (d watchingDialer) Dial(network, address string) (net.Conn, error) {
	conn, err := net.DialTimeout(network, address, callTimeout)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn, d.writes}, nil
}

type watchedConn struct {
	net.Conn
	writes chan<- struct{}
}

func (c watchedConn) Write(data []byte) (int, error) {
	select {
	case c.writes <- struct{}{}:
	default:
	}
	return c.Conn.Write(data)
}
