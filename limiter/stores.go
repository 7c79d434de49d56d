package limiter

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/limiter/internal/memstore"
	"github.com/weir/weir/limiter/internal/redisstore"
	"github.com/weir/weir/limiter/internal/store"
)

// stores is where a replica keeps its counters.
type stores struct {
	// memory holds all counters if there is no Redis, and otherwise those in use while Redis fails.
	memory *memstore.Store
	// redis is nil if none is configured.
	redis *redisstore.Store
}

func openStores(cfg *Config, beats *role.Heart) (s stores, err error) {
	s.memory = memstore.New(cfg.MemoryCounters)
	throttle := rate.Sometimes{Interval: time.Second}
	s.memory.OnEviction = func(tenant string) {
		throttle.Do(func() {
			beats.ReportFull(role.Full{
				What: "memory-counters", Holder: role.TenantHolder(tenant),
				Effect: "Its least recently used counters are forgotten early. Raise --memory-counters, or use Redis.",
			})
		})
	}
	promauto.With(cfg.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "weir_memory_counters", Help: "Counters held in this replica's memory.",
	}, func() float64 { return float64(s.memory.Stats().Size) })
	promauto.With(cfg.Metrics).NewCounterFunc(prometheus.CounterOpts{
		Name: "weir_memory_evictions_total", Help: "Counters forgotten early to make room.",
	}, func() float64 { return float64(s.memory.Stats().Evictions) })

	if r := cfg.Redis; r.URL != "" {
		s.redis, err = redisstore.Open(redisstore.Config{
			URL: r.URL, Mode: r.Mode, Partitions: r.Partitions, Placement: r.Placement, Prefix: r.Prefix,
			TLS: r.TLS, Timeout: r.Timeout, Logger: cfg.Logger,
		})
	}
	return s, err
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
	if outage := s.redis.Outage(); outage != nil {
		return admin.StoreStatus{Kind: "redis", Since: outage.Since, Error: outage.Err.Error()}
	}
	return admin.StoreStatus{Kind: "redis", Up: true}
}

func (s stores) close() {
	if s.redis != nil {
		s.redis.Close()
	}
}
