package rpc

import (
	"context"
	"encoding/json"
	"errors"

	"github.com/nats-io/nats.go"
)

// Gather sends an empty request that every replica answers, and collects the replies until ctx ends.
// It returns at once, with none, if nobody is subscribed.
func Gather[Out any](ctx context.Context, nc *nats.Conn, subject string) ([]Out, error) {
	inbox, err := nc.SubscribeSync(nc.NewInbox())
	if err != nil {
		return nil, err
	}
	defer inbox.Unsubscribe() //nolint:errcheck // It fails only on a closed connection.
	if err := nc.PublishRequest(subject, inbox.Subject, nil); err != nil {
		return nil, err
	}
	replies := []Out{}
	for {
		msg, err := inbox.NextMsgWithContext(ctx)
		if ctx.Err() != nil || errors.Is(err, nats.ErrNoResponders) {
			return replies, nil
		}
		if err != nil {
			return nil, err
		}
		var reply Out
		if err := json.Unmarshal(msg.Data, &reply); err != nil {
			return nil, err
		}
		replies = append(replies, reply)
	}
}
