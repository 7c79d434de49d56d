package main

import (
	"context"
	"fmt"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/rpc"
)

// remote holds the flags of a command that talks to a running Weir.
type remote struct {
	output `embed:""`

	NATS   string        `group:"NATS" name:"nats" default:"${default_nats}" help:"NATS URL."`
	Access broker.Access `group:"NATS" embed:""`
}

func (r *remote) connect() (*nats.Conn, error) {
	nc, err := broker.Dial(r.NATS, r.Access)
	if broker.Unreachable(err) {
		return nil, fmt.Errorf("%w; start Weir with `weir serve`, or give --nats", err)
	}
	return nc, err
}

// ask connects, collects every page of the reply to an operator's request, and disconnects.
func ask[In, Out any](ctx context.Context, r *remote, request admin.Request[In, Out], in In) (reply Out, err error) {
	nc, err := r.connect()
	if err != nil {
		return reply, err
	}
	defer nc.Close()
	return request.All(ctx, admin.Over(nc), in)
}

// askAsCaller connects, sends a request that any caller may send, and disconnects.
func askAsCaller[Reply any](ctx context.Context, r *remote, subject string, request any) (reply Reply, err error) {
	nc, err := r.connect()
	if err != nil {
		return reply, err
	}
	defer nc.Close()
	return call[Reply](ctx, nc, subject, request)
}

// call is [askAsCaller] on an open connection.
func call[Reply any](ctx context.Context, nc *nats.Conn, subject string, request any) (reply Reply, err error) {
	err = admin.Over(nc)(ctx, subject, func(ctx context.Context, nc *nats.Conn) (err error) {
		reply, err = rpc.Call[Reply](ctx, nc, subject, request)
		return err
	})
	return reply, err
}
