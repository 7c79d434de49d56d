package store

import (
	"context"
	"sync"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// messageOverhead is about what JetStream stores with a message, besides its subject and data.
	messageOverhead = 64
	// maxSampled is how many holders have their messages sampled in one count.
	maxSampled = 32
	// maxPurges bounds the work of making room once.
	maxPurges = 32
	// checksPerFill is how many times MakeRoom asks JetStream for the stream's size while one worker
	// writes as much as the stream can hold.
	checksPerFill = 64
	// maxListedSubjects is the most subjects that MakeRoom has JetStream list. JetStream sorts them all for each
	// 100,000 that it lists, so a million take 9 s. Past that, MakeRoom reads a sample of denseSampleWindows, which
	// is enough to notice one broadcast of large messages among millions of small ones.
	maxListedSubjects, denseSampleWindows = 300_000, 8192
)

// Layout says whose messages are where in a stream.
type Layout struct {
	// Filter selects all of the stream's messages, and HolderOf says whose a subject is.
	Filter   string
	HolderOf func(subject string) Holder
	// Sample has each count read some holders' messages, to learn how large they are.
	Sample bool
}

// Shared is a stream that tenants share, with an estimate of how much of it each of them holds.
// Its user calls [Shared.Stored] after each write, and [Shared.Count] or [Shared.MakeRoom] regularly.
type Shared struct {
	*Stream
	layout Layout
	usage  usage

	makingRoom sync.Mutex
	// untilCheck is how many more bytes may be written before MakeRoom asks for the stream's size.
	untilCheck int64
	// maxListed is maxListedSubjects, except in tests.
	maxListed uint64
}

// Share begins to follow who holds how much of a stream.
func Share(stream *Stream, layout Layout) *Shared {
	return &Shared{Stream: stream, layout: layout, usage: usage{holdings: map[Holder]holding{}}, maxListed: maxListedSubjects}
}

// Stored records that this worker has stored a message with this many bytes of data.
func (s *Shared) Stored(subject string, dataBytes int) {
	s.usage.add(s.layout.HolderOf(subject), int64(len(subject)+dataBytes+messageOverhead))
}

// MustGiveWay says whether the holder has more than its share of a stream that is running out of
// room. If so it tells on-call, with a sentence that says what the caller does about it.
func (s *Shared) MustGiveWay(holder Holder, effect string) bool {
	exceeded := s.usage.exceeded(holder, s.CachedInfo().Config.MaxBytes)
	if exceeded {
		s.ReportFull(holder.String(), effect)
	}
	return exceeded
}

// HasTooMany is [Shared.MustGiveWay] for a limit on the number of messages. Before it refuses anyone, it has
// JetStream count them.
func (s *Shared) HasTooMany(ctx context.Context, holder Holder, limit int64, effect string) bool {
	tooMany, sure := s.usage.tooMany(holder, limit)
	if tooMany && !sure {
		_, _ = s.Count(ctx) // Without an answer, the estimate stands.
		tooMany, _ = s.usage.tooMany(holder, limit)
	}
	if tooMany {
		s.ReportFull(holder.String(), effect)
	}
	return tooMany
}

// Count asks JetStream how many messages each subject has, and corrects the estimates with that.
func (s *Shared) Count(ctx context.Context) (*jetstream.StreamInfo, error) {
	info, err := s.Info(ctx, s.layout.Filter)
	if err == nil {
		s.update(ctx, info)
	}
	return info, err
}

func (s *Shared) update(ctx context.Context, info *jetstream.StreamInfo) {
	counts, sampled := map[Holder]int64{}, map[Holder]int64{}
	for subject, count := range info.State.Subjects {
		counts[s.layout.HolderOf(subject)] += int64(count)
	}
	// Sizes decide nothing until the stream is well filled, so a stream with room costs no reads.
	used, limit := int64(info.State.Bytes), info.Config.MaxBytes
	if s.layout.Sample && limit > 0 && used > limit/2 {
		for _, holder := range s.usage.leastKnown(counts, maxSampled) {
			if size, err := s.typicalSize(ctx, holder); err == nil {
				sampled[holder] = size
			}
		}
	}
	s.usage.update(used, counts, sampled)
}

// typicalSize is the mean size of the holder's oldest and newest messages.
func (s *Shared) typicalSize(ctx context.Context, holder Holder) (int64, error) {
	oldest, err := s.Next(ctx, holder.Filter, 0)
	if err != nil {
		return 0, err
	}
	newest, err := s.Last(ctx, holder.Filter)
	if err != nil {
		return 0, err
	}
	return int64(len(newest.Subject) + (len(oldest.Data)+len(newest.Data))/2 + messageOverhead), nil
}

// MakeRoom is called before a write to a stream that drops its oldest messages when it is full,
// whoever they belong to. To keep that from happening, it deletes the oldest messages of those who
// hold the most once the stream is seven eighths full, and tells on-call of the effect. The last
// eighth takes what the workers write between their checks.
func (s *Shared) MakeRoom(ctx context.Context, incomingBytes int, effect string) error {
	s.makingRoom.Lock()
	defer s.makingRoom.Unlock()
	incoming := int64(incomingBytes + messageOverhead)
	s.untilCheck = min(s.untilCheck, s.CachedInfo().Config.MaxBytes/checksPerFill) - incoming
	if s.untilCheck > 0 {
		return nil
	}
	info, err := s.Info(ctx, "")
	if err != nil {
		return err
	}
	limit := info.Config.MaxBytes
	s.untilCheck = limit / checksPerFill
	if limit <= 0 || info.Config.Discard != jetstream.DiscardOld || int64(info.State.Bytes)+incoming <= limit/8*7 {
		return nil
	}
	if info.State.NumSubjects > s.maxListed {
		largest, err := (&Sampled{Stream: s.Stream, Layout: s.layout}).trim(ctx, info, denseSampleWindows)
		if largest != (Holder{}) {
			s.ReportFull(largest.String(), effect)
		}
		return err
	}
	if info, err = s.SlowInfo(ctx, s.layout.Filter); err != nil {
		return err
	}
	s.update(ctx, info)
	// Freeing a sixteenth more than is needed keeps the next writes from having to free more.
	return s.free(ctx, int64(info.State.Bytes)+incoming-limit/16*13, effect)
}

func (s *Shared) free(ctx context.Context, wanted int64, effect string) error {
	for purges := 0; wanted > 0 && purges < maxPurges; purges++ {
		holder, keep, freed := s.usage.takeFromLargest(wanted)
		if freed == 0 {
			return nil
		}
		if purges == 0 {
			s.ReportFull(holder.String(), effect)
		}
		if err := s.KeepNewest(ctx, holder.Filter, keep); err != nil {
			return err
		}
		wanted -= freed
	}
	return nil
}
