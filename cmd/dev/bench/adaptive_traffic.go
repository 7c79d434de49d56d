package main

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"golang.org/x/sync/semaphore"

	"github.com/weir/weir/internal/retry"
)

const (
	// patience is how long a caller waits for its answer.
	patience = 6 * time.Second
	// A run is given up if a call is sent more than mostLateness after its time.
	mostLateness = time.Second
)

var errTooBusy = errors.New("this machine is too busy to send the calls on time, so the figures would mean nothing")

// backend serves a few calls at a time, and queues the rest in order.
type backend struct {
	places *semaphore.Weighted
	// placesPerCall grows to take workers away.
	placesPerCall atomic.Int64
}

func newBackend() *backend { return &backend{places: semaphore.NewWeighted(workers)} }

func (b *backend) setWorkers(count int) { b.placesPerCall.Store(int64(workers / count)) }

func (b *backend) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	places := b.placesPerCall.Load()
	if b.places.Acquire(r.Context(), places) != nil {
		return // The caller has given up.
	}
	defer b.places.Release(places)
	time.Sleep(workTime)
}

// call is what became of one request.
type call struct {
	// sent is counted from the start of the first phase.
	sent, took time.Duration
	spared     bool
	// status is 0 if the caller gave up. Limit is the one that the response showed.
	status, limit int
}

// offer sends calls at random moments through all the phases, whatever becomes of the earlier ones.
func offer(ctx context.Context, url string, service *backend) ([]call, error) {
	tokens := map[bool]string{}
	for spared, plan := range map[bool]string{false: "default", true: "premium"} {
		token, err := jwt.NewWithClaims(jwt.SigningMethodHS256, jwt.MapClaims{"sub": plan, "plan": plan}).SignedString([]byte(jwtSecret))
		if err != nil {
			return nil, err
		}
		tokens[spared] = token
	}
	client := &http.Client{Timeout: patience, Transport: &http.Transport{MaxIdleConnsPerHost: 256}}
	defer client.CloseIdleConnections()

	random := rand.New(rand.NewPCG(1, 1))
	var calls []call
	for at := time.Duration(0); at < phaseLength*time.Duration(len(phases)); at += time.Duration(random.ExpFloat64() / offered * float64(time.Second)) {
		calls = append(calls, call{sent: at, spared: random.Float64() < sparedRate/offered})
	}
	var callers sync.WaitGroup
	defer callers.Wait()
	started := time.Now()
	for i := range calls {
		c := &calls[i]
		if err := retry.Sleep(ctx, c.sent-time.Since(started)); err != nil {
			return nil, err
		}
		if time.Since(started)-c.sent > mostLateness {
			return nil, errTooBusy
		}
		service.setWorkers(phases[c.sent/phaseLength].workers)
		callers.Go(func() {
			c.status, c.limit = get(ctx, client, url, tokens[c.spared])
			c.took = time.Since(started) - c.sent
		})
	}
	return calls, nil
}

func get(ctx context.Context, client *http.Client, url, token string) (status, limit int) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, 0
	}
	request.Header.Set("Authorization", "Bearer "+token)
	response, err := client.Do(request)
	if err != nil {
		return 0, 0
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body) // This lets the connection be used again.
	limit, _ = strconv.Atoi(response.Header.Get("X-RateLimit-Limit"))
	return response.StatusCode, limit
}
