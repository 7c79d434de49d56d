// Package app wires the roles, the embedded NATS and the HTTP endpoints into one service.
package app

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/broker"
)

// Host is what the service takes from the process that runs it.
type Host struct {
	Logger *zap.Logger
	// Out is where start-up says what is running.
	Out io.Writer
	// Reload asks for the policy file to be read again.
	Reload <-chan os.Signal
	// Ready, if set, is called once every role answers.
	Ready func(Addresses)
	// Now replaces the clock in tests.
	Now func() time.Time
}

// Addresses are the URLs of a running service.
type Addresses struct{ NATS, HTTP string }

// roleEnv is what every role is given.
type roleEnv struct {
	Config        *Config
	NATS          *nats.Conn
	Policy        []byte
	PolicyUpdates <-chan []byte
	Logger        *zap.Logger
	Metrics       prometheus.Registerer
	Now           func() time.Time
	Ready         func()
}

var roleRunners = map[string]func(context.Context, roleEnv) error{
	auditRole:     runAudit,
	alertsRole:    runAlerts,
	limiterRole:   runLimiter,
	outboundRole:  runOutbound,
	broadcastRole: runBroadcast,
}

// service is the parts that have started.
type service struct {
	cfg       Config
	host      Host
	policy    *policyFile
	metrics   *prometheus.Registry
	web       *web
	addresses Addresses
	failed    chan error
	stops     []func()
}

// Run serves until ctx ends or a role fails. It then answers what it has accepted, and stops.
func Run(ctx context.Context, cfg Config, host Host) error {
	if err := cfg.validate(); err != nil {
		return err
	}
	s := &service{cfg: cfg, host: host, metrics: prometheus.NewRegistry(), failed: make(chan error, len(roleOrder)+1)}
	s.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	defer s.stop()
	if err := s.start(ctx); err != nil {
		if ctx.Err() != nil {
			return nil // Being asked to stop during start-up is no failure.
		}
		return err
	}
	s.announce()
	if host.Ready != nil {
		host.Ready(s.addresses)
	}
	return s.policy.watch(ctx, host.Reload, s.failed)
}

func (s *service) start(ctx context.Context) (err error) {
	if s.policy, err = loadPolicy(&s.cfg, s.host.Logger, s.metrics); err != nil {
		return err
	}
	if err := s.startNATS(); err != nil {
		return err
	}
	if s.web, err = startWeb(s.cfg.HTTP, s.metrics, s.host.Logger); err != nil {
		return err
	}
	s.addresses.HTTP = s.web.url
	s.stops = append(s.stops, s.web.stop)

	if err := s.startRole(ctx, "dashboard", s.web.runDashboard); err != nil {
		return err
	}
	for _, role := range s.cfg.Roles {
		if err := s.startRole(ctx, role, roleRunners[role]); err != nil {
			return err
		}
	}
	s.web.answering.Store(true)
	promauto.With(s.metrics).NewGaugeFunc(prometheus.GaugeOpts{Name: "weir_ready", Help: "1 while every role is connected to NATS."}, func() float64 {
		if slices.ContainsFunc(s.web.links, func(nc *nats.Conn) bool { return !nc.IsConnected() }) {
			return 0
		}
		return 1
	})
	s.stops = append(s.stops, func() { s.web.answering.Store(false) })
	return nil
}

func (s *service) stop() {
	for _, stop := range slices.Backward(s.stops) {
		stop()
	}
}

func (s *service) startNATS() error {
	if s.addresses.NATS = s.cfg.NATS; s.cfg.NATS != "" {
		return nil
	}
	embedded, err := broker.Start(broker.Config{
		Listen: s.cfg.Listen, Dir: filepath.Clean(s.cfg.Data), SyncAlways: s.cfg.SyncAlways, Logger: s.host.Logger,
		Token: s.cfg.Access.Token, User: s.cfg.Access.User, Password: s.cfg.Access.Password,
	})
	if err != nil {
		return err
	}
	s.addresses.NATS = embedded.URL()
	s.stops = append(s.stops, embedded.Stop)
	return nil
}

// startRole gives the role a connection of its own, so that one role's traffic never queues behind
// another's, and waits until it is ready.
func (s *service) startRole(ctx context.Context, name string, run func(context.Context, roleEnv) error) error {
	log := s.host.Logger.Named(name)
	nc, err := s.connect(ctx, log)
	if err != nil {
		return err
	}
	s.web.watch(nc)
	ready, done := make(chan struct{}), make(chan struct{})
	env := roleEnv{
		Config: &s.cfg, NATS: nc, Policy: s.policy.text, PolicyUpdates: s.policy.subscribe(),
		Logger: log, Metrics: s.metrics, Now: s.host.Now, Ready: func() { close(ready) },
	}
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(done)
		if err := run(running, env); err != nil && running.Err() == nil {
			s.failed <- fmt.Errorf("%s: %w", name, err)
		} else if err != nil && !errors.Is(err, context.Canceled) {
			log.Error("did not stop cleanly", zap.Error(err))
		}
	}()
	s.stops = append(s.stops, func() {
		cancel()
		<-done
		nc.Close() // This flushes the last replies.
	})
	select {
	case <-ready:
		return nil
	case err := <-s.failed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// connect waits for a NATS that is not up yet, but not for one that rejects us.
func (s *service) connect(ctx context.Context, log *zap.Logger) (*nats.Conn, error) {
	for {
		nc, err := broker.Connect(s.addresses.NATS, s.cfg.Access, log)
		if !broker.Unreachable(err) {
			return nc, err
		}
		log.Warn("waiting for NATS", zap.Error(err))
		select {
		case <-ctx.Done():
			return nil, err
		case <-time.After(time.Second):
		}
	}
}
