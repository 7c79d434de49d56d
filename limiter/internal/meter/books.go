package meter

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/limiter/internal/store"
)

// maxBookBytes bounds what a replica keeps in the store while JetStream is away. Past that, use waits only
// in the replica's memory, so that an outage of NATS cannot fill Redis.
const maxBookBytes = 64 << 20

const (
	ownerBytes = 10
	// ownerPrefix and an owner make the subject on which it says whether it will still publish a book.
	ownerPrefix = rpc.InternalPrefix + "peer.books."
)

// books is this replica's [store.Bookkeeper]. It has no books if the store is in memory.
type books struct {
	shared store.Shared
	// owner begins the name of each book, so that another replica can ask about it.
	owner       string
	byPartition []*book
	// bytes is how much of the store the unpublished pages take.
	bytes atomic.Int64
	// adopting is held while the pages of abandoned books are published.
	adopting sync.Mutex
	newTable func() *table
}

// book is the series of pages in one partition.
type book struct {
	*books
	partition int
	// trimDue is signalled when a page has been published.
	trimDue chan struct{}

	mu sync.Mutex
	// name changes when another replica closes the book, and after each of the partition's outages.
	name       string
	outages    int64
	lastNumber int64
	// pages are not sealed yet. The last is the present one, unless it is in a closed book.
	pages []*page
	// turned are earlier pages, of which the first is held.
	turned []*page
	// held has the book's names under which the store may hold pages.
	held map[string]heldPages
}

// heldPages has the number of the last page that was begun, and of the last that JetStream has.
type heldPages struct{ begun, published int64 }

type page struct {
	of      *book
	book    string
	number  int64
	table   *table
	writers sync.WaitGroup
	bytes   atomic.Int64
	// holds counts the calls that the store has left in doubt.
	holds atomic.Int32
}

// newBooks gives the pages tables like the meter's own, which divide its space as the pipeline's queues do.
func newBooks(shared store.Shared, like *table) *books {
	partitions, bounds := like.engine.Store.Partitions(), like.bounds
	divisor := min(partitions, 8)
	bounds = tableBounds{sealAt: bounds.sealAt / divisor, mostForOne: bounds.mostForOne / divisor, capacity: bounds.capacity / divisor}
	all := &books{shared: shared, owner: rand.Text()[:ownerBytes], newTable: func() *table { return newTable(like.engine, bounds, like.large) }}
	if shared == nil {
		return all
	}
	for i := range partitions {
		all.byPartition = append(all.byPartition, &book{
			books: all, partition: i, name: all.newName(), held: map[string]heldPages{}, trimDue: make(chan struct{}, 1),
		})
	}
	shared.KeepBooks(all)
	return all
}

func (all *books) newName() string { return all.owner + rand.Text()[len(all.owner):] }

// Open implements [store.Bookkeeper].
func (all *books) Open(partition int, outages int64) store.Page {
	b := all.byPartition[partition]
	b.mu.Lock()
	defer b.mu.Unlock()
	// After an outage the store may be another server, which lacks the book's earlier use. Were the book to go on there
	// and be adopted, the history would take this replica's complete pages for repeats of the adopted ones.
	if outages > b.outages {
		b.outages, b.name = outages, all.newName()
	}
	if len(b.pages) == 0 || b.pages[len(b.pages)-1].book != b.name {
		b.lastNumber++
		b.pages = append(b.pages, &page{of: b, book: b.name, number: b.lastNumber, table: all.newTable()})
		b.held[b.name] = heldPages{begun: b.lastNumber, published: b.held[b.name].published}
	}
	present := b.pages[len(b.pages)-1]
	present.writers.Add(1)
	return present
}

// Name implements [store.Page].
func (p *page) Name() (book string, number int64) {
	if p.of.bytes.Load() > maxBookBytes {
		return "", p.number
	}
	return p.book, p.number
}

// Done implements [store.Page].
func (p *page) Done(uses []store.Use, bytes int, err error) {
	defer p.writers.Done()
	p.table.addUse(uses, false)
	p.bytes.Add(int64(bytes))
	p.of.bytes.Add(int64(bytes))
	if b := p.of; errors.Is(err, store.ErrBookClosed) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.name == p.book {
			b.name = b.newName()
		}
	}
}

// Hold implements [store.Page].
func (p *page) Hold() { p.holds.Add(1) }

// Release implements [store.Page].
func (p *page) Release(uses []store.Use) {
	p.table.addUse(uses, false)
	p.holds.Add(-1)
}

func (all *books) tables() (tables []*table) {
	for _, b := range all.byPartition {
		b.mu.Lock()
		for _, p := range slices.Concat(b.turned, b.pages) {
			tables = append(tables, p.table)
		}
		b.mu.Unlock()
	}
	return tables
}

// turn returns the pages so far, once every call that writes on them has ended. Unless it is to give up on
// them, it keeps back a page that is held, and those after it. Only one turn runs at a time.
func (b *book) turn(giveUp bool) []*page {
	b.mu.Lock()
	b.turned, b.pages = append(b.turned, b.pages...), nil
	pages := b.turned
	b.mu.Unlock()
	for i, p := range pages {
		if p.writers.Wait(); p.holds.Load() > 0 && !giveUp {
			pages = pages[:i]
			break
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.turned = slices.Clone(b.turned[len(pages):])
	return pages
}

func (b *book) notePublished(p *page) {
	b.bytes.Add(-p.bytes.Load())
	b.mu.Lock()
	defer b.mu.Unlock()
	b.held[p.book] = heldPages{begun: b.held[p.book].begun, published: p.number}
	signal(b.trimDue)
}

// keepTrimming also trims when nothing has been published, since that shows the book's owner to be alive.
func (b *book) keepTrimming(ctx context.Context, interval time.Duration) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.trimDue:
		case <-time.After(interval):
		}
		b.trim(ctx)
	}
}

// trim has the store forget the published pages. Those that it keeps are at worst published again.
func (b *book) trim(ctx context.Context) {
	b.mu.Lock()
	held := maps.Clone(b.held)
	b.mu.Unlock()
	for name, pages := range held {
		err := b.shared.Forget(ctx, b.partition, name, pages.published)
		b.mu.Lock()
		if err == nil && b.held[name].begun == pages.published {
			delete(b.held, name)
		}
		b.mu.Unlock()
	}
}

func (b *book) isOwn(name string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, held := b.held[name]
	return held
}

func (all *books) holds(_ context.Context, name string) (bool, error) {
	return slices.ContainsFunc(all.byPartition, func(b *book) bool { return b.isOwn(name) }), nil
}

// ownerMayPublish asks the owner of a book that looks abandoned, since it may only be slow to find a new primary. The
// copy there can lack the end of a page, and the history would take the owner's whole one for a repeat of that.
func (m *Meter) ownerMayPublish(ctx context.Context, name string) bool {
	if !m.NATS.IsConnected() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, m.Pace.Interval)
	defer cancel()
	holds, _ := rpc.Call[bool](ctx, m.NATS, ownerPrefix+name[:min(len(name), ownerBytes)], name) // No answer is a no.
	return holds
}

// keepAdopting looks for abandoned books even if no rule is metered, since one may have been.
func (m *Meter) keepAdopting(ctx context.Context) {
	warnings := rate.Sometimes{Interval: time.Minute}
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, m.Pace.Interval) {
		for _, b := range m.books.byPartition {
			if err := m.adopt(ctx, b); err != nil && ctx.Err() == nil {
				warnings.Do(func() { m.Logger.Warn("cannot publish the use that another limiter left in Redis", zap.Error(err)) })
			}
		}
	}
}

// adopt publishes the pages of the abandoned books in b's partition, each book's in order.
func (m *Meter) adopt(ctx context.Context, b *book) (failures error) {
	b.adopting.Lock()
	defer b.adopting.Unlock()
	names, _ := b.shared.CloseAbandoned(ctx, b.partition, m.Pace.Settling) // The store reports its own failures.
	for _, name := range slices.DeleteFunc(names, b.isOwn) {
		if !m.ownerMayPublish(ctx, name) {
			failures = errors.Join(failures, m.adoptBook(ctx, b, name))
		}
	}
	return failures
}

func (m *Meter) adoptBook(ctx context.Context, b *book, name string) error {
	for {
		found := b.newTable()
		number, err := b.shared.ReadFirstPage(ctx, b.partition, name, func(uses []store.Use) { found.addUse(uses, false) })
		if err != nil {
			return err
		}
		stored := make(chan struct{})
		m.outbox.enqueue(name, number, found, func() { close(stored) })
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-stored:
		}
		if err := b.shared.Forget(ctx, b.partition, name, number); err != nil || number == 0 {
			return err
		}
	}
}
