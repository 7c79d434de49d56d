package app

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"

	"github.com/weir/weir/internal/bus/direct"
	"github.com/weir/weir/limiter"
)

func runLimiter(ctx context.Context, env roleEnv) error {
	cfg := env.Config
	tlsConfig, err := cfg.redisTLS()
	if err != nil {
		return err
	}
	return limiter.Run(ctx, limiter.Config{
		Env: env.Env, Tick: env.Tick, Serving: func(way direct.Limiter) { *env.Limiter = way },
		Redis: limiter.Redis{
			URL: cfg.Redis, Mode: cfg.RedisMode, Partitions: cfg.RedisPartitions, Placement: cfg.RedisPlacement,
			Prefix: cfg.RedisPrefix, TLS: tlsConfig, Timeout: cfg.StoreTimeout,
		},
		MemoryCounters: cfg.MemoryCounters, Dir: filepath.Join(cfg.Data, "counts"),
	})
}

// redisTLS loads the certificates that the flags name. It returns nil if they name none.
func (c *Config) redisTLS() (*tls.Config, error) {
	if c.RedisCA+c.RedisCert+c.RedisKey == "" {
		return nil, nil
	}
	tlsConfig := new(tls.Config)
	if c.RedisCA != "" {
		pem, err := os.ReadFile(c.RedisCA)
		if err != nil {
			return nil, fmt.Errorf("--redis-ca: %w", err)
		}
		tlsConfig.RootCAs = x509.NewCertPool()
		if !tlsConfig.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--redis-ca: %s holds no PEM certificate", c.RedisCA)
		}
	}
	if c.RedisCert+c.RedisKey != "" {
		pair, err := tls.LoadX509KeyPair(c.RedisCert, c.RedisKey)
		if err != nil {
			return nil, fmt.Errorf("--redis-cert and --redis-key: %w", err)
		}
		tlsConfig.Certificates = []tls.Certificate{pair}
	}
	return tlsConfig, nil
}
