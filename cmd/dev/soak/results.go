package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/subjects"
)

// lastUser is the user of the check that MarkEnd sends.
const lastUser = "last"

// Backlogs lists the streams that still hold a webhook to deliver or a broadcast to fan out.
func (l *load) Backlogs(ctx context.Context) (problems []string) {
	for _, name := range []string{"WEIR_WEBHOOKS_webhooks", "WEIR_WEBHOOK_RETRIES", "WEIR_BROADCASTS"} {
		stream, err := l.stream(ctx, name)
		if err != nil {
			problems = append(problems, fmt.Sprintf("%s: %v", name, err))
		} else if left := stream.CachedInfo().State.Msgs; left > 0 {
			problems = append(problems, fmt.Sprintf("%s still holds %d messages", name, left))
		}
	}
	return problems
}

func (l *load) stream(ctx context.Context, name string) (jetstream.Stream, error) {
	js, err := jetstream.New(l.conns[0])
	if err != nil {
		return nil, err
	}
	return js.Stream(ctx, name)
}

// ReadNotifications puts the whole stream of notifications in the history.
func (l *load) ReadNotifications(ctx context.Context, h *history.History) (problems []string) {
	if err := l.readNotifications(ctx, h); err != nil {
		return []string{"read the notifications: " + err.Error()}
	}
	return nil
}

func (l *load) readNotifications(ctx context.Context, h *history.History) error {
	stream, err := l.stream(ctx, "WEIR_NOTIFICATIONS")
	if err != nil {
		return err
	}
	consumer, err := stream.OrderedConsumer(ctx, jetstream.OrderedConsumerConfig{})
	if err != nil {
		return err
	}
	messages, err := consumer.Messages()
	if err != nil {
		return err
	}
	defer messages.Stop()
	h.Notifications = nil
	for range stream.CachedInfo().State.Msgs {
		message, err := messages.Next(jetstream.NextMaxWait(5 * time.Second))
		if err != nil {
			return err
		}
		var notification subjects.Notification
		if err := json.Unmarshal(message.Data(), &notification); err != nil {
			return err
		}
		h.Notifications = append(h.Notifications, history.Notification{Broadcast: notification.Broadcast, Recipient: notification.Recipient})
	}
	return nil
}

// ReadCounters puts in the history what each user has used, under the rules that forget nothing.
func (l *load) ReadCounters(ctx context.Context, h *history.History) (problems []string) {
	h.Counters = nil
	read := map[string]bool{}
	for _, check := range h.Checks {
		rule := h.Rules[check.Rule]
		if read[check.User] || rule.Window > 0 {
			continue
		}
		read[check.User] = true
		peek := subjects.Check{Resource: check.Rule, User: check.User, Tenant: tenant, Detail: true}
		if rule.Unit != "" {
			peek.Units = map[string]int64{rule.Unit: 0}
		}
		decision, err := call[subjects.Decision](ctx, l, subjects.PeekSubject, peek)
		if err != nil || decision.Degraded {
			return []string{fmt.Sprintf("peek at %s: degraded %v, error %v", check.User, decision.Degraded, err)}
		}
		used := map[string]int64{}
		for _, gate := range decision.Gates {
			used[gate.Rule] = gate.Limit - gate.Remaining
		}
		h.Counters = append(h.Counters, history.Counter{Rule: check.Rule, User: check.User, Used: used[check.Rule], UsedInTwin: used[check.Rule+twinSuffix]})
	}
	return nil
}

// ReadUsage puts each user's metered total in the history.
func (l *load) ReadUsage(ctx context.Context, h *history.History) (problems []string) {
	request := admin.ReportRequest{From: h.Began.AddDate(0, 0, -1).Format(time.DateOnly), To: h.Began.AddDate(0, 0, 2).Format(time.DateOnly)}
	report, err := admin.ReportUsage.All(ctx, admin.Over(l.conns[0]), request)
	if err != nil {
		return []string{"read the report of use: " + err.Error()}
	}
	h.Usage = map[string]int64{}
	for _, row := range report.Rows {
		h.Usage[strings.TrimPrefix(row.Principal, "user:")] += row.Used
	}
	return nil
}

// MarkEnd has a check refused. An audit log that has its record has every event that was stored before it.
func (l *load) MarkEnd(ctx context.Context) (problems []string) {
	attempt := l.attempt(ctx, history.NATS, subjects.CheckSubject, subjects.Check{Resource: lastRule, User: lastUser})
	if attempt.Outcome != history.Limited {
		return []string{fmt.Sprintf("a check that a limit must refuse got %s: %s", attempt.Outcome, attempt.Detail)}
	}
	return nil
}
