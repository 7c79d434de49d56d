package overrides

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nuid"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/subjects"
)

// An operator's act is written to the bucket together with its audit event, which is taken out again once the event
// stream has it. So if the limiter dies in between, any other, or its successor, finds the event. They all send it
// under one id, by which JetStream stores it once.

const (
	// auditInterval is how often a limiter looks for the events that others have left.
	auditInterval = time.Second
	// maxUnaudited is how many events an entry holds while none can be stored. Older ones wait in memory alone.
	maxUnaudited = 20
)

// longAgo is the end of an entry that is not in force, and stays only for what else it holds.
var longAgo = time.Unix(1, 0).UTC()

// Auditor stores operators' acts.
type Auditor interface {
	Emit(events.Event)
	StoreActs(context.Context) error
}

// auditing is how a replica that takes operators' requests records them.
type auditing struct {
	record func(events.Event, Change)
	wake   chan struct{}
}

// Audit has every later act audited, until stop is called. Record is given those that this replica makes, and must
// emit them. Call it before any request is taken.
func (l *Live) Audit(auditor Auditor, record func(act events.Event, about Change)) (stop func()) {
	l.auditing = &auditing{record, make(chan struct{}, 1)}
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		var emitted map[string]bool
		for tick, last := time.Tick(auditInterval), false; !last; {
			select {
			case <-stopping:
				last = true
			case <-l.auditing.wake:
			case <-tick:
			}
			emitted = l.finishAudits(auditor, emitted)
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}

// audited is [Live.rewrite] for an edit that sets its draft's act whenever the change is, or may be, its own work.
func (l *Live) audited(ctx context.Context, about Change, edit func(*draft) (verdict, error)) error {
	if l.auditing == nil {
		return l.rewrite(ctx, about, edit)
	}
	id, act := nuid.Next(), events.Event{}
	err := l.rewrite(ctx, about, func(d *draft) (verdict, error) {
		now := d.Since
		d.act = act
		wanted, err := edit(d)
		if act = d.act; err != nil || wanted == leave {
			return wanted, err
		}
		if wanted == erase {
			wanted, d.Until = replace, longAgo
		}
		if d.Unaudited = nil; d.old != nil {
			others := withoutActs(d.old.Unaudited, map[string]bool{id: true})
			d.Unaudited = others[max(0, len(others)+1-maxUnaudited):]
		}
		stored := act
		stored.ID, stored.Time = id, now
		d.Unaudited = append(d.Unaudited, stored)
		return wanted, nil
	})
	if err == nil && act.Act != "" {
		act.ID = id
		l.auditing.record(act, about)
		select {
		case l.auditing.wake <- struct{}{}:
		default:
		}
	}
	return err
}

// finishAudits stores the events that entries hold, and takes them out. What fails is left to the next call. It
// returns their ids, so that an outage does not fill the auditor with copies.
func (l *Live) finishAudits(auditor Auditor, emittedBefore map[string]bool) (emitted map[string]bool) {
	l.mu.RLock()
	entries := slices.Collect(maps.Keys(l.unaudited))
	l.mu.RUnlock()
	slices.SortFunc(entries, func(a, b *parsedChange) int { return cmp.Compare(a.revision, b.revision) })
	emitted = map[string]bool{}
	for _, e := range entries {
		for _, act := range e.Unaudited {
			if emitted[act.ID] = true; !emittedBefore[act.ID] {
				auditor.Emit(act)
			}
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), answerTimeout)
	defer cancel()
	if len(entries) == 0 || auditor.StoreActs(ctx) != nil {
		return emitted
	}
	var writes errgroup.Group
	writes.SetLimit(concurrentWrites)
	for _, e := range entries {
		writes.Go(func() error { return l.dropActs(ctx, e.Change, emitted) })
	}
	_ = writes.Wait()
	return emitted
}

func (l *Live) dropActs(ctx context.Context, about Change, stored map[string]bool) error {
	return l.rewrite(ctx, about, func(d *draft) (verdict, error) {
		left := withoutActs(d.Unaudited, stored)
		if len(left) == len(d.Unaudited) {
			return leave, nil
		}
		d.entry = d.old.entry
		if d.Unaudited = left; len(left) == 0 && d.Until.Equal(longAgo) && d.SetsDay == nil {
			return erase, nil
		}
		return replace, nil
	})
}

func withoutActs(acts []events.Event, ids map[string]bool) []events.Event {
	return slices.DeleteFunc(slices.Clone(acts), func(act events.Event) bool { return ids[act.ID] })
}

// actOn describes the setting or unsetting of a change, by the operator who is named in asked.
func actOn(change Change, verb string, asked Setting) events.Event {
	event := events.OperatorAct(string(change.Kind)+"."+verb, asked.By, asked.Reason)
	event.Tenant, event.User, event.Rule, event.Detail = change.Tenant, change.User, change.Rule, change.Tier+change.Limit
	switch {
	case change.IP != "": // The audit log holds no addresses. The service log has this one.
		event.Detail, event.AddressFingerprint = "a network", events.AddressFingerprint(change.IP)
	case change.Fingerprint != "":
		event.Detail, event.Principal = "a token", check.Token+":"+change.Fingerprint
	case change.User != "":
		event.Principal = check.User + ":" + change.User
	}
	if change.CycleDay != 0 {
		event.Detail += fmt.Sprintf(" (cycle day %d)", change.CycleDay)
	}
	if change.Anonymous {
		event.Detail += " (anonymous only)"
	}
	if !change.Until.IsZero() {
		event.Detail += " until " + change.Until.Format(time.RFC3339)
	}
	event.Detail = strings.TrimSpace(event.Detail)
	return event
}

func (g *Granted) act(r GrantRequest) events.Event {
	event := events.OperatorAct("grant", r.By, r.Reason)
	event.Tenant, event.Rule = g.Tenant, g.Rule
	event.Detail = fmt.Sprintf("%s until %s", subjects.FormatAmount(g.Amount, g.Unit), g.Until.Format(time.RFC3339))
	if r.ID != "" {
		event.Detail += " (id " + r.ID + ")"
	}
	return event
}
