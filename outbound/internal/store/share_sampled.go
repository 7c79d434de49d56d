package store

import (
	"context"
	"errors"
	"math/rand/v2"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// sampleWindows is at how many places a stream is sampled, and about how many messages that reads.
	sampleWindows = 512
	// maxReadsPerWindow, on average, ends a sampling that has met far more messages than was to be expected.
	maxReadsPerWindow = 16
	// minSamplesToTrim is how often a holder must be in the sample to count as large. Of sampleWindows,
	// that is about one hundredth of the stream.
	minSamplesToTrim = 6
)

// Sampled is a shared stream with a subject for nearly every message. JetStream needs many seconds to
// list a million subjects, which is how a [Shared] learns who holds what. So this reads a sample instead.
// Only one goroutine may use it at a time.
type Sampled struct {
	Stream *Stream
	Layout Layout

	// nextSampleAt is the sequence number that the stream must reach before it is sampled again.
	nextSampleAt uint64
}

type sample struct {
	seq uint64
	// bytes is how much of the stream the message stands for.
	bytes int64
}

// Trim is to be called every few seconds on a stream that drops its oldest messages when it is full.
// Once the stream is seven eighths full, it deletes the oldest messages of those who hold the most. If
// nobody holds much, it leaves the stream to drop the oldest of all, which is then fair.
func (s *Sampled) Trim(ctx context.Context) error {
	info, err := s.Stream.Info(ctx, "")
	if err != nil {
		return err
	}
	state, limit := info.State, info.Config.MaxBytes
	if limit <= 0 || int64(state.Bytes) <= limit/8*7 || state.LastSeq < s.nextSampleAt {
		return nil
	}
	_, err = s.trim(ctx, info, sampleWindows)
	return err
}

// trim samples the stream at this many places, and deletes what is too much. If any holder gives way, it returns the
// one that held the most.
func (s *Sampled) trim(ctx context.Context, info *jetstream.StreamInfo, windows uint64) (largest Holder, err error) {
	state, limit := info.State, info.Config.MaxBytes
	samples, estimatedBytes, err := s.sample(ctx, state, windows)
	// A sample that explains little of the stream has missed where its messages are, and so would blame the wrong holder.
	if err != nil || estimatedBytes < int64(state.Bytes)/2 {
		return largest, err
	}
	s.nextSampleAt = state.LastSeq + state.Msgs/checksPerFill
	// Another worker may have trimmed the stream meanwhile.
	if info, err = s.Stream.Info(ctx, ""); err != nil {
		return largest, err
	}
	largest, _ = Largest(samples, bytesOf)
	plan := planTrim(samples, scale(int64(info.State.Bytes)-limit/4*3, estimatedBytes, int64(state.Bytes)))
	if len(plan) == 0 {
		return Holder{}, nil
	}
	for holder, through := range plan {
		if err := s.Stream.DeleteThrough(ctx, holder.Filter, through); err != nil {
			return largest, err
		}
	}
	return largest, nil
}

func bytesOf(samples []sample) (bytes int64) {
	for _, one := range samples {
		bytes += one.bytes
	}
	return bytes
}

// sample divides the stream's sequence numbers into equal parts, and reads every message in a window at
// a random place in each. Earlier trims have left gaps, so the window is as wide as holds one message on
// average. Reading only the message after a random number would favour those that follow a gap.
func (s *Sampled) sample(ctx context.Context, state jetstream.StreamState, windows uint64) (byHolder map[Holder][]sample, estimatedBytes int64, err error) {
	span := state.LastSeq - state.FirstSeq + 1
	window := span / max(state.Msgs, 1)
	part := max(span/windows, window)
	byHolder = map[Holder][]sample{}
	var reads uint64
	for start := state.FirstSeq; start <= state.LastSeq; start += part {
		after := start - 1 + rand.Uint64N(part-window+1)
		for last := after + window; after < last && reads < maxReadsPerWindow*windows; reads++ {
			msg, err := s.Stream.Next(ctx, s.Layout.Filter, after)
			if errors.Is(err, ErrNotFound) || (err == nil && msg.Sequence > last) {
				break
			} else if err != nil {
				return nil, 0, err
			}
			holder := s.Layout.HolderOf(msg.Subject)
			bytes := scale(int64(len(msg.Subject)+len(msg.Data)+messageOverhead), int64(part), int64(window))
			byHolder[holder] = append(byHolder[holder], sample{msg.Sequence, bytes})
			estimatedBytes += bytes
			after = msg.Sequence
		}
	}
	return byHolder, estimatedBytes, nil
}

// planTrim takes the oldest sample from whoever holds the most, until the wanted bytes are free, nobody is
// large or maxPurges have given way. For each holder that gives way, it returns the sequence number of its last message to delete.
func planTrim(samples map[Holder][]sample, wanted int64) map[Holder]uint64 {
	held, through := map[Holder]int64{}, map[Holder]uint64{}
	for holder, its := range samples {
		held[holder] = bytesOf(its)
	}
	for wanted > 0 {
		largest, _ := Largest(held, func(bytes int64) int64 { return bytes })
		if len(samples[largest]) < minSamplesToTrim || (len(through) == maxPurges && through[largest] == 0) {
			break
		}
		oldest := samples[largest][0]
		samples[largest], through[largest] = samples[largest][1:], oldest.seq
		held[largest] -= oldest.bytes
		wanted -= oldest.bytes
	}
	return through
}
