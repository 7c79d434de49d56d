package mcpcall

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/nats-io/nats.go"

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
	// handOverTimeout is how long another replica may take to hand a call over.
	handOverTimeout = time.Second
)

// Call identifies a tool call across its rounds. It holds nothing of the request, which may be large.
type Call struct {
	// nc leads to the Weir that has charged the call, and to the other replicas that use that Weir.
	nc     *nats.Conn
	caller string
	digest [sha256.Size]byte
}

// NewCall identifies a call by its caller, its tool and its arguments.
func NewCall(nc *nats.Conn, c *subjects.Check, tool string, arguments json.RawMessage) Call {
	// A client may order and space the same arguments differently in each round. Arguments that are
	// not valid JSON stay as they are.
	ordered := jsontext.Value(arguments).Clone()
	_ = ordered.Format(jsontext.ReorderRawObjects(true), AllowLoneSurrogates)
	caller, content := callerOf(c), sha256.Sum256(ordered)
	return Call{nc, caller, sha256.Sum256(framed(caller, c.Service, c.Resource, tool, string(content[:])))}
}

// key names one round of the call, in a form that fits a subject.
func (c Call) key(requestState string) string {
	digest := sha256.Sum256(framed(string(c.digest[:]), requestState))
	return hex.EncodeToString(digest[:])
}

// Rounds remembers the paid calls whose tool has answered input_required, so that the request which
// brings the input is not charged again. T is what the owner needs to finish such a call, and must encode as JSON.
//
// A client cannot forge a free round. Each answer of input_required pays for exactly one request,
// which must have the same caller, tool, arguments and requestState. If that request reaches another replica,
// this one hands the call over: it listens on a subject for each paused call, and answers there once.
type Rounds[T any] struct {
	// SubjectPrefix starts those subjects.
	SubjectPrefix string
	// Abandoned, if set, is given each paused call that is forgotten without being resumed.
	Abandoned func(T)

	mu       sync.Mutex
	byCaller map[string][]*pausedCall[T] // oldest first
	size     int
}

type pausedCall[T any] struct {
	// Requests is how many requests the call has had so far.
	Requests int `json:"requests"`
	Value    T   `json:"value"`

	nc     *nats.Conn
	key    string
	expiry *time.Timer
	// offer is nil if the connection was closed.
	offer *nats.Subscription
}

// Pause records that a call has answered input_required with this requestState. Call it before the
// client can see the answer. The round is what [Rounds.Resume] returned, or 0 for a first request.
func (r *Rounds[T]) Pause(call Call, requestState string, round int, value T) {
	paused := &pausedCall[T]{Requests: round + 1, Value: value, nc: call.nc, key: call.key(requestState)}
	if paused.Requests >= maxRounds {
		r.abandon(paused)
		return
	}
	take := func() bool { return r.take(call.caller, func(p *pausedCall[T]) bool { return p == paused }) != nil }
	r.mu.Lock()
	r.makeRoom(call.caller)
	if r.byCaller == nil {
		r.byCaller = map[string][]*pausedCall[T]{}
	}
	r.byCaller[call.caller] = append(r.byCaller[call.caller], paused)
	r.size++
	paused.expiry = time.AfterFunc(maxPause, func() {
		if take() {
			r.abandon(paused)
		}
	})
	// Without the subscription, or if an answer is lost, a round on another replica is charged as a new call.
	paused.offer, _ = call.nc.QueueSubscribe(r.SubjectPrefix+paused.key, "replicas", func(request *nats.Msg) {
		var answer []byte
		if take() {
			answer, _ = json.Marshal(paused)
		}
		_ = request.Respond(answer)
	})
	r.mu.Unlock()
	if call.nc.IsConnected() {
		_ = call.nc.FlushTimeout(handOverTimeout) // NATS must know of the subscription before the client can go on.
	}
}

// Resume finds, and forgets, the paused call that a request continues. Ask only for a request that
// has a requestState or inputResponses. The round is the number of requests that the call has had
// before this one, so 0 means that there is no such call and that the request must be charged.
func (r *Rounds[T]) Resume(ctx context.Context, call Call, requestState string) (value T, round int) {
	key := call.key(requestState)
	if paused := r.take(call.caller, func(p *pausedCall[T]) bool { return p.key == key && p.nc == call.nc }); paused != nil {
		return paused.Value, paused.Requests
	}
	if !call.nc.IsConnected() {
		return value, 0
	}
	// Once the other replica has let go of the call, only this one can close its account.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), handOverTimeout)
	defer cancel()
	var handed pausedCall[T]
	answer, err := call.nc.RequestWithContext(ctx, r.SubjectPrefix+key, nil)
	if err != nil || json.Unmarshal(answer.Data, &handed) != nil || handed.Requests < 1 {
		return value, 0
	}
	return handed.Value, handed.Requests
}

// take removes the first of a caller's paused calls that fits. It returns nil if none does.
func (r *Rounds[T]) take(caller string, fits func(*pausedCall[T]) bool) *pausedCall[T] {
	r.mu.Lock()
	defer r.mu.Unlock()
	if at := slices.IndexFunc(r.byCaller[caller], fits); at >= 0 {
		return r.remove(caller, at)
	}
	return nil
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
	_ = paused.offer.Unsubscribe() // It fails only if there is nothing left to end.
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
		go r.Abandoned(paused.Value)
	}
}
