// Package inflow serves requests that wait for JetStream, many at a time.
package inflow

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/subjects"
)

// stopTimeout is how long the requests already received may take when the service stops.
const stopTimeout = 5 * time.Second

// Handler is called for one request at a time, in order. The function that it returns runs beside
// others, and replies.
type Handler func(context.Context, *nats.Msg) (finish func())

// Serve answers a subject with up to limit requests unfinished. More wait in the subscription, which
// holds 64 MiB. Stop returns once all that were received are answered.
func Serve(nc *nats.Conn, subject string, limit int, handle Handler) (stop func(), err error) {
	ctx, cancel := context.WithCancel(context.Background())
	unfinished := make(chan struct{}, limit)
	sub, err := nc.QueueSubscribe(subject, rpc.QueueGroup, func(msg *nats.Msg) {
		select {
		case unfinished <- struct{}{}:
		case <-ctx.Done():
			return
		}
		finish := handle(ctx, msg)
		go func() {
			defer func() { <-unfinished }()
			finish()
		}()
	})
	if err != nil {
		cancel()
		return nil, err
	}
	return func() {
		defer cancel()
		defer time.AfterFunc(stopTimeout, cancel).Stop()
		rpc.Drain(ctx, sub)
		for range limit {
			unfinished <- struct{}{}
		}
	}, nil
}

// Code is the code with which an error reaches the caller.
func Code(err error) subjects.Code {
	if coded, ok := errors.AsType[*subjects.Error](err); ok {
		return coded.Code
	}
	return subjects.Unavailable
}
