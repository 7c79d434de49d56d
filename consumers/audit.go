package consumers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/weir/weir/consumers/internal/audit"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/streams"
)

// AuditConfig is the settings of [RunAudit]. Only NATS is required.
type AuditConfig struct {
	NATS *nats.Conn
	// Replicas is how many copies a stream that has to be created gets. The default is 1.
	Replicas int
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	// Now is the clock by which files grow old.
	Now func() time.Time
	// Ready is called once searches are answered. It does not wait for the sink.
	Ready func()

	// Dir is the folder of the JSON Lines files. The default is weir-data/audit.
	Dir string
	// RetentionDays is how many days a file is kept after its own has ended. Zero keeps it for ever.
	RetentionDays int
	// MongoURI sends records to the collection auditLog instead of to files. The database is the
	// one that the URI names, or else "weir".
	MongoURI string
}

// RunAudit writes each audited event once, and answers searches, until ctx ends. While its sink is
// down, events wait in NATS. It returns nil after a clean stop.
func RunAudit(ctx context.Context, cfg AuditConfig) error {
	c := common{cfg.NATS, cfg.Replicas, cfg.Logger, cfg.Metrics, cfg.Now, cfg.Ready}
	js, err := c.open()
	if err != nil {
		return err
	}
	if cfg.RetentionDays < 0 || cfg.RetentionDays > 36_500 {
		return errors.New("retention: must be from 1 to 36500 days, or 0 to keep files for ever")
	}
	var sink audit.Sink = &audit.Files{Folder: cmp.Or(auditlog.Folder(cfg.Dir), auditlog.In("weir-data")), KeepDays: cfg.RetentionDays, Now: c.now}
	if cfg.MongoURI != "" {
		mongo, err := audit.OpenMongo(cfg.MongoURI)
		if err != nil {
			return fmt.Errorf("MongoDB URI: %w", err)
		}
		defer mongo.Close()
		sink = mongo
	}
	err = streams.Retry(ctx, c.logger, func() error {
		_, err := streams.Ensure(ctx, js, events.Stream(c.replicas))
		return err
	})
	if err != nil {
		return unlessStopped(ctx, err)
	}

	searches, err := rpc.Handle(cfg.NATS, auditlog.SearchSubject, func(ctx context.Context, query auditlog.Query) (auditlog.Page, error) {
		if err := query.Validate(); err != nil {
			return auditlog.Page{}, err
		}
		return sink.Search(ctx, query)
	})
	if err != nil {
		return err
	}
	defer func() {
		draining, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		rpc.Drain(draining, searches)
	}()
	_ = cfg.NATS.FlushTimeout(3 * time.Second) // If NATS is away, the subscription is sent on reconnecting.
	intake := audit.NewIntake(js, c.replicas, c.logger, c.metrics)
	c.ready()
	return sink.Consume(ctx, intake)
}
