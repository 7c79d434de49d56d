// Package app wires the roles, the embedded NATS and the HTTP endpoints into one service.
package app

import (
	"context"
	"crypto/tls"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/bus/streams"
)

// Host is what the service takes from the process that runs it.
type Host struct {
	Logger *zap.Logger
	// Out receives the start-up banner.
	Out io.Writer
	// Reload delivers a signal whenever the policy file should be read again.
	Reload <-chan os.Signal
	// Ready, if set, is called once every role has started.
	Ready func(Addresses)
	// Now replaces the clock in tests.
	Now func() time.Time
	// Tick hurries the limiter in tests, as [limiter.Config] says.
	Tick time.Duration
}

// Addresses are the URLs of a running service.
type Addresses struct {
	NATS, HTTP string
	// Gateway holds the host and port of each of the gateway's entries that is served.
	Gateway map[admin.Entry]string
}

// service holds the parts of a running Weir. Each is set when it has started.
type service struct {
	cfg       Config
	host      Host
	policy    *policyFile
	budget    streams.Budget
	tls       *tls.Config // nil without --tls-cert
	metrics   *prometheus.Registry
	http      *httpServer
	embedded  *broker.Broker // nil with --nats
	addresses Addresses
	limiter   direct.Limiter // nil without the limiter role
	// failed receives the error of each role that ends before it is asked to.
	failed chan error
	// stops has a function for each started part. They are called in reverse order.
	stops []func()
}

// Run serves until ctx ends or a role fails. Before it returns, the roles answer the requests that
// they have already accepted.
func Run(ctx context.Context, cfg Config, host Host) error {
	if err := cfg.validate(); err != nil {
		return err
	}
	s := &service{cfg: cfg, host: host, metrics: prometheus.NewRegistry(), failed: make(chan error, len(roleSpecs)+1)}
	s.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	defer s.stop()
	if err := s.start(ctx); err != nil {
		if ctx.Err() != nil {
			return nil // Being asked to stop during start-up is no failure.
		}
		return err
	}
	s.printBanner()
	s.logDiagnosis(ctx)
	if host.Ready != nil {
		host.Ready(s.addresses)
	}
	return s.policy.watch(ctx, host.Reload, s.failed)
}

func (s *service) start(ctx context.Context) (err error) {
	if s.policy, err = loadPolicy(&s.cfg, s.host.Logger, s.metrics); err != nil {
		return err
	}
	s.budget.Policy = s.policy.parsed.Load
	if s.budget.Bytes, err = s.cfg.storageBytes(); err != nil {
		return err
	}
	if s.tls, err = s.cfg.TLS.Config(s.host.Logger, s.metrics); err != nil {
		return err
	}
	if err := s.startNATS(); err != nil {
		return err
	}
	// The dashboard runs in every process, and is started like a role.
	specs := []roleSpec{{name: "dashboard", run: s.runDashboard}}
	for _, spec := range roleSpecs {
		if slices.Contains(s.cfg.Roles, spec.name) {
			specs = append(specs, spec)
		}
	}
	ready := newReadiness(specs, s.storageProblem, s.metrics)
	if s.http, err = startHTTP(s.cfg.HTTP, s.tls, s.metrics, ready, s.host.Logger); err != nil {
		return err
	}
	s.addresses.HTTP = s.http.url
	s.stops = append(s.stops, s.http.stop)

	for _, status := range ready.roles {
		if err := s.startRole(ctx, status); err != nil {
			return err
		}
	}
	s.stops = append(s.stops, func() { ready.stopping.Store(true) })
	return nil
}

// storageProblem says why the embedded JetStream cannot store. The roles themselves report the
// failures of an outside one.
func (s *service) storageProblem() error {
	if s.embedded == nil {
		return nil
	}
	return s.embedded.StorageProblem()
}

func (s *service) stop() {
	for _, stop := range slices.Backward(s.stops) {
		stop()
	}
}

// startNATS starts the embedded server, unless --nats names an outside one.
func (s *service) startNATS() error {
	if s.cfg.NATS != "" {
		s.addresses.NATS = s.cfg.NATS
		return nil
	}
	embedded, err := broker.Start(broker.Config{
		Listen: s.cfg.Listen, Dir: filepath.Clean(s.cfg.Data), SyncAlways: s.cfg.SyncAlways, Logger: s.host.Logger,
		Token: s.cfg.Access.Token, User: s.cfg.Access.User, Password: s.cfg.Access.Password,
	})
	if err != nil {
		return err
	}
	s.embedded, s.addresses.NATS = embedded, embedded.URL()
	s.stops = append(s.stops, embedded.Stop)
	return nil
}
