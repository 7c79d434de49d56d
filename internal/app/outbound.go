package app

import "context"

func runOutbound(ctx context.Context, env roleEnv) error { return idle(ctx, env) }

func runBroadcast(ctx context.Context, env roleEnv) error { return idle(ctx, env) }
