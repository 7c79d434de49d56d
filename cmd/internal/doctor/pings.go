package doctor

import (
	"context"
	"net"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/retry"
)

const (
	natsPings Topic = "NATS pings"

	// pingWait is long enough for two pings at the advised interval. A server sends its first after
	// about 2 s, whatever its settings.
	pingWait = 9 * time.Second
	// greetingTime is how long a new connection is left to receive what a cluster says about itself.
	greetingTime = 500 * time.Millisecond
)

// checkPings times the server's pings, since NATS shows its settings only to its system account. On a
// connection that does nothing, whatever arrives is a ping, and that can be seen even through TLS.
func checkPings(ctx context.Context, url string, access broker.Access) Finding {
	arrivals := make(chan struct{}, 1)
	nc, err := dialOnce(url, access, nats.SetCustomDialer(watchingDialer{arrivals}))
	if err != nil {
		return natsPings.NotChecked("a second connection failed: %v", err)
	}
	defer nc.Close()
	ctx, cancel := context.WithTimeout(ctx, pingWait)
	defer cancel()
	_ = retry.Sleep(ctx, greetingTime) // If ctx has ended, the loop below sees that.
	select {
	case <-arrivals:
	default:
	}
	for range 2 {
		select {
		case <-arrivals:
		case <-ctx.Done():
			return natsPings.Warning("are slow, so a frozen replica would keep its share of the checks for longer, and by default for minutes").
				MendBy(`set ping_interval: "%v" and ping_max: %d on every server`, broker.PingInterval, broker.MaxPingsOut)
		}
	}
	return natsPings.OK("come every few seconds; ping_max cannot be seen, and should be %d", broker.MaxPingsOut)
}

// watchingDialer makes connections that signal whenever they receive something.
type watchingDialer struct{ arrivals chan<- struct{} }

func (d watchingDialer) Dial(network, address string) (net.Conn, error) {
	conn, err := net.DialTimeout(network, address, callTimeout)
	if err != nil {
		return nil, err
	}
	return watchedConn{conn, d.arrivals}, nil
}

type watchedConn struct {
	net.Conn
	arrivals chan<- struct{}
}

func (c watchedConn) Read(buffer []byte) (int, error) {
	n, err := c.Conn.Read(buffer)
	if n > 0 {
		select {
		case c.arrivals <- struct{}{}:
		default:
		}
	}
	return n, err
}
