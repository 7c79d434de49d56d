// Package redisstore keeps counters in Redis or Valkey, with one atomic script for each batch.
package redisstore

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/internal/store"
)

// The ways in which Redis can be deployed.
const (
	Single   = "single"
	Cluster  = "cluster"
	Sentinel = "sentinel"
)

const maxPartitions = 64

// Config says how to reach Redis. Every field but TLS is required.
type Config struct {
	URL  string
	Mode string
	// Partitions is how many slots of a cluster the keys are spread over.
	Partitions int
	// TLS replaces the default settings of a rediss:// URL.
	TLS *tls.Config
	// Timeout bounds one round trip to a partition.
	Timeout time.Duration
	Logger  *zap.Logger
}

// Store is a [store.Store] in Redis.
type Store struct {
	client     redis.UniversalClient
	partitions []*partition
	stop       context.CancelFunc
	probes     sync.WaitGroup
}

// Open fails only on a wrong setting. If Redis is down, the store starts with an outage.
func Open(cfg Config) (*Store, error) {
	cfg.Mode = check.Name(cfg.Mode)
	if cfg.Partitions < 1 || cfg.Partitions > maxPartitions || (cfg.Partitions > 1 && cfg.Mode != Cluster) {
		return nil, fmt.Errorf("redis partitions: must be 1, or up to %d in cluster mode", maxPartitions)
	}
	client, err := newClient(cfg)
	if parse, ok := errors.AsType[*url.Error](err); ok {
		err = parse.Err // The outer error quotes the URL, password included.
	}
	if err != nil {
		return nil, fmt.Errorf("redis settings: %w", err)
	}

	ctx, stop := context.WithCancel(context.Background())
	s := &Store{client: client, stop: stop}
	var probed sync.WaitGroup
	for i := range cfg.Partitions {
		p := &partition{
			client: client, timeout: cfg.Timeout, log: cfg.Logger,
			lanes: make(chan *lane, maxIdleLanes), tripped: make(chan struct{}, 1),
		}
		if cfg.Mode == Cluster {
			p.suffix, p.log = fmt.Sprintf("{%d}", i), cfg.Logger.With(zap.Int("partition", i))
		}
		s.partitions = append(s.partitions, p)
		probed.Add(1)
		s.probes.Go(func() {
			p.probe(ctx)
			probed.Done()
			p.keepProbing(ctx)
		})
	}
	probed.Wait()
	return s, nil
}

// newClient turns off the library's own retries and time-outs, so that the context alone decides.
func newClient(cfg Config) (redis.UniversalClient, error) {
	if !strings.Contains(cfg.URL, "://") {
		cfg.URL = "redis://" + cfg.URL
	}
	if cfg.TLS != nil && !strings.HasPrefix(strings.ToLower(cfg.URL), "rediss://") {
		return nil, errors.New("certificates are given, but the URL does not start with rediss://")
	}
	secure := func(parsed *tls.Config) *tls.Config {
		if cfg.TLS != nil || parsed == nil {
			return cfg.TLS
		}
		parsed.ServerName = "" // Each node is verified under the name that it is dialled by.
		return parsed
	}
	noNotifications := &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	switch cfg.Mode {
	case Single:
		o, err := redis.ParseURL(cfg.URL)
		if err != nil {
			return nil, err
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.Timeout, cfg.Timeout, cfg.Timeout
		o.TLSConfig, o.MaintNotificationsConfig = secure(o.TLSConfig), noNotifications
		return redis.NewClient(o), nil
	case Cluster:
		o, err := redis.ParseClusterURL(cfg.URL)
		if err != nil {
			return nil, err
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.Timeout, cfg.Timeout, cfg.Timeout
		o.TLSConfig, o.MaintNotificationsConfig = secure(o.TLSConfig), noNotifications
		return redis.NewClusterClient(o), nil
	case Sentinel:
		o, err := redis.ParseFailoverURL(cfg.URL)
		if err != nil {
			return nil, err
		}
		if o.MasterName == "" {
			return nil, errors.New("a Sentinel URL needs ?master_name=NAME")
		}
		o.MaxRetries, o.DialerRetries, o.ContextTimeoutEnabled = -1, 1, true
		o.DialTimeout, o.ReadTimeout, o.WriteTimeout = cfg.Timeout, cfg.Timeout, cfg.Timeout
		o.TLSConfig = secure(o.TLSConfig)
		return redis.NewFailoverClient(o), nil
	}
	return nil, fmt.Errorf("the mode %q is none of single, cluster and sentinel", cfg.Mode)
}

// Apply implements [store.Store].
func (s *Store) Apply(ctx context.Context, at time.Time, ops []store.Op) []store.Result {
	if len(s.partitions) == 1 {
		return s.partitions[0].Apply(ctx, at, ops)
	}
	return s.applyAcross(ctx, at, ops)
}

// Outage is the oldest failure among the partitions, or nil if all are well.
func (s *Store) Outage() *Outage {
	var oldest *Outage
	for _, p := range s.partitions {
		if outage := p.outage.Load(); outage != nil && (oldest == nil || outage.Since.Before(oldest.Since)) {
			oldest = outage
		}
	}
	return oldest
}

// Close stops probing and closes the connections.
func (s *Store) Close() error {
	s.stop()
	s.probes.Wait()
	return s.client.Close()
}
