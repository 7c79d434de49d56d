package usage

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/metering"
)

// compaction says what one call of compact did.
type compaction struct {
	// whole says that the journal has been emptied of all that it held.
	whole bool
	// combined counts the records that were added to an "others" record, and crowdedBy is a tenant whose they were.
	combined  int
	crowdedBy string
}

// compact moves the journal's oldest batches to the history. No block becomes larger than blockBytes. It
// can stop at any point, or run beside another process's, without losing or repeating anything.
func (h *history) compact(ctx context.Context, blockBytes int) (done compaction, err error) {
	start, err := h.readJournal(ctx)
	if err != nil || start.last == 0 {
		return compaction{whole: true}, err
	}
	done.whole = start.whole
	err = h.eachBlock(ctx, slices.Collect(maps.Keys(start.parts)), func(block storedBlock) error {
		fresh := block.takeNew(start.parts[block.place])
		if len(fresh) == 0 {
			return nil
		}
		// A block that an earlier, wider bound let grow keeps its detail.
		room := blockBytes
		if blockBytes < h.bounds.blockBytes {
			room = min(h.bounds.blockBytes, max(blockBytes, len(block.Encode())))
		}
		var sums recordSums
		if err := block.eachRecord(fresh, sums.add); err != nil {
			return err
		}
		message := encodeWithin(block.Block, sums.records, room, &done)
		_, err := h.js.Publish(ctx, block.place.Subject(), message, jetstream.WithExpectLastSequencePerSubject(block.sequence))
		if err != nil {
			return fmt.Errorf("write %s: %w", block.place.Subject(), err)
		}
		return nil
	})
	if err != nil {
		return done, err
	}
	if err := h.journal.Purge(ctx, jetstream.WithPurgeSequence(start.last+1)); err != nil {
		return done, fmt.Errorf("shorten the journal: %w", err)
	}
	return done, nil
}

// recordSums adds up the records of one day, by counter.
type recordSums struct {
	records  []metering.Record
	position map[counterName]int
}

type counterName struct {
	metering.Key
	counter string
}

func (s *recordSums) add(part *metering.Record) {
	name := counterName{part.Key, part.Counter}
	if at, found := s.position[name]; found {
		s.records[at].Add(part)
		return
	}
	if s.position == nil {
		s.position = map[counterName]int{}
	}
	s.position[name] = len(s.records)
	first := *part
	first.Spans, first.Notices = slices.Clone(part.Spans), slices.Clone(part.Notices)
	s.records = append(s.records, first)
}

// encodeWithin returns the block as a message with these records. While that is too large, it gives up
// the detail of some records, but none of their use.
func encodeWithin(block *metering.Block, records []metering.Record, maxBytes int, done *compaction) []byte {
	fitting := records
	for keep := len(records); ; {
		var encoded []byte
		for i := range fitting {
			encoded = metering.AppendRecord(encoded, &fitting[i])
		}
		block.Records = metering.Records(encoded)
		message := block.Encode()
		// A block that compresses unusually well must still be cheap to read.
		size := max(len(message), len(encoded)/maxCompression)
		if size <= maxBytes || keep == 0 {
			done.combined += len(records) - keep
			return message
		}
		if keep == len(records) {
			sortByClaim(records)
			done.crowdedBy = records[len(records)-1].Owner()
		}
		keep = int(float64(keep) * 0.95 * float64(maxBytes) / float64(size))
		fitting = combineAfter(records, keep)
	}
}

// maxCompression is how many times its stored size a block's records may take.
const maxCompression = 16

// sortByClaim puts first the records that most deserve to be kept apart. Each tenant's first record comes
// before any tenant's second, so the tenant with the most gives way. Within a tenant its own totals come
// first, and then its callers by how much they used.
func sortByClaim(records []metering.Record) {
	isCallers := func(r *metering.Record) int { return min(len(r.Principal)+len(r.Detail), 1) }
	slices.SortStableFunc(records, func(a, b metering.Record) int {
		return cmp.Or(cmp.Compare(isCallers(&a), isCallers(&b)), cmp.Compare(b.Used, a.Used))
	})
	var byRank [][]metering.Record
	seen := map[string]int{}
	for _, record := range records {
		rank := seen[record.Owner()]
		seen[record.Owner()]++
		if rank == len(byRank) {
			byRank = append(byRank, nil)
		}
		byRank[rank] = append(byRank[rank], record)
	}
	copy(records, slices.Concat(byRank...))
}

// combineAfter keeps the first records, and adds each of the rest to its tenant's "others". If no record
// of that tenant is kept, it goes to the "others" of no tenant.
func combineAfter(records []metering.Record, keep int) []metering.Record {
	var sums recordSums
	keptOwners := map[string]bool{}
	for i := range records[:keep] {
		sums.add(&records[i])
		keptOwners[records[i].Owner()] = true
	}
	for i := keep; i < len(records); i++ {
		owner := records[i].Owner()
		if !keptOwners[owner] {
			owner = ""
		}
		sums.add(new(records[i].AsOthers(owner)))
	}
	return sums.records
}
