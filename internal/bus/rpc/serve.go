package rpc

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/subjects"
)

// This file answers NATS requests whose replies have to wait for JetStream, many at a time.

// stopTimeout is how long the requests already received may take when the service stops.
const stopTimeout = 5 * time.Second

// Stages does the part of a request that must happen in order of arrival, such as beginning a write. It returns a
// function that does the rest and replies. Many of those functions run at once.
type Stages func(context.Context, *nats.Msg) (finish func())

// Serve answers a subject, with up to limit requests unfinished at a time. Further ones wait in the subscription,
// which holds 64 MiB. announce is told of the subscription.
// The returned function stops it, once every received request is answered.
func Serve(nc *nats.Conn, announce func(*nats.Subscription), subject string, limit int, handle Stages) (stop func(), err error) {
	ctx, cancel := context.WithCancel(context.Background())
	unfinished := make(chan struct{}, limit)
	sub, err := nc.QueueSubscribe(subject, QueueGroup, func(msg *nats.Msg) {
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
	announce(sub)
	return func() {
		defer cancel()
		defer time.AfterFunc(stopTimeout, cancel).Stop()
		Drain(ctx, sub)
		// Taking every place waits for the unfinished requests to give theirs up.
		for range limit {
			unfinished <- struct{}{}
		}
	}, nil
}

// ErrorCode returns the code with which an error reaches the caller.
func ErrorCode(err error) subjects.Code {
	if coded, ok := errors.AsType[*subjects.Error](err); ok {
		return coded.Code
	}
	return subjects.Unavailable
}
