package simulate

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"math/bits"
	"slices"
	"strings"
)

const (
	// maxCallers is how many refused callers are counted exactly.
	maxCallers = 100_000
	// topCallers is how many are named in a report.
	topCallers = 10
)

// refusals counts refusals by caller, in bounded memory. Its zero value has none.
type refusals struct {
	total    int64
	byCaller map[string]int64
	// sample is nil until byCaller has overflowed. It then holds the hash of each caller whose hash ends in
	// sampleBits zeros, which is one caller in 2^sampleBits, and so gives an estimate of their number.
	sample     map[uint64]struct{}
	sampleBits int
}

func (r *refusals) add(caller string) {
	r.total++
	if r.byCaller == nil {
		r.byCaller = map[string]int64{}
	}
	if r.byCaller[caller]++; r.byCaller[caller] > 1 {
		return
	}
	if r.sample != nil {
		r.addToSample(caller)
	}
	if len(r.byCaller) > maxCallers {
		r.forgetTheLeastRefused()
	}
}

// forgetTheLeastRefused drops the half of the callers who are the least likely to end up at the top.
func (r *refusals) forgetTheLeastRefused() {
	if r.sample == nil {
		r.sample = map[uint64]struct{}{}
		for caller := range r.byCaller {
			r.addToSample(caller)
		}
	}
	for _, least := range r.ranked()[maxCallers/2:] {
		delete(r.byCaller, least.Caller)
	}
}

func (r *refusals) addToSample(caller string) {
	sum := sha256.Sum256([]byte(caller))
	if hash := binary.BigEndian.Uint64(sum[:]); bits.TrailingZeros64(hash) >= r.sampleBits {
		r.sample[hash] = struct{}{}
	}
	if len(r.sample) > maxCallers {
		r.sampleBits++
		maps.DeleteFunc(r.sample, func(hash uint64, _ struct{}) bool { return bits.TrailingZeros64(hash) < r.sampleBits })
	}
}

// ranked lists the callers, the most refused first.
func (r *refusals) ranked() []Caller {
	callers := make([]Caller, 0, len(r.byCaller))
	for caller, refused := range r.byCaller {
		callers = append(callers, Caller{Caller: caller, Refused: refused})
	}
	slices.SortFunc(callers, func(a, b Caller) int {
		if a.Refused != b.Refused {
			return cmp.Compare(b.Refused, a.Refused)
		}
		return strings.Compare(a.Caller, b.Caller)
	})
	return callers
}

func (r *refusals) report() Refusals {
	ranked := r.ranked()
	report := Refusals{Refused: r.total, Callers: int64(len(ranked)), Top: ranked[:min(len(ranked), topCallers)]}
	if r.sample != nil {
		report.Callers, report.Estimated = min(int64(len(r.sample))<<r.sampleBits, r.total), true
	}
	return report
}
