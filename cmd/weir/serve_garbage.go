package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const (
	// garbageBytes is about what gathers between two collections in a Weir that holds little.
	garbageBytes = 30 << 20
	// leastGarbagePercent keeps the collector's share of the processor bounded however much is live.
	leastGarbagePercent = 30
)

// boundGarbage keeps the garbage that gathers between collections from growing with the live heap.
//
// By default Go lets as much gather as is live. What a proxy holds live is mostly its open streams, so
// each of them would cost twice its size. An operator who sets GOGC has chosen otherwise.
func boundGarbage() {
	if os.Getenv("GOGC") != "" {
		return
	}
	sizes := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}}
	metrics.Read(sizes)
	debug.SetGCPercent(garbagePercent(sizes[0].Value.Uint64() + sizes[1].Value.Uint64()))
	// Nothing refers to this object, so its cleanup runs after the next collection.
	runtime.AddCleanup(new([64]byte), func(struct{}) { boundGarbage() }, struct{}{})
}

func garbagePercent(liveBytes uint64) int {
	return int(min(100, max(leastGarbagePercent, 100*garbageBytes/max(1, liveBytes))))
}
