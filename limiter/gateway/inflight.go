package gateway

import (
	"context"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/limiter/internal/route"
	"github.com/weir/weir/subjects"
)

// This file holds requests to the concurrency rules. A place is the lease of a request that is not a stream. It is
// asked for only if such a rule may apply, and losing it does not cut the request off.

const placeRetryAfter = time.Second

// takeLeaseFor takes a stream's lease, or any other request's place.
func (a *admission) takeLeaseFor(match route.Match) bool {
	if match.Route.Stream {
		return a.takeLease(match.Check)
	}
	return a.takePlace(match.Check)
}

func (a *admission) takePlace(check subjects.Check) bool {
	decision, err := a.askForPlace(check)
	return (err == nil && decision.Allowed && decision.Reset == 0) || a.accept(&decision, err)
}

func (a *admission) askForPlace(check subjects.Check) (subjects.Decision, error) {
	check.Node, check.Cost, check.Units = a.host, 0, nil
	if !a.rules.routes.MayNeedLease(check) {
		return subjects.Decision{Allowed: true}, nil
	}
	place, err := a.rules.client.Acquire(withSpanOf(a.background, a.r), check)
	if err != nil {
		return subjects.Decision{}, err
	}
	a.places = append(a.places, place)
	decision := place.Decision
	if decision.Reason == subjects.Limited {
		// The limiter's wait is until a lease would expire, but a request ends long before that.
		now := a.Now()
		decision.RetryAfterMS, decision.Reset = placeRetryAfter.Milliseconds(), now.Add(placeRetryAfter).Unix()
		decision.Headers = advice.Headers(&decision, advice.Quota{Concurrent: true}, now)
	}
	return decision, nil
}

// forwardInPlace is [admission.forward] for a request that may hold a place. Most apps work on when their client has
// left, so such a request runs on until the app answers: otherwise hanging up would be a way round the limit. The
// answer is the response's header, so that a stream ends with its client, or with toEnd the whole response.
func (a *admission) forwardInPlace(edit func(*http.Response) error, toEnd bool) {
	counts := func(place *client.Lease) bool { return place.Decision.Reset != 0 }
	if a.lease != nil || !slices.ContainsFunc(a.places, counts) || a.r.Context().Err() != nil {
		a.forward(edit)
		return
	}
	answered := make(chan struct{})
	defer a.outliveClient(answered)()
	a.forward(func(response *http.Response) error {
		if toEnd {
			response.Body = readToEnd{response.Body}
		} else {
			close(answered)
		}
		if edit == nil {
			return nil
		}
		return edit(response)
	})
}

// outliveClient keeps the request going if its client leaves, until answered is closed or [Bounds.Abandoned] has passed.
func (a *admission) outliveClient(answered <-chan struct{}) (end func()) {
	ofClient := a.r.Context()
	ctx, cancel := context.WithCancel(context.WithoutCancel(ofClient))
	a.r = a.r.WithContext(ctx)
	stop := context.AfterFunc(ofClient, func() {
		select {
		case <-answered:
		case <-time.After(a.Bounds.Abandoned):
		case <-a.background.Done():
		case <-ctx.Done():
		}
		cancel()
	})
	return func() { stop(); cancel() }
}

// readToEnd is a body that is read whole, whether or not anyone wants it.
type readToEnd struct{ io.ReadCloser }

func (b readToEnd) Close() error {
	_, _ = io.Copy(io.Discard, b.ReadCloser) // A body that breaks off has ended too.
	return b.ReadCloser.Close()
}

// releasePlaces may be called again.
func (a *admission) releasePlaces() {
	for _, place := range a.places {
		place.Release()
	}
}

// releasePlacesAtEnd frees the places before the client has the last byte of a response of known length, or its
// next request could find them taken. Any other response ends only when its handler has.
func (a *admission) releasePlacesAtEnd(response *http.Response) {
	switch {
	case len(a.places) == 0, response.StatusCode == http.StatusSwitchingProtocols:
	case response.ContentLength == 0, a.r.Method == http.MethodHead:
		a.releasePlaces()
	case response.ContentLength > 0:
		response.Body = &endingBody{response.Body, response.ContentLength, a.releasePlaces}
	}
}

// endingBody calls a function when its last byte has been read.
type endingBody struct {
	io.ReadCloser
	left  int64
	ended func()
}

func (b *endingBody) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	if b.left -= int64(n); b.left == 0 {
		b.ended()
	}
	return n, err
}
