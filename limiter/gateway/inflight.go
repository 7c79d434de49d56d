package gateway

import (
	"io"
	"net/http"
	"time"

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
