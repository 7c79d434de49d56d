package app

import "context"

func runLimiter(ctx context.Context, env roleEnv) error { return idle(ctx, env) }
