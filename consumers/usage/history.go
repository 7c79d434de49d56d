package usage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/metering"
)

// bounds are a parameter so that tests can reach them cheaply.
type bounds struct {
	// journalBytes of encoded records are read from the journal at a time.
	journalBytes int
	// blockBytes is the size of the largest block, and pageBytes that of the largest reply.
	blockBytes, pageBytes int
	// heldRecords are decoded and kept at a time to answer a request.
	heldRecords int
}

func boundsFor(maxPayload int64) bounds {
	const roomForHeaders = 4 << 10
	message := int(min(maxPayload, 1<<20)) - roomForHeaders
	return bounds{journalBytes: 64 << 20, blockBytes: message, pageBytes: message, heldRecords: 200_000}
}

// history reads and writes the two streams for one goroutine. Any number of processes may do so at once, with no leader: a
// block is replaced only if it is still the one that was read, and adding a batch again changes nothing.
type history struct {
	js              jetstream.JetStream
	journal, blocks jetstream.Stream
	bounds          bounds
	log             *zap.Logger
	// skipWarning is given once for each piece of work.
	skipWarning sync.Once
}

// fetchAll gets several messages at once. One that does not exist is nil.
func fetchAll(count int, get func(i int) (*jetstream.RawStreamMsg, error)) ([]*jetstream.RawStreamMsg, error) {
	messages, failures := make([]*jetstream.RawStreamMsg, count), make([]error, count)
	var fetches sync.WaitGroup
	for i := range count {
		fetches.Go(func() {
			message, err := get(i)
			if !errors.Is(err, jetstream.ErrMsgNotFound) {
				messages[i], failures[i] = message, err
			}
		})
	}
	fetches.Wait()
	return messages, errors.Join(failures...)
}

// storedBlock is a block as it was read. Its sequence is 0 if it does not exist yet.
type storedBlock struct {
	*metering.Block
	place    metering.Place
	sequence uint64
}

// eachBlock reads the blocks of the places, in order.
func (h *history) eachBlock(ctx context.Context, places []metering.Place, visit func(storedBlock) error) error {
	for some := range slices.Chunk(places, fetchedAtOnce) {
		messages, err := fetchAll(len(some), func(i int) (*jetstream.RawStreamMsg, error) {
			return h.blocks.GetLastMsgForSubject(ctx, some[i].Subject())
		})
		if err != nil {
			return fmt.Errorf("read the history: %w", err)
		}
		for i, message := range messages {
			block := storedBlock{Block: &metering.Block{LastBatch: map[string]int64{}}, place: some[i]}
			if message != nil {
				block.sequence = message.Sequence
				if block.Block, err = metering.DecodeBlock(message.Data); err != nil {
					return fmt.Errorf("%s %w", message.Subject, err)
				}
			}
			if err := visit(block); err != nil {
				return err
			}
		}
	}
	return nil
}

// takeNew returns the parts that the block does not hold yet, and notes them in its LastBatch.
func (b storedBlock) takeNew(parts []journalPart) (records []metering.Records) {
	for _, part := range parts {
		if part.number > b.LastBatch[part.sender] {
			b.LastBatch[part.sender] = part.number
			records = append(records, part.records)
		}
	}
	return records
}

// eachRecord decodes the block's records and then the further ones.
func (b storedBlock) eachRecord(further []metering.Records, visit func(*metering.Record)) error {
	for _, records := range append([]metering.Records{b.Records}, further...) {
		if err := records.Each(visit); err != nil {
			return fmt.Errorf("a part of %s %w", b.place.Subject(), err)
		}
	}
	return nil
}

// copyOf returns a record that shares no memory with one that is being decoded.
func copyOf(r *metering.Record) metering.Record {
	kept := *r
	for _, text := range []*string{
		&kept.Tenant, &kept.Principal, &kept.Detail, &kept.Rule, &kept.Unit, &kept.Counter, &kept.Terms.CallerTenant, &kept.Terms.CallerTier,
	} {
		*text = strings.Clone(*text)
	}
	kept.Spans, kept.Notices = slices.Clone(r.Spans), slices.Clone(r.Notices)
	return kept
}
