package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/nats-io/nats.go"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/subjects"
)

// How long an act's reply waits for the other replicas, and for JetStream to store its record.
const (
	peerTimeout  = 2 * time.Second
	auditTimeout = 3 * time.Second
)

// Guard stands before a replica's handlers. It answers an act as done only once the act is in force on
// every replica, and its record is stored for the audit log.
type Guard struct {
	NATS *nats.Conn
	// Heart lists the subjects in service discovery. It may be nil.
	Heart *role.Heart
	// Audit is where the handlers of acts emit their records.
	Audit *events.Publisher
	// Confirm returns once the other replicas have what this one has stored. It is nil in a role whose
	// replicas keep no copies.
	Confirm func(context.Context) error
}

// AskPeers sends a request to the other running replicas of some roles, each on the prefix and its own
// name, and returns once all have answered.
type AskPeers func(ctx context.Context, prefix string, request any, roles ...string) error

// Confirm sends a request about an act to some replicas, each on the prefix and its own name, and returns
// once all have answered. It passes over one that has left NATS, and so serves nobody.
func Confirm(ctx context.Context, nc *nats.Conn, prefix string, request any, replicas []string) error {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	var asking errgroup.Group
	for _, replica := range replicas {
		asking.Go(func() error {
			_, err := rpc.Call[struct{}](ctx, nc, prefix+subjects.Escape(replica), request)
			if err == nil || errors.Is(err, nats.ErrNoResponders) {
				return nil
			}
			return Unconfirmed("the replica "+replica+" has not confirmed that it follows", err)
		})
	}
	return asking.Wait()
}

// Unconfirmed is the answer to an act that was made, but of which something is missing.
func Unconfirmed(missing string, cause error) error {
	return rpc.Errorf(subjects.Unavailable, "this was done, but %s: %v", missing, cause)
}

// Handler is a request with the code that answers it.
type Handler struct {
	*Spec
	answer func(context.Context, Guard, *nats.Msg)
	// atOnce is how many requests [Guard.Serve] answers side by side.
	atOnce int
}

// AtOnce is for requests that come in bulk, and whose order does not matter.
func (h Handler) AtOnce(requests int) Handler {
	h.atOnce = requests
	return h
}

// HandledBy pairs the request with the function that answers it.
func (r Request[In, Out]) HandledBy(handle func(context.Context, In) (Out, error)) Handler {
	return Handler{r.Spec, func(ctx context.Context, g Guard, msg *nats.Msg) {
		rpc.Answer(ctx, msg, func(ctx context.Context, request In) (reply Out, err error) {
			if err := g.refuseIfSplit(ctx, r.Spec); err != nil {
				return reply, err
			}
			if !r.Changes {
				return handle(ctx, request)
			}
			fields := reflect.ValueOf(request)
			if err := events.CheckByAndReason(fields.FieldByName("By").String(), fields.FieldByName("Reason").String()); err != nil {
				return reply, err
			}
			if reply, err = handle(ctx, request); err != nil {
				return reply, err
			}
			return reply, g.finishAct(ctx)
		})
	}, 1}
}

// HandledInParts is [Request.HandledBy] for a request with many replies. The reply subject tells askers apart.
func (r Request[In, Out]) HandledInParts(handle func(asker string, request In, send func(Out))) Handler {
	return Handler{r.Spec, func(_ context.Context, _ Guard, msg *nats.Msg) {
		if request, err := rpc.Decode[In](msg.Data); err != nil {
			rpc.Reply(msg, nil, err)
		} else if msg.Reply != "" {
			handle(msg.Reply, request, func(part Out) { rpc.Reply(msg, part, nil) })
		}
	}, 1}
}

func (g Guard) finishAct(ctx context.Context) (err error) {
	if g.Confirm != nil {
		err = g.Confirm(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, auditTimeout)
	defer cancel()
	if auditErr := g.Audit.StoreActs(ctx); auditErr != nil {
		err = cmp.Or(err, Unconfirmed("its record is not in the audit log yet, and waits in memory for JetStream", auditErr))
	}
	return err
}

// Answer answers one message. It is for a role that makes its own subscriptions, to answer many at once.
func (g Guard) Answer(ctx context.Context, handler Handler, msg *nats.Msg) {
	handler.answer(ctx, g, msg)
}

// Serve answers each handler's requests, one at a time for each subscription. It returns the subscriptions that it
// made, even if one failed.
func (g Guard) Serve(handlers ...Handler) (subs []*nats.Subscription, err error) {
	for _, handler := range handlers {
		group := rpc.QueueGroup
		if handler.EveryReplica {
			group = ""
		}
		for range handler.atOnce {
			sub, err := g.NATS.QueueSubscribe(handler.Subject, group, func(msg *nats.Msg) { g.Answer(context.Background(), handler, msg) })
			if err != nil {
				return subs, fmt.Errorf("subscribe to %s: %w", handler.Subject, err)
			}
			g.Heart.Announce(sub)
			subs = append(subs, sub)
		}
	}
	return subs, nil
}
