package store

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/testenv"
)

var large, many = Holder{Tenant: "few large messages"}, Holder{Tenant: "many small messages"}

const (
	largeSize, smallSize = 256 << 10, 300
	limit                = 1 << 30
	used                 = 3200*largeSize + 90_000*smallSize
)

func TestTheLargestHolderIsJudgedByBytes(t *testing.T) {
	counts := map[Holder]int64{large: 3200, many: 90_000}
	for name, c := range map[string]struct {
		storedHere, sampled map[Holder]int64
	}{
		"one worker stored everything":   {storedHere: counts},
		"one of four workers":            {storedHere: map[Holder]int64{large: 800, many: 22_500}},
		"another worker stored the most": {storedHere: map[Holder]int64{many: 90_000}},
		"after a restart":                {sampled: map[Holder]int64{large: largeSize, many: smallSize}},
	} {
		u := usage{holdings: map[Holder]holding{}}
		for holder, size := range map[Holder]int64{large: largeSize, many: smallSize} {
			for range c.storedHere[holder] {
				u.add(holder, size)
			}
		}
		u.update(used, counts, c.sampled)
		if !u.exceeded(large, limit) || u.exceeded(many, limit) {
			t.Errorf("%s: the estimates are %+v", name, u.holdings)
		}
		if holder, keep, _ := u.takeFromLargest(100*largeSize - 1); holder != large || keep != 3100 {
			t.Errorf("%s: %s keeps %d", name, holder, keep)
		}
	}
}

func TestEachGreedyHolderLeavesRoomForTheNext(t *testing.T) {
	u := usage{holdings: map[Holder]holding{}}
	for _, tenant := range []string{"a", "b", "c", "d"} {
		holder, stored := Holder{Tenant: tenant}, 0
		for ; !u.exceeded(holder, limit); stored++ {
			u.add(holder, largeSize)
		}
		if stored < 40 || u.used >= limit {
			t.Fatalf("%s stored %d, and %d bytes are used", tenant, stored, u.used)
		}
	}
}

func TestHoldersOfEqualSizeGiveWayInTurn(t *testing.T) {
	u := usage{holdings: map[Holder]holding{}}
	u.update(2000, map[Holder]int64{large: 10, many: 10}, nil)
	first, keep, _ := u.takeFromLargest(900)
	second, _, _ := u.takeFromLargest(400)
	if keep != 5 || first == second {
		t.Errorf("%s keeps %d, and then %s gives way", first, keep, second)
	}
}

func TestATrimTakesFromTheLargestHoldersAndLeavesSmallOnesAlone(t *testing.T) {
	first, second := Holder{Tenant: "first"}, Holder{Tenant: "second"}
	for wanted, want := range map[int64]map[Holder]uint64{
		0:    {},
		30:   {first: 30},
		60:   {first: 50, second: 10},
		1000: {first: 100 - minSamplesToTrim + 1, second: 60 - minSamplesToTrim + 1},
	} {
		samples := map[Holder][]sample{}
		for seq := range uint64(100) {
			samples[first] = append(samples[first], sample{seq + 1, 1})
			samples[Holder{Tenant: fmt.Sprint("small", seq)}] = []sample{{seq + 1, 1}}
		}
		samples[second] = samples[first][:60]
		if got := planTrim(samples, wanted); !maps.Equal(got, want) {
			t.Errorf("to free %d it deletes through %v, want %v", wanted, got, want)
		}
	}
}

func TestAStreamWithTooManySubjectsToListLosesOnlyTheLargestHoldersOldest(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	stream, err := NewClient(streams.New(nc, "", streams.Budget{}), 1, zap.NewNop()).
		Open(t.Context(), jetstream.StreamConfig{Name: "S", Subjects: []string{"s.>"}, MaxBytes: 1 << 20})
	testenv.Must(t, err)
	s := Share(stream, Layout{Filter: "s.>", HolderOf: func(subject string) Holder {
		tenant := strings.Split(subject, ".")[1]
		return Holder{tenant, "s." + tenant + ".*"}
	}})
	s.maxListed = 100
	publish := func(tenant string, count, size int) {
		for i := range count {
			_, err := s.Publish(t.Context(), fmt.Sprint("s.", tenant, ".", i), make([]byte, size))
			testenv.Must(t, err)
		}
	}
	publish("many", 300, 1000)
	publish("large", 20, 32<<10)
	calls, err := nc.SubscribeSync("$JS.API.STREAM.INFO.S")
	testenv.Must(t, err)
	testenv.Must(t, s.MakeRoom(t.Context(), 1<<20/checksPerFill, ""))
	for call, err := calls.NextMsg(0); err == nil; call, err = calls.NextMsg(0) {
		if strings.Contains(string(call.Data), "subjects_filter") {
			t.Error("the subjects were listed")
		}
	}
	for filter, want := range map[string]int64{"s.many.*": 300, "s.large.*": 14, "s.large.19": 1} {
		if info, err := s.Info(t.Context(), filter); err != nil || MessageCount(info) != want {
			t.Errorf("%s keeps %v, want %d; %v", filter, len(info.State.Subjects), want, err)
		}
	}
}
