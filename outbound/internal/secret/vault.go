package secret

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	prefix         = rpc.InternalPrefix + "webhook.secret."
	rotatedSubject = rpc.InternalPrefix + "webhook.rotated"
	// cacheLife is how long a worker that missed the news of a rotation signs as before.
	cacheLife = 30 * time.Second
	maxCached = 100_000
)

var secretStream = jetstream.StreamConfig{
	Name: "WEIR_WEBHOOK_SECRETS", Description: "Weir: each tenant's signing secret",
	Subjects: []string{prefix + "*"}, MaxMsgsPerSubject: 1, Discard: jetstream.DiscardNew, MaxBytes: 256 << 20,
}

// Vault holds every tenant's [Keys].
type Vault struct {
	nc     *nats.Conn
	stream *store.Stream

	mu    sync.Mutex
	cache map[string]cached
	// rotations counts the news received, so that a read which overlapped some is not cached.
	rotations uint64
}

type cached struct {
	keys       Keys
	read       time.Time
	reconnects uint64
}

// Open creates the stream of secrets if it is missing.
func Open(ctx context.Context, client *store.Client) (*Vault, error) {
	stream, err := client.Open(ctx, secretStream)
	return &Vault{nc: client.NATS, stream: stream, cache: map[string]cached{}}, err
}

// Watch makes any worker's rotation take effect here at once.
func (v *Vault) Watch() (stop func(), err error) {
	return store.Listen(v.nc, rotatedSubject, func(tenant []byte) { v.forget(string(tenant)) })
}

func (v *Vault) forget(tenant string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.cache, tenant)
	v.rotations++
}

// Cached is [Vault.Read] for every send.
func (v *Vault) Cached(ctx context.Context, tenant string) (Keys, error) {
	reconnects := v.nc.Stats().Reconnects
	v.mu.Lock()
	held, rotations := v.cache[tenant], v.rotations
	v.mu.Unlock()
	if time.Since(held.read) < cacheLife && held.reconnects == reconnects {
		return held.keys, nil
	}
	keys, err := v.Read(ctx, tenant)
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(v.cache) >= maxCached {
		clear(v.cache)
	}
	if err == nil && rotations == v.rotations {
		v.cache[tenant] = cached{keys, time.Now(), reconnects}
	}
	return keys, err
}

// Read returns the tenant's keys, making them on first use.
func (v *Vault) Read(ctx context.Context, tenant string) (Keys, error) {
	return v.update(ctx, tenant, func(keys Keys) (Keys, bool) {
		if keys.Current != nil {
			return keys, false
		}
		return Keys{Current: Random()}, true
	})
}

// Rotate replaces the tenant's secret. The old one also signs until the grace is over.
func (v *Vault) Rotate(ctx context.Context, tenant string, next Key, now time.Time, grace time.Duration) (Keys, error) {
	keys, err := v.update(ctx, tenant, func(keys Keys) (Keys, bool) { return keys.rotated(next, now, grace), true })
	v.forget(tenant)
	_ = v.nc.Publish(rotatedSubject, []byte(tenant)) // If this is lost, the caches run out.
	return keys, err
}

// update starts again whenever another worker wrote first.
func (v *Vault) update(ctx context.Context, tenant string, change func(Keys) (next Keys, changed bool)) (Keys, error) {
	subject := prefix + subjects.Escape(tenant)
	for {
		var (
			keys     Keys
			revision uint64
		)
		msg, err := v.stream.Last(ctx, subject)
		if err == nil {
			revision = msg.Sequence
			keys, _, err = store.Decode[Keys](msg.Data)
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return keys, err
		}
		keys, changed := change(keys)
		if !changed {
			return keys, nil
		}
		if _, err := v.stream.Swap(ctx, subject, store.Encode(keys, nil), revision); !store.Conflict(err) {
			return keys, err
		}
	}
}
