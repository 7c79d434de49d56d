package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/auditlog"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
)

// Config is the settings of [Run]. Only NATS is required.
type Config struct {
	role.Env

	// Dir is the folder of the JSON Lines files. The default is weir-data/audit.
	Dir string
	// RetentionDays is how many days a file is kept after its own has ended. Zero keeps it for ever.
	RetentionDays int
	// DayBytes is the size at which a day's file keeps only totals. The default is [DefaultDayBytes].
	DayBytes int64
	// MongoURI sends records to the collection auditLog instead of to files. The database is the
	// one that the URI names, or else "weir".
	MongoURI string
}

// Run writes each audited event once, and answers searches, until ctx ends. While its sink is
// down, events wait in NATS. It returns nil after a clean stop.
func Run(ctx context.Context, cfg Config) error {
	if err := cfg.Start("audit"); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	sink, err := newSink(&cfg)
	if err != nil {
		return err
	}
	err = cfg.AwaitJetStream(ctx, func() error {
		_, err := streams.Ensure(ctx, cfg.JS, events.Stream(cfg.Replicas))
		return err
	})
	if err != nil {
		return role.UnlessStopped(ctx, err)
	}

	guard := admin.Guard{NATS: cfg.NATS, Heart: cfg.Heart}
	searches, err := guard.Serve(admin.SearchAudit.HandledBy(func(ctx context.Context, query auditlog.Query) (auditlog.Page, error) {
		if err := query.Validate(); err != nil {
			return auditlog.Page{}, err
		}
		return sink.Search(ctx, query)
	}))
	if err != nil {
		return err
	}
	defer func() {
		draining, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		rpc.Drain(draining, searches...)
	}()
	intake := newIntake(cfg.Env)
	cfg.Ready()
	return sink.Consume(ctx, intake)
}

func newSink(cfg *Config) (Sink, error) {
	if cfg.RetentionDays < 0 || cfg.RetentionDays > 36_500 {
		return nil, errors.New("retention: must be from 1 to 36500 days, or 0 to keep files for ever")
	}
	if cfg.MongoURI == "" {
		folder := cmp.Or(auditlog.Folder(cfg.Dir), auditlog.In("weir-data"))
		return &Files{Folder: folder, KeepDays: cfg.RetentionDays, DayBytes: cfg.DayBytes, Now: cfg.Now}, nil
	}
	mongo, err := NewMongo(cfg.MongoURI)
	if err != nil {
		return nil, fmt.Errorf("MongoDB URI: %w", err)
	}
	return mongo, nil
}
