package store

import (
	"context"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"
)

// reopenInterval is how often an [Optional] stream that was refused is asked for again.
const reopenInterval = 10 * time.Second

// Optional opens a stream that webhooks can be sent without. A deployment that was set up for an
// earlier release may lack the storage or the permission for it. Only one goroutine may use it at a time.
type Optional struct {
	Client *Client
	Logger *zap.Logger
	Config jetstream.StreamConfig
	// Without is the warning that says what does not work while the stream is missing.
	Without string

	refusedAt time.Time
}

// Open returns the stream, or nil if it cannot be had now. Only the first refusal is logged.
func (o *Optional) Open(ctx context.Context) *Stream {
	wasRefused := !o.refusedAt.IsZero()
	if wasRefused && time.Since(o.refusedAt) < reopenInterval {
		return nil
	}
	stream, err := o.Client.Open(ctx, o.Config)
	switch {
	case err == nil && wasRefused:
		o.Logger.Info("a stream that was refused is now open", zap.String("stream", o.Config.Name))
	case err != nil && !wasRefused && ctx.Err() == nil:
		o.Logger.Warn(o.Without, zap.Error(err))
	}
	if err != nil {
		o.refusedAt = time.Now()
	}
	return stream
}
