package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/broker"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// requestTimeout is how long a command waits for one reply.
const requestTimeout = 15 * time.Second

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

// call sends one request on an open connection.
func call[Reply any](ctx context.Context, nc *nats.Conn, subject string, request any) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := rpc.Call[Reply](ctx, nc, subject, request)
	return reply, withAdvice(nc, subject, err)
}

// withAdvice replaces an error of NATS with one that says what to do.
func withAdvice(nc *nats.Conn, subject string, err error) error {
	switch field := refusedField(err); {
	case field != "":
		err = fmt.Errorf("nothing was done: the replica that answered runs an earlier release, which does not know --%s; "+
			"leave it out until every replica is upgraded", strings.ReplaceAll(field, "_", "-"))
	case errors.Is(err, nats.ErrNoResponders):
		err = nobodyAnswers(subject)
	case errors.Is(err, context.DeadlineExceeded) && nc.LastError() != nil:
		err = nc.LastError() // A missing permission shows only here.
	}
	return err
}

// nobodyAnswers says what may be missing when a subject has no responder.
func nobodyAnswers(subject string) error {
	switch subject {
	case admin.CooldownListSubject, admin.CooldownLiftSubject:
		return errors.New("NATS is up, but no limiter whose policy has a cooldown answers")
	case admin.RecordSubject:
		return fmt.Errorf("no limiter answers %s; is one running, and does NATS let it subscribe to that?", subject)
	case admin.RosterSubject:
		return errors.New("nothing lists the replicas, which takes an alerts role or a limiter of this release, with its NATS permissions")
	default:
		return fmt.Errorf("NATS is up, but no Weir answers %s; is the %s role running? `weir replicas` lists what is missing", subject, roleOf(subject))
	}
}

// roleOf returns the role that answers a subject which commands use.
func roleOf(subject string) string {
	switch area, _, _ := strings.Cut(strings.TrimPrefix(subject, subjects.AdminPrefix), "."); area {
	case "webhook":
		return "outbound"
	case "alerts", "audit", "gateway", "usage":
		return area
	default:
		return "limiter"
	}
}

// refusedField returns the field of a request that a replica refused as unknown, or "" after any
// other error. Commands send a newer field only when the flag of the same name is given.
func refusedField(err error) string {
	if refusal, ok := errors.AsType[*subjects.Error](err); ok {
		if field, unknown := strings.CutSuffix(refusal.Message, ": unknown field"); unknown && !strings.Contains(field, ".") {
			return field
		}
	}
	return ""
}

// askInPages connects, lets a function collect the reply from the subject, and disconnects.
func askInPages[Reply any](ctx context.Context, r *remote, subject string, collect func(context.Context, *nats.Conn) (Reply, error)) (Reply, error) {
	nc, err := r.connect()
	if err != nil {
		var none Reply
		return none, err
	}
	defer nc.Close()
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	reply, err := collect(ctx, nc)
	return reply, withAdvice(nc, subject, err)
}

// ask connects, sends one request and disconnects.
func ask[Reply any](ctx context.Context, r *remote, subject string, request any) (Reply, error) {
	return askInPages(ctx, r, subject, func(ctx context.Context, nc *nats.Conn) (Reply, error) {
		return rpc.Call[Reply](ctx, nc, subject, request)
	})
}
