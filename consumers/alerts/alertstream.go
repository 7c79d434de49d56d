package alerts

import (
	"context"
	"encoding/json"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/feed"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/subjects"
)

const (
	// The NATS subject of a change ends in one of these. Only those that end in pagedToken go to on-call.
	pagedToken, heldToken = "paged", "held"

	// callTimeout bounds one request to NATS.
	callTimeout = 3 * time.Second
)

func streamConfig(replicas int) jetstream.StreamConfig {
	return streams.Alerts.With(jetstream.StreamConfig{
		Description: "Weir: alerts as they fire and resolve", Subjects: []string{subjects.AlertPrefix + ">"},
		MaxAge: 30 * 24 * time.Hour, Replicas: replicas,
	})
}

// alertStream is a leader's access to the stream of alerts. That stream has a message for each time
// that an alert fired or resolved, and is the only stored record of what is firing.
//
// It guarantees that a leader publishes only if it has read everything that is in the stream. So if
// two leaders decide to fire the same alert, the second is refused, reads the first one's message,
// and has nothing left to publish.
type alertStream struct {
	feed feed.Feed
	// position is that of the last message that was read. Our own publishes move lastSequence but not
	// position, so they are read again when we next catch up.
	position feed.Position
	// upToDate says that, as far as we know, lastSequence is the sequence of the stream's last message.
	upToDate     bool
	lastSequence uint64
	// heldBytesUntilTrim is how many more bytes of held alerts may be published before trimHeld is due.
	heldBytesUntilTrim int64
}

// catchUpIfStale passes each unread message to record. It reads only at the start and after a publish has
// failed. At other times, a message from another leader shows itself by making the next publish fail.
func (s *alertStream) catchUpIfStale(ctx context.Context, record func(admin.Alert)) (err error) {
	if s.upToDate {
		return nil
	}
	s.lastSequence, err = s.feed.CatchUp(ctx, &s.position, func(_ context.Context, batch []feed.Message) error {
		for _, msg := range batch {
			var alert admin.Alert
			if json.Unmarshal(msg.Data(), &alert) == nil {
				record(alert)
			}
		}
		return nil
	})
	s.upToDate = err == nil
	return err
}

// publish stores one change of an alert, unless the stream has a message that we have not read.
// After an error the change may or may not be stored, and catchUpIfStale finds out which.
func (s *alertStream) publish(ctx context.Context, alert admin.Alert) error {
	data, _ := json.Marshal(alert) // Plain fields always encode.
	lastToken := pagedToken
	if alert.Held != "" {
		lastToken = heldToken
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	ack, err := s.feed.JS.Publish(ctx, subjects.AlertPrefix+alert.Name+"."+lastToken, data,
		jetstream.WithExpectLastSequence(s.lastSequence), jetstream.WithRetryAttempts(0))
	if err != nil {
		s.upToDate = false
		return err
	}
	s.lastSequence = ack.Sequence
	if alert.Held != "" {
		s.heldBytesUntilTrim -= int64(len(data))
	}
	if s.heldBytesUntilTrim < 0 {
		if err := s.trimHeld(ctx); err != nil {
			s.feed.Logger.Warn("old held alerts could not be deleted, so a long storm may push out pages that wait", zap.Error(err))
		}
	}
	return nil
}

// trimHeld deletes the older half of the held alerts once the stream is half full. A full stream
// would drop its oldest messages of any kind, and those may be pages that wait for a failing target.
// If a held alert that is still firing is deleted, the next leader fires it again.
func (s *alertStream) trimHeld(ctx context.Context) error {
	const looksPerFill = 16 // The stream cannot grow from half full to full between two looks.
	s.heldBytesUntilTrim = s.feed.Stream.MaxBytes / looksPerFill
	stream, err := s.feed.JS.Stream(ctx, streams.Alerts.Name)
	if err != nil {
		return err
	}
	state, maxBytes := stream.CachedInfo().State, stream.CachedInfo().Config.MaxBytes
	if maxBytes <= 0 {
		return nil // An operator has lifted the bound.
	}
	s.heldBytesUntilTrim = maxBytes / looksPerFill
	if state.Bytes < uint64(maxBytes/2) {
		return nil
	}
	return stream.Purge(ctx, jetstream.WithPurgeSubject(subjects.AlertPrefix+"*."+heldToken), jetstream.WithPurgeSequence(state.LastSeq-state.Msgs/2))
}
