package metering

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
)

const (
	// JournalSubject is where limiters publish their batches.
	JournalSubject = rpc.InternalPrefix + "usage.journal"
	// CountersSubject takes a [CountersRequest], and the role usage answers with a [CountersPage].
	CountersSubject = rpc.InternalPrefix + "usage.counters"
	// AllBlocks matches the subject of every block.
	AllBlocks   = blockPrefix + ">"
	blockPrefix = rpc.InternalPrefix + "usage.day."
)

// Subject is where the place's block is stored.
func (p Place) Subject() string { return fmt.Sprintf("%s%s.%d", blockPrefix, p.Day, p.Shard) }

// PlaceOf undoes [Place.Subject].
func PlaceOf(subject string) (Place, bool) {
	date, number, _ := strings.Cut(strings.TrimPrefix(subject, blockPrefix), ".")
	day, dayErr := ParseDay(date)
	shard, shardErr := strconv.Atoi(number)
	return Place{day, shard}, dayErr == nil && shardErr == nil && shard >= 0 && shard < Shards
}

// Journal is how the stream of batches is created. It never drops a batch: when it is full, the
// limiters keep theirs.
func Journal(replicas int) jetstream.StreamConfig {
	return streams.UsageJournal.With(jetstream.StreamConfig{
		Description: "Weir: use that is not yet in the history",
		Subjects:    []string{JournalSubject}, Discard: jetstream.DiscardNew, Replicas: replicas,
	})
}

// History is how the stream of blocks is created. It never drops a block early to make room. A block is
// kept for 400 days and a month, so that a period which ended 400 days ago is still whole.
func History(replicas int) jetstream.StreamConfig {
	return streams.UsageHistory.With(jetstream.StreamConfig{
		Description: "Weir: the history of use, by day",
		Subjects:    []string{AllBlocks}, MaxMsgsPerSubject: 1, MaxAge: 431 * 24 * time.Hour, Discard: jetstream.DiscardNew, Replicas: replicas,
	})
}

// CountersRequest asks for every counter that may have a period running.
type CountersRequest struct {
	// After is the Next of the page before.
	After string `json:"after,omitempty"`
}

// CountersPage has a record for each counter, into which all its recent days have been added. The
// records of one [Key] are always on the same page.
type CountersPage struct {
	// Records is written by [EncodeRecords].
	Records []byte `json:"records"`
	Next    string `json:"next,omitempty"`
}
