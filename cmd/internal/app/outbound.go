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
		Env: env.Env, SecretsKeys: env.Config.SecretsKey,
	}
}
