package secret

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/secretkey"
	"github.com/weir/weir/outbound/internal/shard"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	prefix = rpc.InternalPrefix + "webhook.secret."
	// rotatedPrefix and a worker's id make the subject on which it is told the tenant of a rotation.
	rotatedPrefix = rpc.InternalPrefix + "webhook.rotated."
	// cacheTTL is how long a worker that missed the announcement of a rotation goes on signing with the old keys.
	cacheTTL  = 30 * time.Second
	maxCached = 100_000
)

var secretStream = streams.WebhookSecrets.With(jetstream.StreamConfig{
	Description: "Weir: each tenant's signing secret",
	Subjects:    []string{prefix + "*"}, MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew,
})

// Store holds every tenant's [Keys].
type Store struct {
	client  *store.Client
	stream  *store.Stream
	keyring secretkey.Keyring

	mu    sync.Mutex
	cache map[string]cacheEntry
	// rotations counts the rotations that this worker has heard of. Keys that were read while it changed may be
	// out of date, and are not cached.
	rotations uint64
}

type cacheEntry struct {
	keys       Keys
	readAt     time.Time
	reconnects uint64
}

// Open creates the stream of secrets if it is missing.
func Open(ctx context.Context, client *store.Client, keyring secretkey.Keyring) (*Store, error) {
	stream, err := client.Open(ctx, secretStream)
	return &Store{client: client, stream: stream, keyring: keyring, cache: map[string]cacheEntry{}}, err
}

// Watch makes another worker's rotation take effect here.
func (s *Store) Watch() (stop func(), err error) {
	sub, err := rpc.Handle(s.client.NATS, rotatedPrefix+shard.WorkerID(s.client), func(_ context.Context, tenant string) (struct{}, error) {
		s.forget(tenant)
		return struct{}{}, nil
	})
	return func() { _ = sub.Unsubscribe() }, err // It fails only on a closed connection.
}

// Announce returns once every worker has dropped the keys that it had cached for a tenant.
func (s *Store) Announce(ctx context.Context, tenant string) error {
	workers, err := shard.Workers(ctx, s.client)
	if err != nil {
		return admin.Unconfirmed("the workers that must confirm it cannot be listed", err)
	}
	return admin.Confirm(ctx, s.client.NATS, rotatedPrefix, tenant, workers)
}

func (s *Store) forget(tenant string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.cache, tenant)
	s.rotations++
}

// Cached is [Store.Read] with a cache, for use before every attempt. A reconnection ends the cache's validity,
// since an announcement may have been missed.
func (s *Store) Cached(ctx context.Context, tenant string) (Keys, error) {
	reconnects := s.client.NATS.Stats().Reconnects
	s.mu.Lock()
	entry, rotations := s.cache[tenant], s.rotations
	s.mu.Unlock()
	if time.Since(entry.readAt) < cacheTTL && entry.reconnects == reconnects {
		return entry.keys, nil
	}
	keys, err := s.Read(ctx, tenant)
	s.mu.Lock()
	defer s.mu.Unlock()
	// A full cache drops one tenant at random. Emptying it would make every bucket read at once.
	for other := range s.cache {
		if len(s.cache) < maxCached {
			break
		}
		delete(s.cache, other)
	}
	if err == nil && rotations == s.rotations {
		s.cache[tenant] = cacheEntry{keys, time.Now(), reconnects}
	}
	return keys, err
}

// Read returns the tenant's keys, making them on first use.
func (s *Store) Read(ctx context.Context, tenant string) (Keys, error) {
	return s.update(ctx, tenant, func(keys Keys) (Keys, bool) {
		if keys.Current != nil {
			return keys, false
		}
		return Keys{Current: Random()}, true
	})
}

// Rotate replaces the tenant's secret. The old one also signs until the grace is over. Other workers
// follow after [Store.Announce].
func (s *Store) Rotate(ctx context.Context, tenant string, next Key, now time.Time, grace time.Duration) (Keys, error) {
	keys, err := s.update(ctx, tenant, func(keys Keys) (Keys, bool) { return keys.rotated(next, now, grace), true })
	s.forget(tenant)
	return keys, err
}

// update reads the tenant's keys, changes them and stores them. It starts again if another worker wrote in
// between.
func (s *Store) update(ctx context.Context, tenant string, change func(Keys) (next Keys, changed bool)) (Keys, error) {
	subject := prefix + subjects.Escape(tenant)
	for {
		keys, revision, err := s.readStored(ctx, subject)
		if err != nil {
			return keys, err
		}
		keys, changed := change(keys)
		if !changed {
			return keys, nil
		}
		_, err = s.stream.Replace(ctx, subject, s.encode(subject, keys), revision)
		if !streams.IsWriteConflict(err) {
			return keys, err
		}
	}
}

// readStored returns a subject's keys and their revision, or neither if it has none. A worker with the wrong
// key gets an error even then, so that it makes no secret which the other workers could not read.
func (s *Store) readStored(ctx context.Context, subject string) (keys Keys, revision uint64, err error) {
	msg, err := s.stream.Last(ctx, subject)
	if errors.Is(err, store.ErrNotFound) {
		return keys, 0, s.CheckKey(ctx)
	} else if err != nil {
		return keys, 0, err
	}
	keys, _, err = s.decode(subject, msg.Data)
	return keys, msg.Sequence, err
}
