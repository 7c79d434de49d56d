// Package broker runs the embedded NATS server, and connects to it or to an outside one.
package broker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
)

// Config describes the embedded server.
type Config struct {
	// Listen is host:port. Port 0 picks a free one.
	Listen string
	// Dir is where JetStream keeps its files.
	Dir string
	// Token, or User and Password, are what clients must present. One is required off loopback.
	Token, User, Password string
	// SyncAlways syncs every write to disk before it is acknowledged.
	SyncAlways bool
	Logger     *zap.Logger
}

// Broker is a running embedded server.
type Broker struct {
	server *server.Server
	folder *flock.Flock
}

// Start runs NATS with JetStream and returns once it accepts connections.
func Start(cfg Config) (*Broker, error) {
	address, err := net.ResolveTCPAddr("tcp", cfg.Listen)
	if err != nil {
		return nil, fmt.Errorf("--listen: %w", err)
	}
	if !address.IP.IsLoopback() && cfg.Token == "" && (cfg.User == "" || cfg.Password == "") {
		return nil, fmt.Errorf("--listen %s is not a loopback address, so anyone could administer Weir: "+
			"set --nats-token, or --nats-user and --nats-password", cfg.Listen)
	}
	options := &server.Options{
		Port:          address.Port,
		Authorization: cfg.Token, Username: cfg.User, Password: cfg.Password,
		JetStream: true, StoreDir: cfg.Dir, SyncAlways: cfg.SyncAlways,
		// Each stream has its own cap. Without this, a small disk would refuse to reserve their sum.
		JetStreamMaxStore: 1 << 40, JetStreamMaxMemory: 1 << 30,
		NoSigs: true,
	}
	if address.IP != nil {
		options.Host = address.IP.String()
	}
	if address.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	folder, err := claim(cfg.Dir)
	if err != nil {
		return nil, fmt.Errorf("--data %s: %w", cfg.Dir, err)
	}
	srv, err := server.NewServer(options)
	if err != nil {
		folder.Close()
		return nil, fmt.Errorf("embedded NATS: %w", err)
	}
	log := serverLog{cfg.Logger.Named("nats").Sugar(), make(chan error, 1)}
	srv.SetLoggerV2(log, false, false, false)
	srv.Start()

	broker := &Broker{srv, folder}
	if err := broker.awaitReady(log.fatal); err != nil {
		broker.Stop()
		return nil, fmt.Errorf("embedded NATS on %s: %w", cfg.Listen, err)
	}
	return broker, nil
}

// claim locks a folder. JetStream does not, and it opens its files before it finds its port taken, so
// a second server would write over the first one's streams.
func claim(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, "lock"))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		err = errors.New("another Weir is using it; stop that one, or give this one another folder")
	}
	return lock, err
}

func (b *Broker) awaitReady(fatal <-chan error) error {
	deadline := time.After(time.Minute)
	for !b.server.ReadyForConnections(50 * time.Millisecond) {
		select {
		case err := <-fatal:
			return err
		case <-deadline:
			return errors.New("it did not start within a minute")
		default:
		}
	}
	return nil
}

// URL is where clients on this machine connect.
func (b *Broker) URL() string {
	host, port, _ := net.SplitHostPort(b.server.Addr().String()) // A listener's address always splits.
	if net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	return "nats://" + net.JoinHostPort(host, port)
}

// Stop shuts the server down and waits for its files to close.
func (b *Broker) Stop() {
	b.server.Shutdown()
	b.server.WaitForShutdown()
	b.folder.Close()
}

// serverLog passes the server's warnings to zap, and turns what would end the process into an error.
type serverLog struct {
	*zap.SugaredLogger
	fatal chan error
}

func (l serverLog) Noticef(format string, args ...any) { l.Debugf(format, args...) }
func (l serverLog) Tracef(string, ...any)              {}

func (l serverLog) Fatalf(format string, args ...any) {
	select {
	case l.fatal <- fmt.Errorf(format, args...):
	default:
	}
}
