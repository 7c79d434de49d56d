package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/outbound/internal/queue"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	// scanTime is how long one request reads dead letters or secrets before it hands back a cursor.
	scanTime = 2 * time.Second
	// maxPageResponseBytes ends a page early, so that it fits in a message even if JSON escapes every
	// byte of the receivers' responses as six.
	maxPageResponseBytes = 100 << 10
	// cursorFormat holds two sequence numbers: the last that has been visited, and the last to visit.
	cursorFormat = "%d-%d"
)

// scanDead visits the selected dead letters until visit has had enough or the time is up, and returns the cursor
// for the rest. It leaves out letters that died after the first page was asked for. Otherwise a replay would never
// end if the replayed webhooks kept dying again.
func (s *Service) scanDead(ctx context.Context, key queue.Key, selection admin.Selection, visit func(*queue.Webhook) (enough bool, err error)) (next string, err error) {
	key, through, err := s.Queues.LocateDead(ctx, key)
	if err != nil {
		return "", err
	}
	var after uint64
	if selection.After != "" {
		if _, err = fmt.Sscanf(selection.After, cursorFormat, &after, &through); err != nil {
			return "", rpc.BadRequest("after: must be the next of an earlier reply")
		}
	}
	deadline, enough := time.Now().Add(scanTime), false
	hook, err := s.nextDead(ctx, key, after, through)
	for hook != nil && err == nil {
		if enough || time.Now().After(deadline) {
			return fmt.Sprintf(cursorFormat, hook.Seq-1, through), nil
		}
		// The next letter is read before a visit can delete this one. NATS finds it at once by reading on from a
		// message that it still has, but looks at every tenant to find the first in a stream.
		visited := hook
		if hook, err = s.nextDead(ctx, key, visited.Seq, through); err == nil && (selection.ID == "" || selection.ID == visited.ID) {
			enough, err = visit(visited)
		}
	}
	return "", err
}

// nextDead returns the key's first readable dead letter between two sequence numbers, or nil.
func (s *Service) nextDead(ctx context.Context, key queue.Key, after, through uint64) (*queue.Webhook, error) {
	for after < through {
		hook, err := s.Queues.Next(ctx, queue.Dead, key, after)
		if errors.Is(err, store.ErrNotFound) || (hook != nil && hook.Seq > through) {
			break
		} else if !errors.Is(err, store.ErrUnreadable) {
			return hook, err
		}
		after = hook.Seq
	}
	return nil, nil
}

func (s *Service) dead(ctx context.Context, r admin.DeadRequest) (reply admin.DeadLetters, err error) {
	key, keyErr := s.parseFilter(r.Filter)
	limit, limitErr := parseLimit(r.Limit)
	if err := cmp.Or(keyErr, limitErr); err != nil {
		return reply, err
	}
	reply.Letters = []admin.DeadLetter{}
	responseBytes := 0
	reply.Next, err = s.scanDead(ctx, key, r.Selection, func(hook *queue.Webhook) (bool, error) {
		reply.Letters = append(reply.Letters, admin.DeadLetter{
			ID: hook.ID, Tenant: hook.Tenant, Queue: hook.Queue, Host: hook.Host(), Accepted: hook.Accepted, Died: hook.Died,
			Reason: hook.Reason, Attempts: hook.Attempts, Error: hook.Error, HTTPStatus: hook.HTTPStatus, Response: hook.Response,
		})
		responseBytes += len(hook.Response)
		return len(reply.Letters) == limit || responseBytes >= maxPageResponseBytes, nil
	})
	return reply, err
}

func (s *Service) replay(ctx context.Context, r admin.ReplayRequest) (reply admin.Replayed, err error) {
	key, err := s.parseFilter(r.Filter)
	if err := cmp.Or(err, rpc.ID(r.ID).Optional("id")); err != nil {
		return reply, err
	}
	if key == (queue.Key{}) && r.ID == "" && !r.All {
		return reply, rpc.BadRequest("tenant, queue, id or all: one is required")
	}
	queues := s.Policy.Current().Outbound.Queues
	reply.Next, err = s.scanDead(ctx, key, r.Selection, func(hook *queue.Webhook) (bool, error) {
		settings, known := queues[hook.Queue]
		if !known {
			reply.Skipped++
			return false, nil
		}
		switch err := s.Queues.Replay(ctx, settings, hook); {
		case err == nil:
			reply.Replayed++
		case rpc.ErrorCode(err) == subjects.QueueFull:
			reply.Skipped++
		default:
			return false, err
		}
		return false, nil
	})
	if reply.Replayed > 0 {
		s.audit(admin.ReplayDead.Subject, key, r.By, r.Reason, fmt.Sprintf("%d replayed", reply.Replayed))
	}
	return reply, err
}
