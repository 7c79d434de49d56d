package alerts

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/streams"
)

const (
	bucketName = "weir_alerts"
	leaderKey  = "v1.leader"

	renewInterval = time.Second
	// leaseLapse is how long a lease must stand unrenewed before another process takes it.
	leaseLapse = 4 * time.Second
)

func openBucket(ctx context.Context, js jetstream.JetStream, replicas int) (jetstream.KeyValue, error) {
	return streams.EnsureBucket(ctx, js, jetstream.KeyValueConfig{
		Bucket: bucketName, Description: "Weir: which alerts process leads, and silences", Replicas: replicas,
	})
}

// lease picks the one process that counts events, to spare the others the work. It compares no
// clocks, and a leader cut off from NATS keeps its counts until it sees a successor: the ledger,
// not the lease, is what prevents a second page.
type lease struct {
	js       jetstream.JetStream
	replicas int
	holder   string

	bucket   jetstream.KeyValue // nil after a failure
	held     bool
	revision uint64    // the last one written or seen
	seen     time.Time // when another's revision was first seen
}

// contend renews or tries to take the lease. After an error, held is as it was.
func (l *lease) contend(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if l.bucket == nil {
		l.bucket, err = openBucket(ctx, l.js, l.replicas)
	}
	if err == nil {
		err = l.claim(ctx)
	}
	if errors.Is(err, jetstream.ErrKeyExists) {
		return nil // Another process wrote first. The next turn will see who.
	}
	if err != nil {
		l.bucket, l.seen = nil, time.Time{} // The holder may have been unable to renew as well.
	}
	return err
}

func (l *lease) claim(ctx context.Context) error {
	if l.held {
		if err := l.took(l.bucket.Update(ctx, leaderKey, []byte(l.holder), l.revision)); !errors.Is(err, jetstream.ErrKeyExists) {
			return err
		}
	}
	entry, err := l.bucket.Get(ctx, leaderKey)
	if errors.Is(err, jetstream.ErrKeyNotFound) {
		return l.took(l.bucket.Create(ctx, leaderKey, []byte(l.holder)))
	} else if err != nil {
		return err
	}
	if string(entry.Value()) != l.holder {
		if l.held || l.seen.IsZero() || entry.Revision() != l.revision {
			l.held, l.revision, l.seen = false, entry.Revision(), time.Now()
		}
		if time.Since(l.seen) < leaseLapse {
			return nil
		}
	}
	return l.took(l.bucket.Update(ctx, leaderKey, []byte(l.holder), entry.Revision()))
}

func (l *lease) took(revision uint64, err error) error {
	if err == nil {
		l.held, l.revision = true, revision
	}
	return err
}

// release lets another process lead at once.
func (l *lease) release() {
	if !l.held || l.bucket == nil || !l.js.Conn().IsConnected() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = l.bucket.Delete(ctx, leaderKey, jetstream.LastRevision(l.revision)) // Otherwise it lapses.
}
