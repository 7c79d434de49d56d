package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/internal/webhookadmin"
	"github.com/weir/weir/outbound/internal/field"
	"github.com/weir/weir/outbound/internal/inflow"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// scanTime is how long one request reads dead letters before it hands back a cursor.
	scanTime     = 2 * time.Second
	cursorFormat = "%d-%d"
)

// scan visits the selected dead letters until visit has had enough or time is up, and returns the
// cursor for the rest. It leaves out letters that died after the first page, so a replay ends even if
// the replayed die again.
func (d *desk) scan(ctx context.Context, key queue.Key, s webhookadmin.Selection, visit func(*queue.Message) (enough bool, err error)) (next string, err error) {
	var after, through uint64
	if s.After == "" {
		through, err = d.Queues.NewestDead(ctx, key)
	} else if _, err = fmt.Sscanf(s.After, cursorFormat, &after, &through); err != nil {
		err = badRequest("after: must be the next of an earlier reply")
	}
	for deadline, enough := time.Now().Add(scanTime), false; err == nil && after < through; {
		m, err := d.Queues.Next(ctx, queue.Dead, key, after)
		switch {
		case errors.Is(err, store.ErrNotFound) || (m != nil && m.Seq > through):
			return "", nil
		case errors.Is(err, store.ErrUnreadable):
		case err != nil:
			return "", err
		case enough || time.Now().After(deadline):
			return fmt.Sprintf(cursorFormat, m.Seq-1, through), nil
		case s.ID == "" || s.ID == m.ID:
			if enough, err = visit(m); err != nil {
				return "", err
			}
		}
		after = m.Seq
	}
	return "", err
}

func (d *desk) dead(ctx context.Context, r webhookadmin.DeadRequest) (reply webhookadmin.DeadLetters, err error) {
	key, keyErr := d.key(r.Filter)
	limit, limitErr := rows(r.Limit)
	if err := cmp.Or(keyErr, limitErr); err != nil {
		return reply, err
	}
	reply.Letters = []webhookadmin.DeadLetter{}
	reply.Next, err = d.scan(ctx, key, r.Selection, func(m *queue.Message) (bool, error) {
		reply.Letters = append(reply.Letters, webhookadmin.DeadLetter{
			ID: m.ID, Tenant: m.Tenant, Queue: m.Queue, Host: m.Host(), Accepted: m.Accepted, Died: m.Died,
			Reason: m.Reason, Attempts: m.Attempts, Error: m.Error, HTTPStatus: m.HTTPStatus,
		})
		return len(reply.Letters) == limit, nil
	})
	return reply, err
}

func (d *desk) replay(ctx context.Context, r webhookadmin.ReplayRequest) (reply webhookadmin.Replayed, err error) {
	key, err := d.key(r.Filter)
	if err := cmp.Or(err, field.ID(r.By).Bound("by"), field.ID(r.ID).Bound("id")); err != nil {
		return reply, err
	}
	if key == (queue.Key{}) && r.ID == "" && !r.All {
		return reply, badRequest("tenant, queue, id or all: one is required")
	}
	queues := d.Policy.Current().Outbound.Queues
	reply.Next, err = d.scan(ctx, key, r.Selection, func(m *queue.Message) (bool, error) {
		settings, known := queues[m.Queue]
		if !known {
			reply.Skipped++
			return false, nil
		}
		if err := d.Queues.Replay(ctx, settings, m, d.Now().UTC().Truncate(time.Millisecond)); err == nil {
			reply.Replayed++
		} else if inflow.Code(err) == subjects.QueueFull {
			reply.Skipped++
		} else {
			return false, err
		}
		return false, nil
	})
	if reply.Replayed > 0 {
		d.audit(webhookadmin.ReplaySubject, key, r.By, fmt.Sprintf("%d replayed", reply.Replayed))
	}
	return reply, err
}
