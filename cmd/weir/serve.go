package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"

	"github.com/redis/go-redis/v9"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/cmd/internal/doctor"
	"github.com/weir/weir/internal/trace/otlp"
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
	// Weir's live heap is only a few megabytes, so under load the garbage collector would run dozens of
	// times a second. This slice makes the heap look larger, so that it runs less often. The slice is
	// never written to, so the operating system gives it no memory.
	heapPadding := make([]byte, 24<<20)
	defer runtime.KeepAlive(heapPadding)

	log := c.logger(term)
	redis.SetLogger(redisLog{log.Named("redis").Sugar()})
	defer otlp.Start(ctx, log.Named("tracing"))()
	return app.Run(ctx, c.Config, app.Host{Logger: log, Out: term.out, Reload: reload})
}

// redisLog lowers the Redis client's own log lines to debug level. The client logs every failed dial,
// and Weir already reports an outage once.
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

type doctorCommand struct {
	output `embed:""`
	// Serve holds every flag of serve, so that a command line can be checked by changing one word.
	Serve serveCommand `embed:""`
}

func (c *doctorCommand) Run(ctx context.Context, term terminal) error {
	quietRedis()
	findings, err := app.Diagnose(ctx, c.Serve.Config)
	if err != nil {
		return err
	}
	failed := slices.ContainsFunc(findings, func(f doctor.Finding) bool { return f.Level == doctor.Failure })
	err = c.print(term, map[string][]doctor.Finding{"findings": findings}, func() {
		for _, f := range findings {
			fmt.Fprintf(term.out, "%-12s %s: %s\n", f.Level, f.Check, f.Found)
			if f.Mend != "" {
				fmt.Fprintf(term.out, "%-12s To mend: %s\n", "", f.Mend)
			}
		}
	})
	if err == nil && failed {
		return errRefused
	}
	return err
}

// quietRedis keeps the Redis client from logging a failure that a finding reports.
var quietRedis = sync.OnceFunc(func() { redis.SetLogger(redisLog{zap.NewNop().Sugar()}) })
