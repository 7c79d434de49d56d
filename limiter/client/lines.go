package client

import (
	"container/list"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/limiter/internal/advice"
	"github.com/weir/weir/subjects"
)

// This file holds what the callers of [Client.Wait] share: their lines, and the paces that they have learnt.

// maxRemembered bounds each map of what is known about callers. A full one is emptied, and learnt again.
const maxRemembered = 4096

func remember[V any](known *map[string]V, key string, value V) {
	if _, has := (*known)[key]; *known == nil || (!has && len(*known) >= maxRemembered) {
		*known = map[string]V{}
	}
	(*known)[key] = value
}

func callerOf(c *subjects.Check) string {
	return fmt.Sprintf("%q", []any{
		c.Resource, c.Service, c.Operation, c.User, c.Token, c.APIKey, c.Tenant, c.Node, c.IP, c.Account, c.Tier, c.Scopes, c.Attrs,
	})
}

// lines keeps callers in order: only the first in a line asks Weir. A caller's line is its own until it is
// refused. From then on it is that of the counter which refused it, whoever else waits for that.
type lines struct {
	mu        sync.Mutex
	byName    map[string]*line
	refusedBy map[string]string
}

// line lasts for as long as anyone is in it.
type line struct {
	name   string
	places list.List
	state  lineState
}

// lineState is what the first in line has learnt for those behind.
type lineState struct {
	// spare is how many callers may ask without waiting for the answer to the one before.
	spare int64
	// refused says that the line is waiting for its limit, so a further refusal is no new hit.
	refused bool
	// hopeless says that a caller has used up its attempts, so the others try only once.
	hopeless    bool
	asleepUntil time.Time
	// Until silentUntil Weir is not asked, since a time-out for each caller in turn would be slower than any pace.
	silentUntil time.Time
}

type place struct {
	element *list.Element
	// first is closed when nobody is ahead. queued says that somebody was.
	first  chan struct{}
	queued bool
}

func (l *lines) nameFor(caller string) string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if counter := l.refusedBy[caller]; l.byName[caller] == nil && l.byName[counter] != nil {
		return counter
	}
	return caller
}

func (l *lines) remember(caller, counter string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	remember(&l.refusedBy, caller, counter)
}

// join takes the last place in a line. If that line is not worth joining, it returns an empty one and no place.
func (l *lines) join(name string, worthIt func(*lineState) bool) (*line, *place) {
	l.mu.Lock()
	defer l.mu.Unlock()
	joined := l.byName[name]
	switch {
	case joined == nil:
		if joined = (&line{name: name}); l.byName == nil {
			l.byName = map[string]*line{}
		}
		l.byName[name] = joined
	case !worthIt(&joined.state):
		return &line{name: name}, nil
	}
	p := &place{first: make(chan struct{}), queued: joined.places.Len() > 0}
	if p.element = joined.places.PushBack(p); !p.queued {
		close(p.first)
	}
	return joined, p
}

func (l *lines) leave(from *line, p *place) {
	l.mu.Lock()
	defer l.mu.Unlock()
	wasFirst := from.places.Front() == p.element
	from.places.Remove(p.element)
	if next := from.places.Front(); next == nil {
		delete(l.byName, from.name)
	} else if wasFirst {
		from.state.asleepUntil = time.Time{}
		close(next.Value.(*place).first)
	}
}

func (l *lines) update(of *line, change func(*lineState)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change(&of.state)
}

func (l *lines) isAlone(in *line) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return in.places.Len() <= 1
}

const (
	// unknownGap spaces the calls of which nothing was known when Weir went away.
	unknownGap = 100 * time.Millisecond
	// A client's share of a rule is judged from about its last spacingMemory turns, once it has had leastSpacings,
	// and is taken to be at least 1/mostSharers.
	spacingMemory, leastSpacings, mostSharers = 50, 5, 16
)

// paces keeps the pace of each counter, for the time when Weir or Redis is away.
type paces struct {
	mu sync.Mutex
	// known has them by counter, by caller and by resource. The last serves a caller who is new.
	known map[string]*pace
}

type pace struct {
	counter string
	// gap is the rule's. spacing is the average between this client's turns while it had a backlog, which is
	// longer if other processes share the rule.
	gap, spacing time.Duration
	spacings     int
	// last is when the latest call was let go.
	last time.Time
}

func gapOf(p *subjects.Pace) time.Duration { return time.Duration(p.GapMicros) * time.Microsecond }

// book returns how long an admitted call waits, and its counter. It is not booked if nothing has counted it and
// that wait is past the horizon.
func (p *paces) book(caller string, admitted *subjects.Decision, now time.Time, horizon time.Duration) (wait time.Duration, counter string, booked bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	known, wait := p.learn(caller, admitted), advice.Millis(admitted.DelayMS)
	switch {
	case admitted.Degraded:
		gap := known.gap
		if known.spacings >= leastSpacings {
			gap = min(max(gap, known.spacing), mostSharers*gap)
		}
		if wait = max(wait, known.last.Add(gap).Sub(now)); wait > horizon && admitted.Pace == nil {
			return wait, known.counter, false
		}
	case wait > 0 && now.Sub(known.last) <= wait:
		known.spacings = min(known.spacings+1, spacingMemory)
		known.spacing += (now.Add(wait).Sub(known.last) - known.spacing) / time.Duration(known.spacings)
	default:
		known.spacing, known.spacings = 0, 0
	}
	if leaves := now.Add(wait); leaves.After(known.last) || !admitted.Degraded {
		known.last = leaves
	}
	return wait, known.counter, true
}

// learn returns the pace of a decision, or the best that is known if it has none. The caller holds mu.
func (p *paces) learn(caller string, admitted *subjects.Decision) *pace {
	resource := "resource " + strings.ToLower(admitted.Resource)
	known := p.known[caller]
	switch {
	case admitted.Pace != nil:
		if known = p.known[admitted.Pace.Counter]; known == nil {
			known = &pace{counter: admitted.Pace.Counter}
			remember(&p.known, known.counter, known)
		}
		known.gap = gapOf(admitted.Pace)
		remember(&p.known, resource, known)
	case !admitted.Degraded: // No rule limits it.
		known = &pace{counter: caller}
	case known != nil:
		return known
	default:
		if p.known[resource] == nil {
			remember(&p.known, resource, &pace{counter: resource, gap: unknownGap})
		}
		return p.known[resource]
	}
	remember(&p.known, caller, known)
	return known
}
