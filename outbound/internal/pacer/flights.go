package pacer

import "sync"

const (
	// maxBucketFlights lets 80 a second go on while the receiver takes 12 s.
	maxBucketFlights = 1024
	// maxFlightBytes bounds a worker's requests in flight: 8,192 small ones, or 900 of the largest.
	maxFlightBytes = 256 << 20
	// flightOverhead stands for a request's connection, buffers and goroutines.
	flightOverhead = 32 << 10
)

// flight names a stored webhook whose attempt is running, or whose result is not yet stored.
type flight struct {
	queue string
	retry bool
	seq   uint64
}

// flights is a worker's attempts. They outlive the bucket, and even the lease, that started them.
type flights struct {
	running sync.WaitGroup

	mu     sync.Mutex
	shards map[flight]int
	bytes  int
}

// hasRoom always lets a bucket have one attempt, so that hanging receivers stop no other tenant.
func (f *flights) hasRoom(bucketFlights int) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return bucketFlights == 0 || (bucketFlights < maxBucketFlights && f.bytes < maxFlightBytes)
}

func (f *flights) start(id flight, shard, bodyBytes int, attempt func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.shards[id] = shard
	f.bytes += bodyBytes + flightOverhead
	f.running.Go(func() {
		attempt()
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.shards, id)
		f.bytes -= bodyBytes + flightOverhead
	})
}

func (f *flights) has(id flight) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	_, flying := f.shards[id]
	return flying
}

func (f *flights) count() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.shards)
}

// inShard lists the sequence numbers of a shard's flights.
func (f *flights) inShard(shard int) (seqs []uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for id, owner := range f.shards {
		if owner == shard {
			seqs = append(seqs, id.seq)
		}
	}
	return seqs
}
