package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/broker"
	"github.com/weir/weir/internal/rpc"
)

// requestTimeout is how long a command waits for one reply.
const requestTimeout = 15 * time.Second

// remote is the flags of a command that talks to a service.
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

// call sends one request on an open connection.
func call[Reply any](ctx context.Context, nc *nats.Conn, subject string, request any) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := rpc.Call[Reply](ctx, nc, subject, request)
	switch {
	case errors.Is(err, nats.ErrNoResponders):
		err = fmt.Errorf("NATS is up, but no Weir answers %s; is that role running?", subject)
	case errors.Is(err, context.DeadlineExceeded) && nc.LastError() != nil:
		err = nc.LastError() // A missing permission shows only here.
	}
	return reply, err
}

// ask connects, sends one request and disconnects.
func ask[Reply any](ctx context.Context, r *remote, subject string, request any) (Reply, error) {
	nc, err := r.connect()
	if err != nil {
		var none Reply
		return none, err
	}
	defer nc.Close()
	return call[Reply](ctx, nc, subject, request)
}
