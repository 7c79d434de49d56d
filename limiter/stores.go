package limiter

import (
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/secreturl"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/meter"
	"github.com/weir/weir/limiter/internal/redisstore"
	"github.com/weir/weir/limiter/internal/store"
)

// pauseAfterFailedSave keeps a full disk from being offered all the counts every second.
const pauseAfterFailedSave = 5 * time.Second

// stores is where a replica keeps its counters.
type stores struct {
	// memory holds all counters if there is no Redis, and otherwise those in use while Redis fails.
	memory *memstore.Store
	// redis is nil if none is configured.
	redis *redisstore.Store
	// address is that of Redis, without any secret.
	address string
	// peers is nil without Redis.
	peers *splitWatch
	// disk is nil unless the counters in memory are the only ones, and have a folder.
	disk meter.Disk
	// close is called once nothing uses the stores.
	close func()
}

func openStores(cfg *Config, beats *role.Heart) (s stores, err error) {
	s.memory = memstore.New(cfg.MemoryCounters)
	throttle := rate.Sometimes{Interval: time.Second}
	s.memory.OnFull = func(tenant string) {
		throttle.Do(func() {
			beats.ReportFull(role.Full{
				What: "memory-counters", Holder: role.TenantHolder(tenant),
				Effect: "Its least used counters and ids are forgotten early, or its checks that need new ones are overloaded. Raise --memory-counters, or use Redis.",
			})
		})
	}
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_memory_counters", Help: "Counters, ids and leases held in this replica's memory.",
	}, func() float64 { return float64(s.memory.Stats().Size) })
	promauto.With(cfg.Metrics).NewCounterFunc(prometheus.CounterOpts{
		Name: "weir_memory_evictions_total", Help: "Counters forgotten early to make room.",
	}, func() float64 { return float64(s.memory.Stats().Evictions) })

	switch r := cfg.Redis; {
	case r.URL != "":
		s.redis, err = redisstore.Open(redisstore.Config{
			URL: r.URL, Mode: r.Mode, Partitions: r.Partitions, Placement: r.Placement, Prefix: r.Prefix,
			TLS: r.TLS, Timeout: r.Timeout, Logger: cfg.Logger,
		})
		s.peers, s.address = &splitWatch{cfg: cfg, redis: s.redis}, secreturl.Redact(r.URL)
		s.close = func() { s.redis.Close() }
	case cfg.Dir != "":
		err = s.keepOnDisk(cfg)
	default:
		s.close = func() {}
	}
	return s, err
}

// keepOnDisk loads the saved counts. The meter saves them from then on, since it has their bills.
func (s *stores) keepOnDisk(cfg *Config) error {
	disk, err := memstore.OpenDisk(s.memory, cfg.Dir, cfg.Now())
	if errors.Is(err, memstore.ErrDamaged) {
		cfg.Logger.Warn("starting with the counts that could be read", zap.Error(err))
	} else if err != nil {
		return fmt.Errorf("without --redis, the counts are kept in --data: %w", err)
	}
	s.disk = &reportingDisk{Disk: disk, cfg: cfg, warnings: rate.Sometimes{Interval: time.Minute}}
	s.close = func() {
		if err := disk.Close(); err != nil {
			cfg.Logger.Error("the latest counts are lost at shutdown", zap.Error(err))
		}
	}
	return nil
}

// reportingDisk tells on-call of a save that fails, which stops neither the checks nor the bills.
type reportingDisk struct {
	*memstore.Disk
	cfg      *Config
	warnings rate.Sometimes
	failedAt time.Time
}

func (d *reportingDisk) Save(bills [][]byte) {
	if time.Since(d.failedAt) < pauseAfterFailedSave {
		return
	}
	if err := d.Disk.Save(bills); err != nil {
		d.failedAt = time.Now()
		d.warnings.Do(func() { d.cfg.Logger.Warn("cannot save the counts", zap.Error(err)) })
		d.cfg.Heart.ReportFull(role.Full{What: "saved-counts", Effect: "Counts cannot be written to --data, so a restart would lose the latest."})
	}
}

// primary is the store that checks go to first.
func (s stores) primary() store.Store {
	if s.redis == nil {
		return s.memory
	}
	return s.redis
}

func (s stores) status() admin.StoreStatus {
	if s.redis == nil {
		return admin.StoreStatus{Kind: "memory", Up: true}
	}
	status := admin.StoreStatus{Kind: "redis", Up: true, Layout: s.redis.Layout(), Format: role.Format, Split: s.peers.split()}
	if outage := s.redis.Outage(); outage != nil {
		status.Up, status.Since, status.Error = false, outage.Since, s.address+": "+outage.Err.Error()
	}
	return status
}
