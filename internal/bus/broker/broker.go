// Package broker runs the embedded NATS server, and connects to it or to an outside one.
package broker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"go.uber.org/zap"
)

// The server drops a client that has left MaxPingsOut pings unanswered, which takes at most
// MaxPingsOut+2 intervals. Until then a frozen replica keeps its share of the requests, and they all
// time out. docker/nats.conf has the same settings.
const (
	PingInterval = 3 * time.Second
	MaxPingsOut  = 2
)

// syncInterval is how much a power cut can lose. The default of NATS is two minutes.
const syncInterval = time.Second

// Config describes the embedded server.
type Config struct {
	// Listen is host:port. Port 0 picks a free one.
	Listen string
	// Dir is where JetStream keeps its files.
	Dir string
	// Token, or User and Password, are what clients must present. They are required unless
	// Listen is a loopback address.
	Token, User, Password string
	// SyncAlways syncs every write to disk before it is acknowledged.
	SyncAlways bool
	Logger     *zap.Logger
}

// Broker is a running embedded server.
type Broker struct {
	cfg        Config
	server     *server.Server
	folderLock *flock.Flock

	// jetStream holds the settings with which JetStream is restarted after a failed write.
	jetStream    server.JetStreamConfig
	writeFailure atomic.Pointer[error]
	// belowFloor is set while JetStream refuses new messages because the disk is nearly full.
	belowFloor   atomic.Pointer[error]
	stopRecovery context.CancelFunc
	recovering   sync.WaitGroup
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
		JetStream: true, StoreDir: cfg.Dir, SyncAlways: cfg.SyncAlways, SyncInterval: syncInterval,
		// Each stream has a bound of its own. By default the server reserves those bounds out of the
		// free disk space, and would refuse to create the streams on a small disk.
		JetStreamMaxStore: 1 << 40, JetStreamMaxMemory: 1 << 30,
		PingInterval: PingInterval, MaxPingsOut: MaxPingsOut,
		NoSigs: true,
	}
	if address.IP != nil {
		options.Host = address.IP.String()
	}
	if address.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	folderLock, err := lockFolder(cfg.Dir)
	if err != nil {
		return nil, fmt.Errorf("--data %s: %w", cfg.Dir, err)
	}
	srv, err := server.NewServer(options)
	if err != nil {
		folderLock.Close()
		return nil, fmt.Errorf("embedded NATS: %w", err)
	}
	ctx, stopRecovery := context.WithCancel(context.Background())
	broker := &Broker{cfg: cfg, server: srv, folderLock: folderLock, stopRecovery: stopRecovery}
	log := serverLog{cfg.Logger.Named("nats").Sugar(), make(chan error, 1), &broker.writeFailure}
	srv.SetLoggerV2(log, false, false, false)
	srv.Start()

	if err := broker.awaitReady(log.fatal); err != nil {
		broker.Stop()
		return nil, fmt.Errorf("embedded NATS on %s: %w", cfg.Listen, err)
	}
	broker.jetStream = *srv.JetStreamConfig()
	broker.keepFloor()
	broker.recovering.Go(func() { broker.watchStorage(ctx) })
	return broker, nil
}

// lockFolder keeps other Weir processes out of the data folder. JetStream takes no lock of its own,
// and it opens its files before it finds that its port is taken. A second server would therefore
// overwrite the first one's streams.
func lockFolder(dir string) (*flock.Flock, error) {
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

// awaitReady waits until the server accepts connections, or reports that it cannot start.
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
	b.stopRecovery()
	b.recovering.Wait()
	b.server.Shutdown()
	b.server.WaitForShutdown()
	b.folderLock.Close()
}
