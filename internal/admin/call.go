package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
)

// ReplyTimeout is how long to wait for one reply. It outlasts the time that a handler is given.
const ReplyTimeout = 15 * time.Second

// Caller lends a connection for one request on a subject. It bounds the wait, and may explain a failure.
type Caller func(ctx context.Context, subject string, send func(context.Context, *nats.Conn) error) error

// Over returns the caller that waits [ReplyTimeout] for each reply, and says what to do if none comes.
func Over(nc *nats.Conn) Caller {
	return func(ctx context.Context, subject string, send func(context.Context, *nats.Conn) error) error {
		ctx, cancel := context.WithTimeout(ctx, ReplyTimeout)
		defer cancel()
		return WithAdvice(nc, subject, send(ctx, nc))
	}
}

// WithAdvice replaces an error of NATS with one that names the likely cause.
func WithAdvice(nc *nats.Conn, subject string, err error) error {
	last := nc.LastError() // A missing permission shows only here.
	switch {
	case errors.Is(err, nats.ErrNoResponders):
		return fmt.Errorf("NATS is up, but no Weir answers %s; %s `weir replicas` lists what is missing", subject, whoShouldAnswer(subject))
	case errors.Is(err, context.DeadlineExceeded) && last != nil && !errors.Is(last, nats.ErrPermissionViolation):
		return last
	case errors.Is(err, context.DeadlineExceeded) && last != nil && concerns(last, subject):
		return last
	}
	return err
}

// concerns says whether a denial explains why a request on the subject got no reply.
func concerns(denial error, subject string) bool {
	text := denial.Error()
	return strings.Contains(text, `"`+subject+`"`) || (strings.Contains(text, "Subscription") && !strings.Contains(text, `"$SRV.`))
}

func whoShouldAnswer(subject string) string {
	spec := &Spec{Roles: []string{"limiter"}} // The commands' other requests are checks.
	for _, line := range table {
		if line.Subject == subject {
			spec = line
		}
	}
	return "is the " + strings.Join(spec.Roles, " or ") + " role running?"
}

// Call sends the request, and returns the first reply.
func (r Request[In, Out]) Call(ctx context.Context, caller Caller, request In) (reply Out, err error) {
	err = caller(ctx, r.Subject, func(ctx context.Context, nc *nats.Conn) (err error) {
		reply, err = rpc.Call[Out](ctx, nc, r.Subject, request)
		return err
	})
	return reply, err
}

// Gather collects a reply from each replica that answers before ctx ends, in the order of their names.
func (r Request[In, Out]) Gather(ctx context.Context, caller Caller) (replies []Out, err error) {
	err = caller(ctx, r.Subject, func(ctx context.Context, nc *nats.Conn) (err error) {
		replies, err = rpc.Gather[Out](ctx, nc, r.Subject)
		return err
	})
	return replies, err
}

// GatherFrom is [Request.Gather] for a request with fields. It returns as soon as so many replicas have answered.
func (r Request[In, Out]) GatherFrom(ctx context.Context, caller Caller, request In, replicas int) (replies []Out, err error) {
	text, _ := json.Marshal(request) // Plain fields always encode.
	err = caller(ctx, r.Subject, func(ctx context.Context, nc *nats.Conn) (err error) {
		replies, err = rpc.GatherFrom[Out](ctx, nc, r.Subject, text, replicas)
		return err
	})
	return replies, err
}

// Pages yields each page of the reply in turn. It ends after the last, or after an error.
func (r Request[In, Out]) Pages(ctx context.Context, caller Caller, request In) iter.Seq2[Out, error] {
	return r.PagesFrom(ctx, request, func(ctx context.Context, request In) (Out, error) { return r.Call(ctx, caller, request) })
}

// PagesFrom is [Request.Pages] with another source of replies, such as a folder of audit files.
func (r Request[In, Out]) PagesFrom(ctx context.Context, request In, ask func(context.Context, In) (Out, error)) iter.Seq2[Out, error] {
	return func(yield func(Out, error) bool) {
		for request := request; ; {
			page, err := ask(ctx, request)
			if !yield(page, err) || err != nil || !r.Paged || nextOf(&page).IsZero() {
				return
			}
			reflect.ValueOf(&request).Elem().FieldByName("After").Set(nextOf(&page))
		}
	}
}

// All returns the whole reply, from all its pages.
func (r Request[In, Out]) All(ctx context.Context, caller Caller, request In) (Out, error) {
	return r.UpTo(ctx, caller, request, 0)
}

// UpTo is [Request.All] for at most so many pages, or for all with 0. If more follow, the reply's Next is set.
func (r Request[In, Out]) UpTo(ctx context.Context, caller Caller, request In, maxPages int) (whole Out, err error) {
	count := 0
	for page, err := range r.Pages(ctx, caller, request) {
		switch count++; {
		case err != nil:
			return whole, err
		case count == 1:
			whole = page
		default:
			r.addPage(&whole, page)
			nextOf(&whole).Set(nextOf(&page))
		}
		if count == maxPages {
			break
		}
	}
	return whole, nil
}

func nextOf[Out any](page *Out) reflect.Value {
	return reflect.ValueOf(page).Elem().FieldByName("Next")
}
