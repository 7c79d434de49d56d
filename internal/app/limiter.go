package app

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"

	"github.com/weir/weir/limiter"
)

func runLimiter(ctx context.Context, env roleEnv) error {
	cfg := env.Config
	secure, err := cfg.redisTLS()
	if err != nil {
		return err
	}
	return limiter.Run(ctx, limiter.Config{
		NATS: env.NATS, Policy: env.Policy, PolicyUpdates: env.PolicyUpdates,
		Redis:          limiter.Redis{URL: cfg.Redis, Mode: cfg.RedisMode, Partitions: cfg.RedisPartitions, TLS: secure, Timeout: cfg.StoreTimeout},
		MemoryCounters: cfg.MemoryCounters, Replicas: cfg.Replicas,
		Logger: env.Logger, Metrics: env.Metrics, Now: env.Now, Ready: env.Ready,
	})
}

// redisTLS is nil unless certificates are given.
func (c *Config) redisTLS() (*tls.Config, error) {
	if c.RedisCA+c.RedisCert+c.RedisKey == "" {
		return nil, nil
	}
	secure := new(tls.Config)
	if c.RedisCA != "" {
		pem, err := os.ReadFile(c.RedisCA)
		if err != nil {
			return nil, fmt.Errorf("--redis-ca: %w", err)
		}
		if secure.RootCAs = x509.NewCertPool(); !secure.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--redis-ca: %s holds no PEM certificate", c.RedisCA)
		}
	}
	if c.RedisCert+c.RedisKey != "" {
		pair, err := tls.LoadX509KeyPair(c.RedisCert, c.RedisKey)
		if err != nil {
			return nil, fmt.Errorf("--redis-cert and --redis-key: %w", err)
		}
		secure.Certificates = []tls.Certificate{pair}
	}
	return secure, nil
}
