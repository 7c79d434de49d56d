package overrides

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/calendar"
	"github.com/weir/weir/internal/policy"
)

const (
	// maxEarlierDays is how many of a tenant's earlier cycle days are remembered.
	maxEarlierDays = 50
	// concurrentWrites bounds the writes in flight when many entries are rewritten.
	concurrentWrites = 32
	// notingTimeout is the longest that writing them may hold up a start or a reload.
	notingTimeout = 10 * time.Second
	// newBucketAge is how much older than this replica the bucket can be, and still have been made
	// by a role that started together with it.
	newBucketAge = 5 * time.Second
)

// cycleHistory is what the bucket holds of a tenant's cycle day, besides the day that an operator set.
//
// A new day must keep what the running period used, so Weir has to know when the day changed. A policy
// file does not say that, which is why the limiters note its days here too. The entry is apart from the
// tenant's tier, so that it outlasts a temporary tier.
type cycleHistory struct {
	PolicyDay int                   `json:"policy_day,omitempty"`
	Earlier   []calendar.EarlierDay `json:"earlier,omitempty"`
}

func cycleOf(tenant string) Change { return Change{Kind: cycle, Setting: Setting{Tenant: tenant}} }

// day is the cycle day in force.
func (e *entry) day() int { return cmp.Or(e.CycleDay, e.PolicyDay, 1) }

func (e *entry) parseCycle() (*calendar.Cycle, error) {
	outOfRange := func(earlier calendar.EarlierDay) bool { return earlier.Day < 1 || earlier.Day > calendar.LastCycleDay }
	if outOfRange(calendar.EarlierDay{Day: e.day()}) || slices.ContainsFunc(e.Earlier, outOfRange) {
		return nil, errors.New("a cycle day is not from 1 to 31")
	}
	if len(e.Earlier) == 0 {
		return calendar.Steady(e.day()), nil
	}
	return &calendar.Cycle{Day: e.day(), Earlier: e.Earlier}, nil
}

// rememberDay notes that the day was another until now.
func (e *entry) rememberDay(before int, now time.Time) {
	if before == e.day() {
		return
	}
	if n := len(e.Earlier); n > 0 && now.Before(e.Earlier[n-1].Until) { // Another replica's clock is ahead.
		now = e.Earlier[n-1].Until
	}
	kept := e.Earlier[max(0, len(e.Earlier)+1-maxEarlierDays):]
	e.Earlier = append(slices.Clone(kept), calendar.EarlierDay{Day: before, Until: now})
}

// Cycle returns the day on which the tenant's months begin, and those on which they used to.
func (s *Set) Cycle(p *policy.Policy, tenant string) *calendar.Cycle {
	if live := s.find(target{kind: cycle, by: byTenant, name: tenant}, time.Time{}); live != nil {
		return live.cycle
	}
	if s.notesPolicyDays.Load() {
		return calendar.Steady(1) // A day that the policy has only just been given applies once it is noted.
	}
	return calendar.Steady(p.Tenants[tenant].CycleDay)
}

// OwnCycleDay returns the cycle day that an operator gave the tenant, or 0.
func (s *Set) OwnCycleDay(tenant string) int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.ownCycleDay(tenant)
}

func (c *contents) ownCycleDay(tenant string) int {
	if tier := c.byTarget[target{kind: Tier, by: byTenant, name: tenant}]; tier != nil && tier.SetsDay != nil {
		return *tier.SetsDay
	}
	return c.dayInHistory(tenant)
}

func (c *contents) dayInHistory(tenant string) int {
	if live := c.byTarget[target{kind: cycle, by: byTenant, name: tenant}]; live != nil {
		return live.CycleDay
	}
	return 0
}

// noteLag records whether the tenant's history has yet to follow the day that was given with its tier.
func (c *contents) noteLag(tenant string) {
	if c.ownCycleDay(tenant) != c.dayInHistory(tenant) {
		c.lagging[tenant] = true
	} else {
		delete(c.lagging, tenant)
	}
}

// followDay puts in force the day that was given with the tenant's tier. If that fails, the change is still
// made, since every limiter's monitor tries until one succeeds.
func (l *Live) followDay(ctx context.Context, tenant string) {
	ctx, cancel := context.WithTimeout(ctx, contestTimeout)
	defer cancel()
	_ = l.rewrite(ctx, cycleOf(tenant), func(d *draft) (verdict, error) {
		before, day := d.day(), l.OwnCycleDay(tenant)
		if d.CycleDay == day {
			return leave, nil
		}
		d.CycleDay = day
		d.rememberDay(before, d.Since)
		return replace, nil
	})
}

// NoteCycleDays puts a policy's cycle days in force on every replica. A limiter calls it with its first
// policy, and before it takes up each later one. What fails here is tried again in the background.
func (l *Live) NoteCycleDays(ctx context.Context, p *policy.Policy) error {
	l.noting.Lock()
	defer l.noting.Unlock()
	l.notesPolicyDays.Store(true)
	l.policy = p
	return l.noteCycleDays(ctx)
}

// retryCycleDays notes the policy's days if that failed before, or if the bucket has been replaced. It also
// completes an operator's change of day that was left half written.
func (l *Live) retryCycleDays(ctx context.Context, w *watch) {
	if !l.noting.TryLock() {
		return
	}
	defer l.noting.Unlock()
	if l.policy == nil {
		return
	}
	l.mu.RLock()
	lagging := slices.Collect(maps.Keys(l.lagging))
	l.mu.RUnlock()
	for _, tenant := range lagging {
		l.followDay(ctx, tenant)
	}
	if l.notingFailed || !l.notedIn.Equal(w.created) {
		_ = l.noteCycleDays(ctx) // The first failure was reported, and the monitor calls this again.
	}
}

func (l *Live) noteCycleDays(ctx context.Context) error {
	// In a new bucket no period has begun under another day, so the policy's days have always held.
	bucketCreated := l.current.Load().created
	isChange := l.notedIn.Equal(bucketCreated) || bucketCreated.Before(l.started.Add(-newBucketAge))

	ctx, cancel := context.WithTimeout(ctx, notingTimeout)
	defer cancel()
	writes, ctx := errgroup.WithContext(ctx)
	writes.SetLimit(concurrentWrites)
	for tenant, day := range l.unnotedDays(l.policy) {
		writes.Go(func() error {
			return l.rewrite(ctx, cycleOf(tenant), func(e *draft) (verdict, error) {
				if e.PolicyDay == day {
					return leave, nil
				}
				before, known := e.day(), e.PolicyDay+e.CycleDay+len(e.Earlier) > 0
				e.PolicyDay = day
				if isChange || known {
					e.rememberDay(before, e.Since)
				}
				return replace, nil
			})
		})
	}
	err := writes.Wait()
	l.notingFailed = err != nil
	if err != nil {
		return fmt.Errorf("note the policy's cycle days: %w", err)
	}
	l.notedIn = bucketCreated
	return nil
}

// unnotedDays returns the policy's day, or 0, for each tenant of which the bucket has another.
func (s *Set) unnotedDays(p *policy.Policy) map[string]int {
	days := map[string]int{}
	for id, tenant := range p.Tenants {
		if tenant.CycleDay != 0 {
			days[id] = tenant.CycleDay
		}
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for about, live := range s.byTarget {
		if about.kind != cycle {
			continue
		}
		days[about.name] = p.Tenants[about.name].CycleDay
		if days[about.name] == live.PolicyDay {
			delete(days, about.name)
		}
	}
	return days
}
