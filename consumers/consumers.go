// Package consumers has the two roles that read Weir's events: [RunAudit] keeps the audit log, and
// [RunAlerts] pages on-call. Both need NATS with JetStream, and neither needs Redis.
package consumers

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
)

// common is the settings that both roles have.
type common struct {
	nats     *nats.Conn
	replicas int
	logger   *zap.Logger
	metrics  prometheus.Registerer
	now      func() time.Time
	ready    func()
}

// open fills in the defaults, and checks the rest.
func (c *common) open() (jetstream.JetStream, error) {
	c.replicas, c.logger = cmp.Or(c.replicas, 1), cmp.Or(c.logger, zap.NewNop())
	if c.metrics == nil {
		c.metrics = prometheus.NewRegistry()
	}
	if c.now == nil {
		c.now = time.Now
	}
	if c.ready == nil {
		c.ready = func() {}
	}
	switch {
	case c.nats == nil:
		return nil, errors.New("NATS: is required")
	case c.replicas < 1 || c.replicas > 5:
		return nil, errors.New("replicas: must be from 1 to 5")
	}
	return jetstream.New(c.nats)
}

// unlessStopped drops the error of a role that was asked to stop while it was starting.
func unlessStopped(ctx context.Context, err error) error {
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}
