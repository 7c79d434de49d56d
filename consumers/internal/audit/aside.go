package audit

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/feed"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/streams"
)

// Events that cannot be parsed stay in NATS, since one may hold what the audit log must not.
const (
	asideStream   = "WEIR_SET_ASIDE"
	asideSubject  = rpc.InternalPrefix + "aside.v1"
	maxAsideBytes = 64 << 10
)

func (in *Intake) setAside(ctx context.Context, msg feed.Message, cause error) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	kept := &nats.Msg{Subject: asideSubject, Data: msg.Data()[:min(len(msg.Data()), maxAsideBytes)], Header: nats.Header{
		"Weir-Subject":        {msg.Subject()},
		"Weir-Error":          {cause.Error()},
		jetstream.MsgIDHeader: {fmt.Sprint(msg.Position.Sequence, "-", msg.Position.Stored.UnixNano())},
	}}
	_, err := in.events.JS.PublishMsg(ctx, kept, jetstream.WithRetryAttempts(0))
	if errors.Is(err, jetstream.ErrNoStreamResponse) {
		_, err = streams.Ensure(ctx, in.events.JS, jetstream.StreamConfig{
			Name: asideStream, Description: "Weir: events that could not be parsed", Subjects: []string{asideSubject},
			MaxAge: 30 * 24 * time.Hour, MaxBytes: 16 << 20, Replicas: in.events.Stream.Replicas,
		})
		if err == nil {
			_, err = in.events.JS.PublishMsg(ctx, kept)
		}
	}
	if err != nil {
		return fmt.Errorf("set an event aside: %w", err)
	}
	in.aside.Inc()
	in.log.Warn("an event cannot be parsed, and was set aside in "+asideStream, zap.Uint64("sequence", msg.Position.Sequence), zap.Error(cause))
	return nil
}
