package mcpcall

import (
	"crypto/sha256"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weir/weir/subjects"
)

const (
	// maxRounds is how many requests one charge pays for, which is as many as the official clients
	// make. Without it, a client could run a tool for ever by never giving it a usable answer.
	maxRounds = 10
	// maxPause is how long a user may take to answer before the next round is charged anew.
	maxPause = 15 * time.Minute
	// maxPausedPerCaller and maxPaused bound the calls that are remembered.
	maxPausedPerCaller = 100
	maxPaused          = 10_000
)

// Call identifies a tool call across its rounds.
type Call struct {
	Check     *subjects.Check
	Tool      string
	Arguments json.RawMessage
}

// Rounds remembers the paid calls whose tool has answered input_required, so that the request which
// brings the input is not charged again. T is what the owner needs to finish such a call.
//
// A client cannot forge a free round. Each answer of input_required pays for exactly one request,
// which must have the same caller, tool, arguments and requestState. Only this process knows of the
// answer, so a round that reaches another replica is charged as a new call.
//
// The zero value is ready to use.
type Rounds[T any] struct {
	// Abandoned, if set, is given each paused call that is forgotten without being resumed.
	Abandoned func(T)

	mu       sync.Mutex
	byCaller map[string][]*pausedCall[T] // oldest first
	size     int
}

type pausedCall[T any] struct {
	digest [sha256.Size]byte
	// requests is how many requests the call has had so far.
	requests int
	value    T
	expiry   *time.Timer
}

// Pause records that a call has answered input_required with this requestState. Call it before the
// client can see the answer. The round is what [Rounds.Resume] returned, or 0 for a first request.
func (r *Rounds[T]) Pause(call Call, requestState string, round int, value T) {
	paused := &pausedCall[T]{digest: call.digest(requestState), requests: round + 1, value: value}
	if paused.requests >= maxRounds {
		r.abandon(paused)
		return
	}
	caller := callerOf(call.Check)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.makeRoom(caller)
	if r.byCaller == nil {
		r.byCaller = map[string][]*pausedCall[T]{}
	}
	r.byCaller[caller] = append(r.byCaller[caller], paused)
	r.size++
	paused.expiry = time.AfterFunc(maxPause, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if at := slices.Index(r.byCaller[caller], paused); at >= 0 {
			r.abandon(r.remove(caller, at))
		}
	})
}

// Resume finds, and forgets, the paused call that a request continues. Ask only for a request that
// has a requestState or inputResponses. The round is the number of requests that the call has had
// before this one, so 0 means that there is no such call and that the request must be charged.
func (r *Rounds[T]) Resume(call Call, requestState string) (value T, round int) {
	caller, digest := callerOf(call.Check), call.digest(requestState)
	r.mu.Lock()
	defer r.mu.Unlock()
	at := slices.IndexFunc(r.byCaller[caller], func(paused *pausedCall[T]) bool { return paused.digest == digest })
	if at < 0 {
		return value, 0
	}
	paused := r.remove(caller, at)
	return paused.value, paused.requests
}

// makeRoom forgets one call if a bound is reached: the caller's own oldest if it has its full share,
// and otherwise the oldest of whoever has the most.
func (r *Rounds[T]) makeRoom(caller string) {
	if len(r.byCaller[caller]) < maxPausedPerCaller {
		if r.size < maxPaused {
			return
		}
		most := len(r.byCaller[caller])
		for other, calls := range r.byCaller {
			if len(calls) > most {
				caller, most = other, len(calls)
			}
		}
	}
	r.abandon(r.remove(caller, 0))
}

func (r *Rounds[T]) remove(caller string, at int) *pausedCall[T] {
	paused := r.byCaller[caller][at]
	paused.expiry.Stop()
	r.byCaller[caller] = slices.Delete(r.byCaller[caller], at, at+1)
	if len(r.byCaller[caller]) == 0 {
		delete(r.byCaller, caller)
	}
	r.size--
	return paused
}

// abandon calls the owner from a new goroutine, since the owner may wait for the network.
func (r *Rounds[T]) abandon(paused *pausedCall[T]) {
	if r.Abandoned != nil {
		go r.Abandoned(paused.value)
	}
}

func (c Call) digest(requestState string) [sha256.Size]byte {
	// A client may order and space the same arguments differently in each round. Arguments that are
	// not valid JSON stay as they are.
	arguments := jsontext.Value(c.Arguments).Clone()
	_ = arguments.Format(jsontext.ReorderRawObjects(true))
	return sha256.Sum256(framed(c.Check.Service, c.Check.Resource, c.Tool, string(arguments), requestState))
}
