package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// servers holds the ids of the processes that answer a path. One that the path does without is 0.
type servers struct {
	nats int
	// service is Weir, the echo or a peer.
	service int
	redis   int
}

// processorTime is the time of the caller, NATS, the service and Redis, in that order.
type processorTime [4]time.Duration

const natsProcess, serviceProcess, redisProcess = 1, 2, 3

func (s servers) timeSoFar() processorTime {
	return processorTime{timeOf(os.Getpid()), timeOf(s.nats), timeOf(s.service), timeOf(s.redis)}
}

func (t *processorTime) addDifference(before, after processorTime) {
	for i := range t {
		t[i] += after[i] - before[i]
	}
}

// timeOf returns the processor time that a process has had, in user and kernel mode. Only Linux
// tells, and elsewhere it is 0.
func timeOf(pid int) (spent time.Duration) {
	const tick = 10 * time.Millisecond
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return 0
	}
	// The program's name is in brackets and may hold spaces, so the fields are counted from its end.
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	for _, field := range fields[11:13] {
		ticks, _ := strconv.Atoi(field) // The kernel writes a number.
		spent += time.Duration(ticks) * tick
	}
	return spent
}
