package retry

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"time"
)

func TestAfterReadsEveryFormOfTheHeader(t *testing.T) {
	now := time.Date(2027, time.January, 4, 12, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		retryAfter, date string
		wait             time.Duration
		stated           bool
	}{
		{"30", "", 30 * time.Second, true},
		{"0", "", 0, true},
		{"1.5", "", 1500 * time.Millisecond, true},
		{"1e999", "", longestStatedSeconds * time.Second, true},
		{"Mon, 04 Jan 2027 12:01:00 GMT", "", time.Minute, true},
		{"Mon, 04 Jan 2027 12:01:00 GMT", "Mon, 04 Jan 2027 12:00:50 GMT", 10 * time.Second, true},
		{"Mon, 04 Jan 2027 11:00:00 GMT", "", 0, true},
		{"", "", 0, false},
		{"-5", "", 0, false},
		{"NaN", "", 0, false},
		{"soon", "", 0, false},
	} {
		wait, stated := After(http.Header{"Retry-After": {c.retryAfter}, "Date": {c.date}}, now)
		if wait != c.wait || stated != c.stated {
			t.Errorf("%q with Date %q: got %v, %v; want %v, %v", c.retryAfter, c.date, wait, stated, c.wait, c.stated)
		}
	}
}

func TestDoStopsAtAPermanentError(t *testing.T) {
	passing, lasting := errors.New("passing"), errors.New("lasting")
	results := []error{passing, passing, Permanent(lasting), nil}
	attempts, reported := 0, 0
	err := Policy{First: time.Microsecond, Longest: time.Microsecond}.Do(t.Context(), func() error {
		attempts++
		return results[attempts-1]
	}, func(error) { reported++ })
	if !errors.Is(err, lasting) || attempts != 3 || reported != 2 {
		t.Errorf("got %v after %d attempts, with %d reported", err, attempts, reported)
	}
}

func TestSleepEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if err := Sleep(ctx, time.Hour); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
