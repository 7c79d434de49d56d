package gateway

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
	"github.com/weir/weir/limiter/internal/fair"
)

// freeBodyBytes is what any request may hold outside the budget, so that small ones pass however full that is.
// The bound on connections bounds these.
const freeBodyBytes = 16 << 10

var errNoRoom = errors.New("too many large requests are being sent at once")

// steadyBody is a request's body that may take as long as it needs, provided that it never stalls.
type steadyBody struct {
	io.ReadCloser
	controller *http.ResponseController
	stall      time.Duration
	ended      bool
}

// withSteadyBody returns a copy of the request, since net/http still needs the body that it made.
func withSteadyBody(w http.ResponseWriter, r *http.Request, stall time.Duration) *http.Request {
	body := &steadyBody{ReadCloser: r.Body, controller: http.NewResponseController(w), stall: stall}
	body.renewDeadline() // This covers a refused request too, whose body net/http reads and throws away.
	r = r.WithContext(r.Context())
	r.Body = body
	return r
}

func (b *steadyBody) renewDeadline() {
	_ = b.controller.SetReadDeadline(time.Now().Add(b.stall)) // The read reports a broken connection.
}

func (b *steadyBody) Read(into []byte) (int, error) {
	if b.ended {
		return 0, io.EOF // A deadline that was set now would end a long response.
	}
	b.renewDeadline()
	n, err := b.ReadCloser.Read(into)
	b.ended = errors.Is(err, io.EOF)
	return n, err
}

// bodyBudget bounds the memory for all the bodies that the proxy looks into, and shares it among addresses.
type bodyBudget struct {
	mu     sync.Mutex
	shares *fair.Shares
	// arriving holds the room of the bodies that are still being read. Those can be made to give way.
	arriving map[*room]struct{}
}

func newBodyBudget(size int) *bodyBudget {
	return &bodyBudget{shares: fair.NewShares(size/4, size), arriving: map[*room]struct{}{}}
}

// room is one body's part of the budget.
type room struct {
	budget *bodyBudget
	owner  fair.Owner
	// interrupt ends the read of a body that is arriving. It is nil for a response.
	interrupt func()
	evicted   atomic.Bool
	size      int // guarded by the budget's lock
}

// roomFor returns an empty room, which counts towards the share of a client's address.
func (b *bodyBudget) roomFor(ip string) *room {
	address, _ := netip.ParseAddr(ip) // The gateway wrote it.
	return &room{budget: b, owner: fair.Named(check.ClientNetwork(address).String())}
}

// grow makes room for so many bytes in all, and says whether it could. For a client that holds little, it
// cuts off the unfinished bodies of those who hold much, or they could keep the budget by never finishing.
func (r *room) grow(total int) bool {
	if total <= freeBodyBytes {
		return true
	}
	b := r.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	more := total - freeBodyBytes - r.size
	if more <= 0 {
		return true
	}
	for !b.shares.Take(r.owner, more) {
		if !b.evictFor(r.owner) {
			return false
		}
	}
	r.size += more
	if r.interrupt != nil {
		b.arriving[r] = struct{}{}
	}
	return true
}

func (b *bodyBudget) evictFor(owner fair.Owner) bool {
	if b.shares.AboveAverage(owner) {
		return false
	}
	for other := range b.arriving {
		if b.shares.AboveAverage(other.owner) {
			other.evicted.Store(true)
			other.interrupt()
			other.releaseLocked()
			return true
		}
	}
	return false
}

// arrived says that the body is no longer being read, so that nobody interrupts its connection.
func (r *room) arrived() {
	r.budget.mu.Lock()
	defer r.budget.mu.Unlock()
	delete(r.budget.arriving, r)
}

// release gives the room back. It may be called again.
func (r *room) release() {
	r.budget.mu.Lock()
	defer r.budget.mu.Unlock()
	r.releaseLocked()
}

func (r *room) releaseLocked() {
	delete(r.budget.arriving, r)
	if r.size > 0 {
		r.budget.shares.Release(r.owner, r.size)
		r.size = 0
	}
}

// heldBody is the start of a request's body, or all of it, in memory.
type heldBody struct {
	*room
	data  []byte
	whole bool
	// rest is where more of it comes from.
	rest io.ReadCloser
}

// holdBody begins to take the request's body into memory, for the client at ip. The caller must release it.
func (a *admission) holdBody(ip string) *heldBody {
	body := &heldBody{room: a.bodies.roomFor(ip), rest: a.r.Body}
	controller := http.NewResponseController(a.w)
	body.interrupt = func() { _ = controller.SetReadDeadline(time.Now()) } // It fails only if the client has gone.
	return body
}

// readWhole reads all of a body, or rejects the request if that has more than limit bytes.
func (a *admission) readWhole(body *heldBody, limit int) bool {
	if !a.readUntil(body, limit+1, func([]byte) bool { return false }) {
		return false
	}
	if len(body.data) > limit {
		return a.rejectUnread(http.StatusRequestEntityTooLarge, fmt.Sprintf("the body may have up to %d bytes", limit))
	}
	return true
}

// readUntil reads on until the body ends, or limit bytes are held, or enough says so of a new piece.
func (a *admission) readUntil(body *heldBody, limit int, enough func(piece []byte) bool) bool {
	if length := a.r.ContentLength; length >= 0 && length < int64(limit) {
		limit = int(length) + 1 // The read that finds the end needs a byte of room too.
	}
	err := body.fill(limit, enough)
	body.arrived()
	switch {
	case errors.Is(err, errNoRoom), body.evicted.Load():
		a.w.Header().Set("Retry-After", "1")
		return a.rejectUnread(http.StatusTooManyRequests, errNoRoom.Error())
	case err != nil:
		return a.rejectUnread(upstream.WhyUnreadable(a.r))
	}
	return true
}

func (a *admission) rejectUnread(status int, detail string) bool {
	if a.r.ProtoMajor == 1 {
		a.w.Header().Set("Connection", "close") // Otherwise net/http would wait for the rest of the body.
	}
	return a.reject(status, detail)
}

// fill takes room as the bytes arrive, so that a length which is only claimed holds none.
func (b *heldBody) fill(limit int, enough func([]byte) bool) error {
	for !b.whole && len(b.data) < limit && !b.evicted.Load() {
		held := len(b.data)
		if held == cap(b.data) {
			size := min(limit, max(2*held, freeBodyBytes))
			if !b.grow(size) {
				return errNoRoom
			}
			b.data = append(make([]byte, 0, size), b.data...)
		}
		n, err := b.rest.Read(b.data[held:cap(b.data)])
		b.data, b.whole = b.data[:held+n], errors.Is(err, io.EOF)
		if err != nil && !b.whole {
			return err
		}
		if enough(b.data[held:]) {
			break
		}
	}
	return nil
}

// passOn makes the request's body the given data, which replaces what is held, and then whatever has not been
// read. The memory is given back as soon as the app has the data, however long it then takes to answer.
func (a *admission) passOn(body *heldBody, data []byte) {
	a.r, a.bodyInMemory, body.data = a.r.Clone(a.r.Context()), body.whole, nil
	parts := []io.Reader{bytes.NewReader(data), whenReached(body.release)} // A MultiReader drops each part that has ended.
	if body.whole {
		a.r.ContentLength, a.r.TransferEncoding = int64(len(data)), nil
	} else {
		parts = append(parts, body.rest)
	}
	a.r.Body = io.NopCloser(io.MultiReader(parts...))
}

// whenReached is an empty reader that calls a function.
type whenReached func()

func (f whenReached) Read([]byte) (int, error) {
	f()
	return 0, io.EOF
}
