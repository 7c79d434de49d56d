package store

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/role"
)

// This file keeps one tenant from using up something that all tenants share. When room runs
// short, whoever holds the most gives way: it is refused more, or its oldest messages are deleted.

const (
	// shareOfFree is how many times the free room one holder may hold.
	shareOfFree = 3
	// maxExtrapolation is how many messages of unknown size are assumed to be like each known one of
	// the same holder. It allows for other workers, which store that holder's messages too.
	maxExtrapolation = 8
	// trustCountFor is how long a count of messages may refuse a holder, although some may have been deleted since.
	trustCountFor = 100 * time.Millisecond
)

// Exceeded says whether someone who holds this much must be refused more, when this much is free.
// A lone holder stops at three quarters of the whole, the next at three quarters of what is left, and
// so on. So there is always room for those who hold little.
func Exceeded(held, free int64) bool { return held > shareOfFree*max(free, 0) }

// Largest returns who holds the most, and what they hold. Both are zero if nobody holds anything.
func Largest[Who comparable, What any](holdings map[Who]What, size func(What) int64) (who Who, what What) {
	var most int64
	for holder, holding := range holdings {
		if size := size(holding); size > most {
			who, what, most = holder, holding, size
		}
	}
	return who, what
}

// Holder is someone whose messages take room in a stream.
type Holder struct {
	// Tenant is empty for a bucket that all tenants share.
	Tenant string
	// Filter is the subject filter that selects the holder's messages.
	Filter string
}

// String names the holder for on-call.
func (h Holder) String() string { return role.TenantHolder(h.Tenant) }

// usage estimates how many bytes of one stream each holder has. It has to estimate, because JetStream
// counts the messages of each subject, but the bytes only of the whole stream. It does no I/O.
type usage struct {
	mu sync.Mutex
	// used and messages are those of the whole stream.
	used, messages int64
	// exactAt is when JetStream counted the messages, or zero if this worker has stored one since.
	exactAt  time.Time
	holdings map[Holder]holding
}

type holding struct {
	// messages is how many the holder has, and bytes is their estimated size.
	messages, bytes int64
	// sizedMessages of them, with sizedBytes in all, were stored or sampled by this worker.
	sizedMessages, sizedBytes int64
}

// add records a message that this worker has stored.
func (u *usage) add(holder Holder, size int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	h := u.holdings[holder]
	u.holdings[holder] = holding{h.messages + 1, h.bytes + size, h.sizedMessages + 1, h.sizedBytes + size}
	u.used, u.messages, u.exactAt = u.used+size, u.messages+1, time.Time{}
}

func (u *usage) exceeded(holder Holder, limit int64) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return limit > 0 && Exceeded(u.holdings[holder].bytes, limit-u.used)
}

// tooMany is exceeded for a limit on the number of messages. Its answer is sure if they have just been counted.
func (u *usage) tooMany(holder Holder, limit int64) (tooMany, sure bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return Exceeded(u.holdings[holder].messages, limit-u.messages), time.Since(u.exactAt) < trustCountFor
}

// leastKnown lists up to most holders who have messages of unknown size, those with the most first.
func (u *usage) leastKnown(counts map[Holder]int64, most int) []Holder {
	u.mu.Lock()
	defer u.mu.Unlock()
	unsized := map[Holder]int64{}
	for holder, count := range counts {
		if count > u.holdings[holder].sizedMessages {
			unsized[holder] = count - u.holdings[holder].sizedMessages
		}
	}
	holders := slices.SortedFunc(maps.Keys(unsized), func(a, b Holder) int { return cmp.Compare(unsized[b], unsized[a]) })
	return holders[:min(len(holders), most)]
}

// update corrects the estimates with what JetStream reports: the bytes used in all, and each holder's
// count of messages. sampled is the size of a typical message, for the holders that were sampled.
func (u *usage) update(used int64, counts, sampled map[Holder]int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	holdings, unknown := make(map[Holder]holding, len(counts)), map[Holder]int64{}
	var explainedBytes, unknownMessages int64
	u.messages, u.exactAt = 0, time.Now()
	for holder, count := range counts {
		u.messages += count
		h := u.holdings[holder]
		if count < h.sizedMessages {
			h.sizedMessages, h.sizedBytes = count, scale(h.sizedBytes, count, h.sizedMessages)
		} else if size, found := sampled[holder]; found {
			h.sizedMessages, h.sizedBytes = count, h.sizedBytes+(count-h.sizedMessages)*size
		}
		explained := min(count, h.sizedMessages*maxExtrapolation)
		h.messages, h.bytes = count, scale(h.sizedBytes, explained, h.sizedMessages)
		holdings[holder], unknown[holder] = h, count-explained
		explainedBytes += h.bytes
		unknownMessages += count - explained
	}
	// The bytes that are still unexplained go to the messages that nothing is known of. If there are
	// none of either, every estimate is scaled so that together they come to the true total.
	for holder, h := range holdings {
		if unknownMessages > 0 && used > explainedBytes {
			h.bytes += scale(used-explainedBytes, unknown[holder], unknownMessages)
		} else {
			h.bytes = scale(h.bytes, used, explainedBytes)
		}
		holdings[holder] = h
	}
	u.used, u.holdings = used, holdings
}

// takeFromLargest plans to free up to wanted bytes from the holder who has the most. It takes at most
// half of that holder's messages, rounded up, after which another holder may be the largest. It
// returns how many of its messages the holder keeps, and frees nothing if the stream is empty.
func (u *usage) takeFromLargest(wanted int64) (largest Holder, keep, freed int64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	largest, h := Largest(u.holdings, func(h holding) int64 { return h.bytes })
	if h.messages == 0 {
		return largest, 0, 0
	}
	keep = max(h.messages-scale(h.messages, wanted, h.bytes)-1, h.messages/2)
	freed = h.bytes - scale(h.bytes, keep, h.messages)
	h.messages, h.bytes = keep, h.bytes-freed
	u.holdings[largest] = h
	u.used -= freed
	return largest, keep, freed
}

// scale returns amount × part ÷ whole without overflow, or 0 if whole is 0.
func scale(amount, part, whole int64) int64 {
	if whole == 0 {
		return 0
	}
	return int64(float64(amount) * float64(part) / float64(whole))
}
