package queue

import (
	"context"
	"errors"
	"hash/maphash"
	"sync"
	"time"

	"github.com/weir/weir/outbound/internal/store"
)

// A search reads each of a tenant's stored webhooks, which for a long backlog takes more time than a request
// has. So the worker remembers the ids that it has read. The next search goes on from there, and once all are
// read, a search for an unknown id costs only the webhooks that are new.

const (
	// searchTime is how long one request reads. turnTimeout is how long it waits for another of the same tenant.
	searchTime, turnTimeout = 3 * time.Second, 500 * time.Millisecond
	// maxIndexed is how many ids a worker remembers in all, at 16 bytes each.
	maxIndexed = 2_000_000
	// A whole index with fewer than minIndexed ids is quickly made again, and is not kept. Others are kept for indexTTL.
	minIndexed = 100
	indexTTL   = 10 * time.Minute
)

var (
	errStillSearching = errors.New("the history does not have this id, and the tenant's backlog is still being searched for it; ask again")
	idSeed            = maphash.MakeSeed()
)

// index is where one tenant's webhooks were when a search read them.
type index struct {
	// turn holds an element while a search uses the index.
	turn    chan struct{}
	sources map[source][]indexed
	// counted is how many of its ids are in [indexes.total].
	counted int
	expiry  *time.Timer
}

// source is a stream of one queue. Its list in an index is in the order of the stream.
type source struct {
	state State
	queue string
}

type indexed struct{ idHash, seq uint64 }

// indexes has the index of each tenant whose webhooks were searched lately.
type indexes struct {
	mu       sync.Mutex
	byTenant map[string]*index
	total    int
}

func (x *indexes) of(tenant string) *index {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.byTenant == nil {
		x.byTenant = map[string]*index{}
	}
	if x.byTenant[tenant] == nil {
		fresh := &index{turn: make(chan struct{}, 1), sources: map[source][]indexed{}}
		fresh.expiry = time.AfterFunc(indexTTL, func() {
			x.mu.Lock()
			defer x.mu.Unlock()
			x.drop(tenant, fresh)
		})
		x.byTenant[tenant] = fresh
	}
	return x.byTenant[tenant]
}

// account is called after a search has used an index. Past maxIndexed, the largest index gives way.
func (x *indexes) account(tenant string, used *index, finished bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.byTenant[tenant] != used {
		return
	}
	x.total -= used.counted
	used.counted = 0
	for _, list := range used.sources {
		used.counted += len(list)
	}
	x.total += used.counted
	if finished && used.counted < minIndexed {
		x.drop(tenant, used)
	}
	if x.total > maxIndexed {
		x.drop(store.Largest(x.byTenant, func(its *index) int64 { return int64(its.counted) }))
	}
}

func (x *indexes) drop(tenant string, its *index) {
	if x.byTenant[tenant] == its {
		its.expiry.Stop()
		x.total -= its.counted
		delete(x.byTenant, tenant)
	}
}

// search returns the newest of the key's stored webhooks that has this id, or nil.
func (f *Finder) search(ctx context.Context, key Key, id string) (newest *Webhook, err error) {
	its := f.indexes.of(key.Tenant)
	select {
	case its.turn <- struct{}{}:
		defer func() { <-its.turn }()
	case <-time.After(turnTimeout):
		return nil, errStillSearching
	}
	defer func() { f.indexes.account(key.Tenant, its, !errors.Is(err, errStillSearching)) }()
	deadline, idHash := time.Now().Add(searchTime), maphash.String(idSeed, id)
	// The states are in the order in which a webhook passes through them, so one that moves meanwhile is still found.
	for _, state := range []State{Pending, Retrying, Dead, Delivered} {
		for _, name := range f.Queues.Names() {
			if key.Queue != "" && key.Queue != name {
				continue
			}
			from, inQueue := source{state, name}, Key{Queue: name, Tenant: key.Tenant}
			if its.sources[from], err = f.readOn(ctx, state, inQueue, its.sources[from], deadline); err != nil {
				return nil, err
			}
			for _, candidate := range its.sources[from] {
				if candidate.idHash != idHash {
					continue
				}
				hook, err := f.get(ctx, inQueue, id, Place{State: state.Public(), Seq: candidate.seq})
				if err != nil {
					return nil, err
				}
				if hook != nil && (newest == nil || !hook.Origin().Before(newest.Origin())) {
					newest = hook
				}
			}
		}
	}
	return newest, nil
}

// readOn adds to a list the webhooks that follow its last. It returns what it has even with an error.
func (f *Finder) readOn(ctx context.Context, state State, key Key, list []indexed, deadline time.Time) ([]indexed, error) {
	for time.Now().Before(deadline) {
		var after uint64
		if len(list) > 0 {
			after = list[len(list)-1].seq
		}
		hook, err := f.Queues.Next(ctx, state, key, after)
		if errors.Is(err, store.ErrNotFound) {
			return list, nil
		} else if err != nil && !errors.Is(err, store.ErrUnreadable) {
			return list, err
		}
		list = append(list, indexed{maphash.String(idSeed, hook.ID), hook.Seq})
	}
	return list, errStillSearching
}
