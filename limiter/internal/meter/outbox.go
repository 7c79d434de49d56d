package meter

import (
	"cmp"
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// maxOutboxBytes of batches may wait for JetStream. That holds about two million records.
	maxOutboxBytes = 96 << 20
	// maxBatchBytes of records go in one batch, before they are compressed.
	maxBatchBytes  = 512 << 10
	publishTimeout = 3 * time.Second
	// outagePatience is how long publishing may fail before on-call is told.
	outagePatience = 30 * time.Second
)

var publishRetries = retry.Policy{First: 50 * time.Millisecond, Longest: 500 * time.Millisecond}

// outbox makes batches of the table, and holds them until JetStream has them.
//
// A batch never changes once it has its number, and is published only after the one before it was stored.
// The history can therefore tell a repeat by its number alone, however late it comes.
type outbox struct {
	*Config
	table    *table
	books    *books
	maxBytes int
	sender   string
	sealed   chan struct{}
	warnings rate.Sometimes
	// journalExists is false until the stream has been opened, and again after a failure.
	journalExists bool
	// These hold what was decided without the store: before it is billed, and after.
	doubtful    doubtfulTasks
	unconfirmed unconfirmed

	// sealing is held while batches are made, which keeps their numbers in order.
	sealing    sync.Mutex
	lastNumber int64
	// draining says that the replica is stopping, and cannot wait for the store to end its doubts.
	draining bool

	mu      sync.Mutex
	waiting []sealedBatch
	bytes   int
	// published counts the batches that JetStream has stored.
	published int
	// failedAt is when publishing last failed.
	failedAt time.Time
}

type sealedBatch struct {
	message []byte
	// oldest is when its oldest use was metered.
	oldest time.Time
	// stored, if set, is called once JetStream has this batch and all before it. The message may then be empty.
	stored func()
}

func newOutbox(cfg *Config, t *table, b *books, maxBytes int) *outbox {
	o := &outbox{
		Config: cfg, table: t, books: b, maxBytes: maxBytes, sender: rand.Text(),
		sealed: make(chan struct{}, 1), warnings: rate.Sometimes{Interval: time.Minute},
	}
	if cfg.Disk != nil {
		for _, message := range cfg.Disk.Bills() {
			o.waiting, o.bytes = append(o.waiting, sealedBatch{message: message, oldest: time.Now()}), o.bytes+len(message)
			signal(o.sealed)
		}
	}
	return o
}

func (o *outbox) size() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.bytes
}

// unpublishedFor is the age of the oldest use that JetStream does not have.
func (o *outbox) unpublishedFor() time.Duration {
	o.sealing.Lock()
	defer o.sealing.Unlock()
	oldest := o.doubtful.oldest()
	for _, t := range o.tables() {
		if first := t.oldest(); !first.IsZero() && (oldest.IsZero() || first.Before(oldest)) {
			oldest = first
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.waiting) > 0 && (oldest.IsZero() || o.waiting[0].oldest.Before(oldest)) {
		oldest = o.waiting[0].oldest
	}
	if oldest.IsZero() {
		return 0
	}
	return time.Since(oldest)
}

// failedSince says whether publishing has failed since a moment.
func (o *outbox) failedSince(moment time.Time) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.failedAt.After(moment)
}

// awaitPublished returns once JetStream has all that has been metered so far.
func (o *outbox) awaitPublished(ctx context.Context) error {
	if o.size() < o.maxBytes {
		o.seal()
	}
	progress := func() (published, sealed int) {
		o.mu.Lock()
		defer o.mu.Unlock()
		return o.published, o.published + len(o.waiting)
	}
	for published, wanted := progress(); published < wanted; published, _ = progress() {
		if err := retry.Sleep(ctx, o.Pace.Interval/10); err != nil {
			return err
		}
	}
	return nil
}

func (o *outbox) keepSealing(ctx context.Context) {
	tick := time.Tick(o.Pace.Interval)
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		case <-o.table.large:
		}
		o.sealIfDue()
	}
}

// sealIfDue leaves a small table alone while batches are waiting. Repeated use by the same callers then
// adds up in the table, and an outage of any length takes no more memory. A disk cannot wait,
// since it saves only what is sealed.
func (o *outbox) sealIfDue() {
	records, waiting := 0, o.size()
	for _, t := range o.tables() {
		records += t.length()
		if tenant, crowded := t.crowding(); crowded {
			o.Heartbeat.ReportFull(role.Full{
				What: "usage/buffer", Holder: role.TenantHolder(tenant),
				Effect: `The use of new callers is recorded together, as "others".`,
			})
		}
	}
	switch hasRoom := waiting < o.maxBytes; {
	case waiting == 0, hasRoom && records >= o.table.bounds.sealAt, hasRoom && o.Disk != nil:
		o.seal()
	case o.Disk != nil:
		o.sealing.Lock()
		defer o.sealing.Unlock()
		o.save()
	}
}

// tables lists all that have yet to be sealed.
func (o *outbox) tables() []*table { return append(o.books.tables(), o.table) }

func (o *outbox) seal() {
	o.sealing.Lock()
	defer o.sealing.Unlock()
	o.doubtful.bill(o.table, &o.unconfirmed, o.draining)
	for _, b := range o.books.byPartition {
		for _, page := range b.turn(o.draining) {
			o.enqueue(page.book, page.number, page.table, func() { b.notePublished(page) })
		}
	}
	if o.table.length() > 0 {
		o.lastNumber++
		o.enqueue(o.sender, o.lastNumber, o.table, nil)
	}
	o.save()
}

// save is called with o.sealing held.
func (o *outbox) save() {
	if o.Disk == nil {
		return
	}
	o.mu.Lock()
	bills := make([][]byte, len(o.waiting))
	for i, batch := range o.waiting {
		bills[i] = batch.message
	}
	o.mu.Unlock()
	o.Disk.Save(bills)
}

// awaitSaved returns once every batch that has been made has been offered to the disk.
func (o *outbox) awaitSaved() {
	if o.Disk != nil {
		o.sealing.Lock()
		defer o.sealing.Unlock()
	}
}

// enqueue empties a table into batches. stored may be nil.
func (o *outbox) enqueue(sender string, number int64, t *table, stored func()) {
	batchBytes := maxBatchBytes
	if maxPayload := int(o.NATS.MaxPayload()); maxPayload > 0 {
		batchBytes = min(batchBytes, maxPayload/2)
	}
	oldest := cmp.Or(t.oldest(), time.Now())
	messages := metering.EncodeBatches(sender, number, t.take(), batchBytes)
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, message := range messages {
		o.waiting, o.bytes = append(o.waiting, sealedBatch{message: message, oldest: oldest}), o.bytes+len(message)
	}
	if stored != nil {
		o.waiting = append(o.waiting, sealedBatch{oldest: oldest, stored: stored})
	}
	signal(o.sealed)
}

func (o *outbox) keepPublishing(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-o.sealed:
		}
		_ = o.publishAll(ctx) // It fails only when ctx ends, and then drain takes over.
	}
}

// drain publishes all that is left, once keepSealing and keepPublishing have returned.
func (o *outbox) drain(ctx context.Context) error {
	o.sealing.Lock()
	o.draining = true
	o.sealing.Unlock()
	o.seal()
	defer o.seal() // This takes what was published off the disk.
	return o.publishAll(ctx)
}

func (o *outbox) publishAll(ctx context.Context) error {
	for {
		o.mu.Lock()
		waiting := o.waiting
		o.mu.Unlock()
		if len(waiting) == 0 {
			return nil
		}
		o.awaitSaved()
		started := time.Now()
		err := publishRetries.Do(ctx, func() error { return o.publish(ctx, waiting[0].message) }, func(err error) { o.noteFailure(err, started) })
		if err != nil {
			return err
		}
		if stored := waiting[0].stored; stored != nil {
			stored()
		}
		o.mu.Lock()
		o.bytes -= len(o.waiting[0].message)
		o.waiting[0] = sealedBatch{}
		o.waiting = o.waiting[1:]
		o.published++
		o.mu.Unlock()
	}
}

func (o *outbox) publish(ctx context.Context, message []byte) error {
	if len(message) == 0 {
		return nil
	}
	if o.NATS.IsClosed() {
		return retry.Permanent(nats.ErrConnectionClosed)
	}
	if !o.NATS.IsConnected() {
		return nats.ErrConnectionReconnecting // Otherwise each attempt would be kept in the library's buffer, which replies need.
	}
	if !o.journalExists {
		if _, err := streams.Ensure(ctx, o.JS, metering.Journal(o.Replicas)); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	_, err := o.JS.Publish(ctx, metering.JournalSubject, message)
	o.journalExists = err == nil
	return err
}

func (o *outbox) noteFailure(err error, since time.Time) {
	o.mu.Lock()
	o.failedAt = time.Now()
	o.mu.Unlock()
	o.warnings.Do(func() { o.Logger.Warn("metered use is waiting for JetStream", zap.Error(err)) })
	if time.Since(since) > outagePatience {
		o.Heartbeat.ReportFull(role.Full{
			What:   "usage/journal",
			Effect: "JetStream is not storing metered use. It waits in memory and in Redis. Check that the role usage runs.",
		})
	}
}
