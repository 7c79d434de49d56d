package httplimit_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
)

func TestTheTransportWaitsOutWeirsRefusalAndSendsTheBodyAgain(t *testing.T) {
	t.Parallel()
	weir := limitertest.Start(t, twoPerAddress)
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	server := httptest.NewServer(newLimiter(t, weir.Client, httplimit.Config{}).Handler(echo))
	defer server.Close()
	transport, start := new(httplimit.Transport), weir.Now()
	transport.SleepWith(func(_ context.Context, wait time.Duration) error {
		weir.Advance(wait)
		return nil
	})
	for range 5 {
		response, err := (&http.Client{Transport: transport}).Post(server.URL, "text/plain", strings.NewReader("hello"))
		testenv.Must(t, err)
		body, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if string(body) != "hello" {
			t.Errorf("got %s %q", response.Status, body)
		}
	}
	if waited := weir.Now().Sub(start); waited != 2*time.Minute {
		t.Errorf("five requests at two a minute waited %v", waited)
	}
}

// fixedResponse answers every request with one status and Retry-After.
type fixedResponse struct {
	status     int
	retryAfter string
}

func (r fixedResponse) RoundTrip(*http.Request) (*http.Response, error) {
	header := http.Header{"Retry-After": {r.retryAfter}, "Date": {"Mon, 04 Jan 2027 00:00:00 GMT"}}
	return &http.Response{StatusCode: r.status, Header: header, Body: http.NoBody}, nil
}

func TestWhenTheTransportTriesAgain(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		answer   fixedResponse
		method   string
		body     io.Reader
		deadline time.Duration
		seconds  []time.Duration // the least of each wait
	}{
		"seconds":                  {answer: fixedResponse{429, "7"}, seconds: []time.Duration{7, 7}},
		"a date":                   {answer: fixedResponse{429, "Mon, 04 Jan 2027 00:00:42 GMT"}, seconds: []time.Duration{42, 42}},
		"no wait":                  {answer: fixedResponse{429, ""}, seconds: []time.Duration{1, 2}},
		"a wait of nothing":        {answer: fixedResponse{429, "0"}, seconds: []time.Duration{1, 2}},
		"a senseless wait":         {answer: fixedResponse{429, "-5"}, seconds: []time.Duration{1, 2}},
		"a read's 503":             {answer: fixedResponse{503, ""}, seconds: []time.Duration{1, 2}},
		"a write's 503 with waits": {answer: fixedResponse{503, "3"}, method: "POST", seconds: []time.Duration{3, 3}},
		"a write's bare 503":       {answer: fixedResponse{503, ""}, method: "POST"},
		"a 403":                    {answer: fixedResponse{403, "3"}},
		"past MaxWait":             {answer: fixedResponse{429, "3600"}},
		"past any integer":         {answer: fixedResponse{429, "99999999999999999999999"}},
		"past the deadline":        {answer: fixedResponse{429, "100"}, deadline: time.Minute},
		"a body that is read once": {answer: fixedResponse{429, "1"}, method: "POST", body: io.MultiReader(strings.NewReader("x"))},
	} {
		var waits []time.Duration
		transport := &httplimit.Transport{Base: c.answer, Attempts: 3}
		transport.SleepWith(func(_ context.Context, wait time.Duration) error {
			waits = append(waits, wait)
			return nil
		})
		ctx, cancel := context.WithTimeout(t.Context(), cmp.Or(c.deadline, time.Hour))
		request, _ := http.NewRequestWithContext(ctx, c.method, "/", c.body)
		response, err := transport.RoundTrip(request)
		cancel()
		testenv.Must(t, err)
		response.Body.Close()
		within := func(wait, least time.Duration) bool {
			return wait >= least*time.Second && wait <= least*time.Second*3/2
		}
		if response.StatusCode != c.answer.status || !slices.EqualFunc(waits, c.seconds, within) {
			t.Errorf("%s: got %d after waiting %v", name, response.StatusCode, waits)
		}
	}
}

func TestCancellingEndsTheTransportsWait(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // The fixed response ignores the context, so only the wait can notice.
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
	_, err := (&httplimit.Transport{Base: fixedResponse{429, "100"}}).RoundTrip(request) //nolint:bodyclose // There is no response.
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
