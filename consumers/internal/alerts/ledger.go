package alerts

import (
	"context"
	"encoding/json"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/alertadmin"
	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/subjects"
)

const (
	streamName = "WEIR_ALERTS"
	// The last token of an alert's subject says whether on-call hears of it.
	pagedToken, heldToken = "paged", "held"

	callTimeout = 3 * time.Second
)

func stream(replicas int) jetstream.StreamConfig {
	return jetstream.StreamConfig{
		Name: streamName, Description: "Weir: alerts as they fire and resolve", Subjects: []string{subjects.AlertPrefix + ">"},
		MaxAge: 30 * 24 * time.Hour, MaxBytes: 64 << 20, Replicas: replicas,
	}
}

// ledger is the alert stream, which is also the record of what is firing. An alert is published
// only on top of everything that the publisher has read, so not even two leaders can page twice.
type ledger struct {
	feed     feed.Feed
	position feed.Position
	// last is the stream's last sequence. It is known only while current is set.
	last    uint64
	current bool
}

// catchUp reads what was published since the last call, if anyone else may have published.
func (l *ledger) catchUp(ctx context.Context, record func(alertadmin.Alert)) (err error) {
	if l.current {
		return nil
	}
	l.last, err = l.feed.CatchUp(ctx, &l.position, func(_ context.Context, batch []feed.Message) error {
		for _, msg := range batch {
			var alert alertadmin.Alert
			if json.Unmarshal(msg.Data(), &alert) == nil {
				record(alert)
			}
		}
		return nil
	})
	l.current = err == nil
	return err
}

func (l *ledger) publish(ctx context.Context, alert alertadmin.Alert) error {
	data, err := json.Marshal(alert)
	if err != nil {
		return err
	}
	audience := pagedToken
	if alert.Held != "" {
		audience = heldToken
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	ack, err := l.feed.JS.Publish(ctx, subjects.AlertPrefix+alert.Name+"."+audience, data,
		jetstream.WithExpectLastSequence(l.last), jetstream.WithRetryAttempts(0))
	if l.current = err == nil; l.current {
		l.last = ack.Sequence
	}
	return err
}
