package httplimit_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

//nolint:bodyclose // startEvents closes them.
func TestARefusedStreamIsNotCharged(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	open := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{Identify: reserving(2000)}).Stream)
	for i := range 25 {
		if status := open().StatusCode; (status == http.StatusOK) != (i < 10) {
			t.Fatalf("stream %d got %d", i+1, status)
		}
	}
	expectLeft(t, weir, reserving(1)(nil), 30_000)
}

func TestAStreamThatALimitRefusesKeepsNoLease(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "")
	events := newLimiter(t, weir.Client, httplimit.Config{Identify: reserving(60_000)}).Stream(ok)
	expect(t, send(events, "GET /"), 429, "X-RateLimit-Limit", "50000")
	lease, err := weir.Client.Acquire(t.Context(), subjects.Check{Resource: "sse", User: "ada"})
	testenv.Must(t, err)
	defer lease.Release()
	if lease.Decision.Remaining != 9 {
		t.Errorf("got %+v, want 9 of 10 places left", lease.Decision)
	}
}

// startEvents serves a stream that sends one event and then stays open.
func startEvents(t *testing.T, wrap func(http.Handler) http.Handler) (open func() *http.Response) {
	server := httptest.NewServer(wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "data: hello")
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})))
	t.Cleanup(server.Close)
	return func() *http.Response {
		response, err := server.Client().Get(server.URL)
		testenv.Must(t, err)
		t.Cleanup(func() { response.Body.Close() })
		return response
	}
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamedResponseCountsOnceAndFlushes(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	response := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Handler)()
	line, err := bufio.NewReader(response.Body).ReadString('\n')
	if err != nil || line != "data: hello\n" || response.Header.Get("X-RateLimit-Remaining") != "1" {
		t.Errorf("got %q, %v with %v", line, err, response.Header)
	}
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamHoldsALeaseUntilItEnds(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, `
rules:
  - {name: opened, per: [ip], limit: 100000/minute}
  - {name: open, match: {resource: sse}, per: [node], limit: 2, algorithm: concurrency}`)
	open := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Stream)
	first, second, third := open(), open(), open()
	if second.StatusCode != http.StatusOK || second.Header.Get("X-RateLimit-Remaining") != "99998" {
		t.Errorf("the second stream got %s with %v", second.Status, second.Header)
	}
	if third.StatusCode != http.StatusTooManyRequests || third.Header.Get("X-RateLimit-Limit") != "2" {
		t.Errorf("the third stream got %s with %v", third.Status, third.Header)
	}
	first.Body.Close()
	testenv.Eventually(t, "a free place", func() bool { return open().StatusCode == http.StatusOK })
}

//nolint:bodyclose // startEvents closes them.
func TestAStreamEndsWhenItsLeaseIsLost(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, "rules: [{name: open, per: [], limit: 1, algorithm: concurrency, ttl: 3s}]")
	response := startEvents(t, newLimiter(t, weir.Client, httplimit.Config{}).Stream)()
	testenv.Eventually(t, "a rival to take the place", func() bool {
		weir.Advance(time.Minute)
		rival, err := weir.Client.Acquire(t.Context(), subjects.Check{Resource: "sse"})
		testenv.Must(t, err)
		t.Cleanup(rival.Release)
		return rival.Decision.Allowed
	})
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != "data: hello\n" {
		t.Errorf("got %q, %v", body, err)
	}
}
