package app

import (
	"context"

	"github.com/weir/weir/outbound"
)

func runOutbound(ctx context.Context, env roleEnv) error {
	return outbound.Run(ctx, outboundConfig(env))
}

func runBroadcast(ctx context.Context, env roleEnv) error {
	return outbound.RunBroadcast(ctx, outboundConfig(env))
}

func outboundConfig(env roleEnv) outbound.Config {
	return outbound.Config{
		NATS: env.NATS, Policy: env.Policy, PolicyUpdates: env.PolicyUpdates, Replicas: env.Config.Replicas, SecretsKeys: env.Config.SecretsKey,
		Logger: env.Logger, Metrics: env.Metrics, Now: env.Now, Ready: env.Ready, Health: env.Health,
	}
}
