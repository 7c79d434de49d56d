package main

import (
	"context"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/weir/weir/internal/app"
)

type serveCommand struct {
	app.Config `embed:""`

	LogLevel  zapcore.Level `group:"Log" default:"info" help:"debug, info, warn or error."`
	LogFormat string        `group:"Log" default:"json" enum:"json,text" help:"json or text."`
}

func (c *serveCommand) Run(ctx context.Context, term terminal) error {
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)
	// Weir's live heap is a few megabytes, so the collector would run dozens of times a second. This is
	// never touched, so it takes no memory itself, and lets that much more garbage gather between runs.
	headroom := make([]byte, 24<<20)
	defer runtime.KeepAlive(headroom)

	log := c.logger(term)
	redis.SetLogger(redisLog{log.Named("redis").Sugar()})
	return app.Run(ctx, c.Config, app.Host{Logger: log, Out: term.out, Reload: reload})
}

// redisLog takes the Redis client's own lines, which repeat at every failed dial what Weir says once.
type redisLog struct{ log *zap.SugaredLogger }

func (r redisLog) Printf(_ context.Context, format string, args ...any) {
	r.log.Debugf(format, args...)
}

func (c *serveCommand) logger(term terminal) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewJSONEncoder(format)
	if c.LogFormat == "text" {
		encoder = zapcore.NewConsoleEncoder(format)
	}
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(term.err)), c.LogLevel))
}
