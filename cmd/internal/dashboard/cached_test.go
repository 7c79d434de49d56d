package dashboard

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/problems"
)

func TestReadersShareAQuestion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		asked := 0
		s := &cachedAnswer[int]{interval: 5 * time.Second, ask: func() (int, error) {
			asked++
			time.Sleep(time.Second)
			return asked, nil
		}}
		var pages sync.WaitGroup
		for range 50 {
			pages.Go(func() {
				for range 12 {
					if s.read(t.Context()).Data == nil {
						t.Error("a reader did not wait for the answer")
					}
					time.Sleep(time.Second)
				}
			})
		}
		pages.Wait()
		if time.Sleep(time.Hour); asked != 3 {
			t.Errorf("15 seconds of reading and an idle hour asked %d times, want 3", asked)
		}
	})
}

func TestALongListIsWaitedForOnlyIfTheLastIsOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		asked := 0
		s := &cachedAnswer[int]{interval: costlyInterval, ask: func() (int, error) {
			time.Sleep(time.Second)
			asked++
			return asked, nil
		}}
		var got []int
		for _, pause := range []time.Duration{0, costlyInterval, 2 * time.Second, 2 * costlyInterval} {
			time.Sleep(pause)
			got = append(got, *s.read(t.Context()).Data)
		}
		if want := []int{1, 1, 2, 3}; !slices.Equal(got, want) {
			t.Errorf("got the answers %v, want %v", got, want)
		}
	})
}

func TestASlowAnswerHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		answers := make(chan string)
		s := &cachedAnswer[string]{interval: time.Second, ask: func() (string, error) { return <-answers, nil }}
		for range 3 {
			ctx, cancel := context.WithTimeout(t.Context(), answerWait)
			if got := s.read(ctx); got != (problems.Answer[string]{}) {
				t.Errorf("before any answer: %+v", got)
			}
			cancel()
		}
		answers <- "late" // If a second question were waiting, the test would end in a deadlock.
		synctest.Wait()
		if s.latest.Data == nil || *s.latest.Data != "late" {
			t.Errorf("the late answer was not kept: %+v", s.latest)
		}
	})
}

func TestTroubleKeepsTheLastAnswer(t *testing.T) {
	var failure error
	s := &cachedAnswer[string]{ask: func() (string, error) { return "answer", failure }}
	for i, step := range []struct {
		failure error
		want    problems.Trouble
	}{
		{nats.ErrNoResponders, problems.NoRole},
		{nil, ""},
		{nats.ErrNoResponders, ""}, // a new leader
		{nil, ""},
		{errors.New("slow"), ""},
		{errors.New("slow"), problems.Failed},
		{nats.ErrNoResponders, problems.NoRole},
		{nil, ""},
		{errNoNATS, problems.NoNATS},
	} {
		failure = step.failure
		if got := s.read(t.Context()); got.Trouble != step.want || (got.Data == nil) != (i == 0) {
			t.Errorf("step %d: %+v, want trouble %q", i, got, step.want)
		}
	}
}

func TestSearchesKeepAndAskABoundedAmount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		c := &cachedAnswers[int, int]{create: func(key int) *cachedAnswer[int] {
			return &cachedAnswer[int]{interval: time.Hour, ask: func() (int, error) { <-release; return key, nil }}
		}}
		impatient, cancel := context.WithCancel(t.Context())
		cancel()
		for key := range maxCachedKeys + 1 {
			if got := c.read(impatient, key); (got.Trouble == problems.Failed) != (key == maxCachedKeys) {
				t.Errorf("search %d, while none is answered: %+v", key, got)
			}
		}
		close(release)
		synctest.Wait()
		if got := c.read(t.Context(), 99); got.Data == nil || *got.Data != 99 || len(c.entries) != maxCachedKeys {
			t.Errorf("afterwards: %+v, with %d kept", got, len(c.entries))
		}
	})
}
