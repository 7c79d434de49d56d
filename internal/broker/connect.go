package broker

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
)

// Access is how to authenticate to NATS. Its tags make it a group of flags.
type Access struct {
	User     string `name:"nats-user" help:"NATS user name."`
	Password string `name:"nats-password" help:"NATS password."`
	Token    string `name:"nats-token" help:"NATS token."`
	Creds    string `name:"nats-creds" placeholder:"FILE" help:"NATS credentials file (JWT and seed)."`
	CA       string `name:"nats-ca" placeholder:"FILE" help:"Certificate authority that signed the NATS server's certificate."`
	Cert     string `name:"nats-cert" placeholder:"FILE" help:"Client certificate for NATS."`
	Key      string `name:"nats-key" placeholder:"FILE" help:"Key of the client certificate."`
	Inbox    string `name:"nats-inbox" placeholder:"PREFIX" help:"Receive replies under this prefix instead of _INBOX, where other NATS users may be able to read them."`
}

func (a Access) options() []nats.Option {
	options := []nats.Option{nats.Name("weir"), nats.UserInfo(a.User, a.Password), nats.Token(a.Token)}
	if a.Creds != "" {
		options = append(options, nats.UserCredentials(a.Creds))
	}
	if a.CA != "" {
		options = append(options, nats.RootCAs(a.CA))
	}
	if a.Cert != "" || a.Key != "" {
		options = append(options, nats.ClientCert(a.Cert, a.Key))
	}
	if a.Inbox != "" {
		options = append(options, nats.CustomInboxPrefix(a.Inbox))
	}
	return options
}

// Dial connects once, for a command that should fail at once if NATS is not there.
func Dial(urls string, access Access, more ...nats.Option) (*nats.Conn, error) {
	nc, err := nats.Connect(urls, append(access.options(), more...)...)
	if parse, ok := errors.AsType[*url.Error](err); ok {
		err = parse.Err // The outer error quotes the URL, password included.
	}
	if err != nil {
		return nil, fmt.Errorf("connect to NATS at %s: %w", Redact(urls), err)
	}
	return nc, nil
}

// Connect makes a service's connection, which once made reconnects for ever, with backoff.
func Connect(urls string, access Access, log *zap.Logger) (*nats.Conn, error) {
	return Dial(urls, access,
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.CustomReconnectDelay(reconnectDelay),
		// A stalled link is dropped after about 15 s, rather than the default's 6 minutes.
		nats.PingInterval(5*time.Second),
		nats.FlusherTimeout(10*time.Second),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost NATS; reconnecting", zap.Error(err))
			}
		}),
		nats.ReconnectHandler(func(nc *nats.Conn) {
			log.Info("reconnected to NATS", zap.String("server", nc.ConnectedAddr()))
		}),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			log.Warn("NATS error", zap.Error(err))
		}),
	)
}

// Unreachable says whether a connection failed because no server was there, which may pass.
func Unreachable(err error) bool {
	network, ok := errors.AsType[*net.OpError](err)
	return errors.Is(err, nats.ErrNoServers) || (ok && network.Op == "dial")
}

// reconnectDelay doubles from 50 ms to 1.6 s, and adds up to a quarter so that replicas spread out.
func reconnectDelay(attempts int) time.Duration {
	delay := 50 * time.Millisecond << min(max(attempts-1, 0), 5)
	return delay + rand.N(delay/4)
}

// Redact removes the credentials from a comma-separated list of URLs.
func Redact(urls string) string {
	list := strings.Split(urls, ",")
	for i, one := range list {
		if at := strings.LastIndex(one, "@"); at >= 0 {
			scheme, _, found := strings.Cut(one[:at], "://")
			if list[i] = one[at+1:]; found {
				list[i] = scheme + "://" + list[i]
			}
		}
	}
	return strings.Join(list, ",")
}
