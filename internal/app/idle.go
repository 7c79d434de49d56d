package app

import "context"

// idle holds the place of a role that is not built yet.
func idle(ctx context.Context, env roleEnv) error {
	env.Ready()
	<-ctx.Done()
	return nil
}
