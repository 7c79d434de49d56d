package broker

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/secreturl"
)

// Access is how to use a NATS, besides its address. The flags are made from its struct tags.
type Access struct {
	User     string `name:"nats-user" help:"NATS user name."`
	Password string `name:"nats-password" help:"NATS password."`
	Token    string `name:"nats-token" help:"NATS token."`
	Creds    string `name:"nats-creds" placeholder:"FILE" help:"NATS credentials file (JWT and seed)."`
	CA       string `name:"nats-ca" placeholder:"FILE" help:"Certificate authority that signed the NATS server's certificate."`
	Cert     string `name:"nats-cert" placeholder:"FILE" help:"Client certificate for NATS."`
	Key      string `name:"nats-key" placeholder:"FILE" help:"Key of the client certificate."`
	Inbox    string `name:"nats-inbox" placeholder:"PREFIX" help:"Receive replies under this prefix instead of _INBOX, where other NATS users may be able to read them."`
	Domain   string `name:"nats-domain" placeholder:"NAME" help:"JetStream domain, such as that of a leaf node's hub."`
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
	if err := CheckURLs(urls); err != nil {
		return nil, fmt.Errorf("--nats: %w", err)
	}
	if strings.ContainsAny(access.Domain, ".*> \t\r\n") {
		return nil, fmt.Errorf("--nats-domain: %q must be one word, as in the server's jetstream { domain: hub }", access.Domain)
	}
	nc, err := nats.Connect(urls, append(access.options(), more...)...)
	if err != nil {
		return nil, fmt.Errorf("connect to NATS at %s: %w", Redact(urls), secreturl.Cause(err))
	}
	return nc, nil
}

// Connect opens a connection for a role. The first attempt can fail, but after that the connection
// never stops trying to reconnect.
func Connect(urls string, access Access, log *zap.Logger, more ...nats.Option) (*nats.Conn, error) {
	options := []nats.Option{
		nats.MaxReconnects(-1),
		nats.IgnoreAuthErrorAbort(),
		nats.CustomReconnectDelay(reconnectDelay),
		// A stalled link is dropped after about 15 s, rather than the default's 6 minutes.
		nats.PingInterval(5 * time.Second),
		nats.FlusherTimeout(10 * time.Second),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost NATS; reconnecting", zap.Error(err))
			}
		}),
		nats.ErrorHandler(logErrors(log)),
	}
	return Dial(urls, access, append(options, more...)...)
}

// logErrors returns a handler that logs an error that keeps repeating, such as a denied publish,
// only once a minute. The client calls it from one goroutine.
func logErrors(log *zap.Logger) nats.ErrHandler {
	var last string
	var throttle *rate.Sometimes
	return func(_ *nats.Conn, _ *nats.Subscription, err error) {
		if throttle == nil || err.Error() != last {
			last, throttle = err.Error(), &rate.Sometimes{Interval: time.Minute}
		}
		throttle.Do(func() { log.Warn("NATS error", zap.Error(err)) })
	}
}

// Unreachable says whether a connection failed because no server answered, or because one went away or
// hung in the middle of its greeting. Unlike a rejected password or certificate, that is worth waiting for.
func Unreachable(err error) bool {
	network, ok := errors.AsType[*net.OpError](err)
	if ok {
		return network.Op != "remote error" // That is how crypto/tls reports that the server refused our certificate.
	}
	return errors.Is(err, nats.ErrNoServers) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// reconnectDelay is the pause after a number of failed attempts. It doubles from 50 ms to 1.6 s, and
// up to a quarter is added at random so that replicas do not all reconnect at once. The NATS client
// counts the attempts itself, so this cannot be a retry.Policy.
func reconnectDelay(attempts int) time.Duration {
	doublings := min(max(attempts-1, 0), 5)
	delay := 50 * time.Millisecond << doublings
	return delay + rand.N(delay/4)
}

// CheckURLs refuses a comma-separated list of URLs in which a secret would be taken for an address.
func CheckURLs(urls string) error {
	list := splitURLs(urls)
	for i, one := range list {
		// A comma in a password cuts its URL in two: a part with no @, then a part with no scheme.
		if i+1 < len(list) && !strings.Contains(one, "@") && strings.Contains(list[i+1], "@") && !strings.Contains(list[i+1], "://") {
			return secreturl.ErrUnescaped
		}
		if err := secreturl.Check(one); err != nil {
			return err
		}
	}
	return nil
}

// Redact returns a comma-separated list of URLs without their secrets.
func Redact(urls string) string {
	if CheckURLs(urls) != nil {
		return "..."
	}
	list := splitURLs(urls)
	for i, one := range list {
		list[i] = secreturl.Redact(one)
	}
	return strings.Join(list, ",")
}

func splitURLs(urls string) []string {
	list := strings.Split(urls, ",")
	for i, one := range list {
		list[i] = strings.TrimSpace(one)
	}
	return list
}
