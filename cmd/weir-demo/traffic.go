package main

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/outbound/webhook"
	"github.com/weir/weir/subjects"
)

// activity is something that a sample caller does again and again. Its turns count from 0.
type activity struct {
	// perSecond is the average rate. It rises and falls by the share swing, once in every period.
	perSecond, swing float64
	period           time.Duration
	do               func(ctx context.Context, turn int) error
}

// platform is the programs that use Weir.
type platform struct {
	limits   *client.Client
	hooks    webhook.Publisher
	receiver string
	// gateway is the host and port of the HTTP API.
	gateway string
}

// sendTraffic sends the sample traffic until ctx ends.
func sendTraffic(ctx context.Context, weir app.Addresses) error {
	nc, err := broker.Dial(weir.NATS, broker.Access{})
	if err != nil {
		return err
	}
	defer nc.Close()
	limits, err := client.New(nc, client.Config{OnUnreachable: func(error) {}})
	if err != nil {
		return err
	}
	receiver := startReceiver()
	defer receiver.Close()
	p := platform{limits: limits, hooks: webhook.Publisher{NATS: nc}, receiver: receiver.URL, gateway: weir.Gateway[admin.API]}

	all, sending := errgroup.WithContext(ctx)
	all.Go(func() error { return makeLiveChanges(sending, nc) })
	for _, a := range append(p.checks(), p.outbound()...) {
		all.Go(func() error { return a.repeat(sending) })
	}
	if err := all.Wait(); ctx.Err() == nil {
		return err
	}
	return nil
}

// repeat ends early only if Weir says that a request is wrong. It outlasts a Weir that is slow or full.
func (a activity) repeat(ctx context.Context) error {
	for turn, start := 0, time.Now(); ; turn++ {
		rate := a.perSecond
		if a.period > 0 {
			rate *= 1 + a.swing*math.Sin(2*math.Pi*time.Since(start).Seconds()/a.period.Seconds())
		}
		next := time.After(time.Duration(float64(time.Second) / rate))
		if answer, ok := errors.AsType[*subjects.Error](a.do(ctx, turn)); ok && answer.Code == subjects.BadRequest {
			return answer
		}
		select {
		case <-ctx.Done():
			return nil
		case <-next:
		}
	}
}

func makeLiveChanges(ctx context.Context, nc *nats.Conn) error {
	for kind, request := range map[overrides.Kind]overrides.Request{
		overrides.Tier:  {Setting: overrides.Setting{Tenant: "slovan", Tier: "premium", By: "billing", Reason: "upgraded for the season"}},
		overrides.Limit: {Setting: overrides.Setting{Tenant: "spartak", Rule: "tenant-search", Limit: "2000/minute", By: "support"}, For: "2h"},
		overrides.Block: {Setting: overrides.Setting{IP: "203.0.113.0/24", Anonymous: true, By: "on-call", Reason: "credential stuffing"}, For: "1h"},
	} {
		if _, err := admin.ByKind[kind].Set.Call(ctx, admin.Over(nc), request); err != nil {
			return err
		}
	}
	return nil
}
