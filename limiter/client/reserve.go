package client

import (
	"context"
	"maps"
	"slices"

	"github.com/nats-io/nuid"

	"github.com/weir/weir/internal/compact"
	"github.com/weir/weir/subjects"
)

// Usage is what a call really took. An amount that is left out stays as it was charged.
type Usage struct {
	Cost *int64
	// Units may name only units that were reserved. Reserving 0 is enough, and any tokens serve for every
	// kind of token and for [subjects.MicroUSD].
	Units map[string]int64
}

// Reservation is a check that can be settled.
type Reservation struct {
	Decision subjects.Decision

	client *Client
	// check is as it was sent, since Weir recognises it by all of its fields.
	check []byte
}

// Reserve is [Client.Check] for an estimate that is corrected afterwards. It gives the check an ID
// if it has none.
func (c *Client) Reserve(ctx context.Context, check subjects.Check) (*Reservation, error) {
	if check.ID == "" {
		check.ID = nuid.Next()
	}
	request := newPending(ctx)
	request.text = compact.AppendCheck(request.text, &check)
	reservation := &Reservation{client: c, check: slices.Clone(request.text)}
	if err := c.ask(request, &check, &reservation.Decision); err != nil {
		return nil, err
	}
	return reservation, nil
}

// Settle replaces what was charged by what was used, even past the limit. Only the first settlement
// counts, so it is safe to repeat after [ErrUnreachable]. After a refusal it does nothing.
//
// Work that was cancelled has still been done, so Settle goes ahead even if ctx has ended.
func (r *Reservation) Settle(ctx context.Context, used Usage) error {
	if !r.Decision.Allowed {
		return nil
	}
	request := newPending(context.WithoutCancel(ctx))
	request.text = compact.AppendSettlement(request.text, r.check, used.Cost, used.Units)
	replies, err := r.client.settlements.ask(request)
	if err == nil {
		err = replyError(replies[0])
	}
	// Weir does not know a check that it never counted, and then there is nothing to correct.
	uncounted := r.Decision.Degraded || r.Decision.Reset == 0
	if uncounted && hasCode(err, subjects.UnknownID) {
		return nil
	}
	return err
}

// withID gives a check an ID if it has none. It also copies the check's slice and maps, because Weir
// recognises a check by all of its fields, and the caller could change them before it is sent again.
func withID(check subjects.Check) subjects.Check {
	if check.ID == "" {
		check.ID = nuid.Next()
	}
	check.Scopes, check.Attrs, check.Units = slices.Clone(check.Scopes), maps.Clone(check.Attrs), maps.Clone(check.Units)
	return check
}
