package meter

import (
	"cmp"
	"context"
	"crypto/rand"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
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
	js       jetstream.JetStream
	table    *table
	maxBytes int
	sender   string
	sealed   chan struct{}
	warnings rate.Sometimes
	// journalExists is false until the stream has been opened, and again after a failure.
	journalExists bool

	// sealing is held while batches are made, which keeps their numbers in order.
	sealing    sync.Mutex
	lastNumber int64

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
}

func newOutbox(js jetstream.JetStream, cfg *Config, t *table, maxBytes int) *outbox {
	return &outbox{
		Config: cfg, js: js, table: t, maxBytes: maxBytes, sender: rand.Text(),
		sealed: make(chan struct{}, 1), warnings: rate.Sometimes{Interval: time.Minute},
	}
}

func (o *outbox) size() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.bytes
}

// unpublishedFor is the age of the oldest use that would be lost if the process died now.
func (o *outbox) unpublishedFor() time.Duration {
	o.sealing.Lock()
	defer o.sealing.Unlock()
	oldest := o.table.oldest()
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.waiting) > 0 {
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
// adds up in the table, and an outage of any length takes no more memory.
func (o *outbox) sealIfDue() {
	if tenant, crowded := o.table.crowding(); crowded {
		o.Heartbeat.ReportFull(role.Full{
			What: "usage/buffer", Holder: role.TenantHolder(tenant),
			Effect: `The use of new callers is recorded together, as "others".`,
		})
	}
	records, waiting := o.table.length(), o.size()
	if records > 0 && (waiting == 0 || (waiting < o.maxBytes && records >= o.table.bounds.sealAt)) {
		o.seal()
	}
}

func (o *outbox) seal() {
	o.sealing.Lock()
	defer o.sealing.Unlock()
	batchBytes := maxBatchBytes
	if maxPayload := int(o.NATS.MaxPayload()); maxPayload > 0 {
		batchBytes = min(batchBytes, maxPayload/2)
	}
	byPlace, size := map[metering.Place][]byte{}, 0
	now := time.Now()
	oldest := cmp.Or(o.table.oldest(), now)
	records := o.table.take()
	for i, record := range records {
		place := metering.Place{Day: record.Day, Shard: record.Shard()}
		before := len(byPlace[place])
		byPlace[place] = metering.AppendRecord(byPlace[place], record)
		size += len(byPlace[place]) - before
		if size >= batchBytes || i == len(records)-1 {
			o.enqueue(byPlace, oldest)
			byPlace, size = map[metering.Place][]byte{}, 0
		}
	}
}

func (o *outbox) enqueue(byPlace map[metering.Place][]byte, oldest time.Time) {
	o.lastNumber++
	batch := metering.Batch{Sender: o.sender, Number: o.lastNumber, Records: map[metering.Place]metering.Records{}}
	for place, records := range byPlace {
		batch.Records[place] = metering.Records(records)
	}
	message := append([]byte(nil), batch.Encode()...) // The copy has no spare capacity, which would go uncounted.
	o.mu.Lock()
	o.waiting, o.bytes = append(o.waiting, sealedBatch{message, oldest}), o.bytes+len(message)
	o.mu.Unlock()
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
	o.seal()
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
		started := time.Now()
		err := publishRetries.Do(ctx, func() error { return o.publish(ctx, waiting[0].message) }, func(err error) { o.noteFailure(err, started) })
		if err != nil {
			return err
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
	if o.NATS.IsClosed() {
		return retry.Permanent(nats.ErrConnectionClosed)
	}
	if !o.NATS.IsConnected() {
		return nats.ErrConnectionReconnecting // Otherwise each attempt would be kept in the library's buffer, which replies need.
	}
	if !o.journalExists {
		if _, err := streams.Ensure(ctx, o.js, metering.Journal(o.Replicas)); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, publishTimeout)
	defer cancel()
	_, err := o.js.Publish(ctx, metering.JournalSubject, message)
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
			Effect: "JetStream is not storing metered use. It waits in memory, and is lost if the process stops. Check that the role usage runs.",
		})
	}
}
