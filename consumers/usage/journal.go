package usage

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/metering"
)

// fetchedAtOnce is how many messages are asked of JetStream at a time.
const fetchedAtOnce = 8

// journalPart is the part of one batch that belongs in one block.
type journalPart struct {
	sender  string
	number  int64
	records metering.Records
}

// journalStart is the oldest batches of the journal, as many as fit the memory that is set aside for them.
type journalStart struct {
	// parts are in the order of the journal, and so in each sender's order.
	parts map[metering.Place][]journalPart
	bytes int
	// last is the sequence number of the last message that was read, or 0 if there was none.
	last uint64
	// whole says that the journal had no more.
	whole bool
}

// readJournal must be called before the blocks are read. A batch leaves the journal only once it is in
// its blocks, so each is then seen in at least one of the two places.
func (h *history) readJournal(ctx context.Context) (*journalStart, error) {
	state, err := h.journal.Info(ctx)
	if err != nil {
		return nil, fmt.Errorf("read the journal: %w", err)
	}
	start := &journalStart{parts: map[metering.Place][]journalPart{}, whole: true}
	for first := state.State.FirstSeq; state.State.Msgs > 0 && first <= state.State.LastSeq; first += fetchedAtOnce {
		if start.bytes >= h.bounds.journalBytes {
			start.whole = false
			break
		}
		count := min(fetchedAtOnce, state.State.LastSeq-first+1)
		messages, err := fetchAll(int(count), func(i int) (*jetstream.RawStreamMsg, error) {
			return h.journal.GetMsg(ctx, first+uint64(i))
		})
		if err != nil {
			return nil, fmt.Errorf("read the journal: %w", err)
		}
		for _, message := range messages {
			if err := h.takeBatch(start, message); err != nil {
				return nil, err
			}
		}
		start.last = first + count - 1
	}
	return start, nil
}

// takeBatch skips a message that no limiter wrote, since it would otherwise hold up all that follow.
func (h *history) takeBatch(into *journalStart, message *jetstream.RawStreamMsg) error {
	if message == nil {
		return nil // Another replica has just moved it to the history.
	}
	batch, err := metering.DecodeBatch(message.Data)
	switch {
	case errors.Is(err, metering.ErrNewerFormat):
		return fmt.Errorf("message %d of the journal %w", message.Sequence, err)
	case err != nil:
		h.skipWarning.Do(func() {
			h.log.Warn("skipping a message of the journal", zap.Uint64("sequence", message.Sequence), zap.Error(err))
		})
	default:
		for place, records := range batch.Records {
			into.parts[place] = append(into.parts[place], journalPart{batch.Sender, batch.Number, records})
			into.bytes += len(records)
		}
	}
	return nil
}
