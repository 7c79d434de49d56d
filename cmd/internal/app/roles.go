package app

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const limiterRole = "limiter"

// roleSpec describes one role to the service.
type roleSpec struct {
	name string
	// run calls env.Ready once the role has started, and returns after ctx ends.
	run func(ctx context.Context, env roleEnv) error
	// needsStorage means that the role cannot work while JetStream cannot store. The limiter can: it
	// goes on answering checks.
	needsStorage bool
	// oldestNATS is the oldest server on which the role works. On an older one it is not ready.
	oldestNATS natsVersion
	// advisedNATS is the oldest server with no known fault that affects the role in a cluster. An
	// older one is warned of.
	advisedNATS natsVersion
}

// roleSpecs lists the roles in the order in which they start. They stop in reverse, so that a role
// outlives those that send to it. docs/operations.md repeats the versions.
var roleSpecs = []roleSpec{
	{name: "audit", run: runAudit, needsStorage: true, oldestNATS: natsVersion{2, 9, 0}},
	// This role reads several subjects through one consumer, which came with NATS 2.10.
	{name: "alerts", run: runAlerts, needsStorage: true, oldestNATS: natsVersion{2, 10, 0}},
	{name: "usage", run: runUsage, needsStorage: true, oldestNATS: natsVersion{2, 9, 0}},
	{name: limiterRole, run: runLimiter, oldestNATS: natsVersion{2, 9, 0}},
	// These two need 2.10 to renumber a stream that an earlier release made, which takes a stream's metadata, a
	// subject transform and the server's time.
	// Before 2.12.15, a cluster can remember the id of a message that it refused to store.
	{name: "outbound", run: runOutbound, needsStorage: true, oldestNATS: natsVersion{2, 10, 0}, advisedNATS: natsVersion{2, 12, 15}},
	{name: "broadcast", run: runBroadcast, needsStorage: true, oldestNATS: natsVersion{2, 10, 0}, advisedNATS: natsVersion{2, 12, 15}},
	{name: gatewayRole, run: runGateway},
}

// roleEnv adds to a role's environment what its wiring needs.
type roleEnv struct {
	role.Env
	Config *Config
	// TLS is for the role's listeners. It is nil without --tls-cert.
	TLS *tls.Config
	// Addresses is where a role that listens says so, before it calls Ready.
	Addresses *Addresses
	// Limiter is where the limiter leaves its way in, before it calls Ready. The gateway starts later, and finds it.
	Limiter *direct.Limiter
	// Tick is the host's.
	Tick time.Duration
}

// startRole runs a role and waits until it has started. Each role has a connection of its own, so
// that one role's traffic never queues behind another's.
func (s *service) startRole(ctx context.Context, status *roleStatus) error {
	spec := status.spec
	log := s.host.Logger.Named(spec.name)
	nc, err := s.connect(ctx, log, status)
	if err != nil {
		return err
	}
	status.conn.Store(nc)
	status.setHealth(nil)
	spec.logOldNATS(nc, log)

	started, stopped := make(chan struct{}), make(chan struct{})
	env := roleEnv{
		Tick: s.host.Tick,
		Env: role.Env{
			NATS: nc, JS: streams.New(nc, s.cfg.Access.Domain, s.budget), Policy: s.policy.text, PolicyUpdates: s.policy.subscribe(), Replicas: s.cfg.Replicas,
			PolicyProblem: s.policy.problem, Logger: log, Metrics: s.metrics, Now: s.host.Now, Ready: func() { close(started) }, Health: status.setHealth,
		},
		Config: &s.cfg, TLS: s.tls, Addresses: &s.addresses, Limiter: &s.limiter,
	}
	// The role does not end with ctx, because the service stops its roles one at a time.
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(stopped)
		err := spec.run(running, env)
		if err != nil && running.Err() == nil {
			s.failed <- fmt.Errorf("%s: %w", spec.name, err)
		} else if err != nil && !errors.Is(err, context.Canceled) {
			log.Error("did not stop cleanly", zap.Error(err))
		}
	}()
	s.stops = append(s.stops, func() {
		cancel()
		<-stopped
		nc.Close() // This flushes the last replies.
	})
	select {
	case <-started:
		status.started.Store(true)
		return nil
	case err := <-s.failed:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// connect waits for a NATS that is not up yet. It does not wait for one that rejects the connection.
func (s *service) connect(ctx context.Context, log *zap.Logger, status *roleStatus) (*nats.Conn, error) {
	for {
		nc, err := broker.Connect(s.addresses.NATS, s.cfg.Access, log, nats.ReconnectHandler(func(nc *nats.Conn) {
			log.Info("reconnected to NATS", zap.String("server", nc.ConnectedAddr()))
			status.spec.logOldNATS(nc, log)
		}))
		if !broker.Unreachable(err) {
			return nc, err
		}
		log.Warn("waiting for NATS", zap.Error(err))
		status.setHealth(fmt.Errorf("starting: %w", err))
		if retry.Sleep(ctx, time.Second) != nil {
			return nil, err
		}
	}
}

// natsVersion is a server's major, minor and patch number. Every server meets the zero value.
type natsVersion [3]int

func (v natsVersion) String() string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }

// newerThan says whether a server that reports this version is too old. A version that cannot be
// read is not held against the server.
func (v natsVersion) newerThan(reported string) bool {
	var server natsVersion
	_, err := fmt.Sscanf(reported, "%d.%d.%d", &server[0], &server[1], &server[2])
	return err == nil && slices.Compare(v[:], server[:]) > 0
}

// checkNATS returns an error if the role cannot work on a server of this version.
func (r roleSpec) checkNATS(version string) error {
	if r.oldestNATS.newerThan(version) {
		return fmt.Errorf("needs NATS %s or later, and the server is %s", r.oldestNATS, version)
	}
	return nil
}

// logOldNATS says so if the connected server is older than the role needs, or than is advised.
func (r roleSpec) logOldNATS(nc *nats.Conn, log *zap.Logger) {
	version := nc.ConnectedServerVersion()
	if err := r.checkNATS(version); err != nil {
		log.Error("this NATS is too old for the role", zap.Error(err))
	} else if nc.ConnectedClusterName() != "" && r.advisedNATS.newerThan(version) {
		log.Warn("this NATS is older than advised: a message that was refused for lack of room can fail for an hour when it is resent",
			zap.String("server", version), zap.Stringer("advised", r.advisedNATS))
	}
}
