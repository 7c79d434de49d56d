package keys

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
)

// An entry of the log names its operator, and a later entry says that the event stream has the acts up to there. So if a
// limiter dies in between, any other, or its successor, finds the act. They all send it under one id, by which
// JetStream stores it once.

const (
	auditInterval = time.Second
	auditTimeout  = 2 * time.Second
	// maxUnaudited is how many acts a replica holds while none can be stored. Later ones wait in their maker's memory alone.
	maxUnaudited = 100_000
)

// Operator is who made an entry, and why.
type Operator struct {
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Creation returns the audit event of a key's creation. It is the same on every replica.
func Creation(key admin.Key, who Operator) events.Event {
	return actOn(key, admin.CreateKey.Name, key.Created, who)
}

// Revocation is [Creation] for a revoked key.
func Revocation(key admin.Key, who Operator) events.Event {
	return actOn(key, admin.RevokeKey.Name, key.Revoked, who)
}

func actOn(key admin.Key, act string, at time.Time, who Operator) events.Event {
	event := events.OperatorAct(act, who.By, who.Reason)
	event.ID, event.Time = check.Fingerprint(fmt.Sprint(act, key.ID, at.UnixMilli())), at
	event.Tenant, event.User, event.Detail = key.Tenant, key.User, describe(key)
	event.Principal, event.KeyName = check.APIKey+":"+key.ID, key.Name
	return event
}

// describe says in words what an audit record does not hold in fields of its own.
func describe(key admin.Key) string {
	var terms []string
	if key.Start == "" {
		terms = append(terms, "registered")
	}
	if key.Tier != "" {
		terms = append(terms, "tier "+key.Tier)
	}
	if len(key.Scopes) > 0 {
		terms = append(terms, fmt.Sprintf("scopes %.300s", strings.Join(key.Scopes, " ")))
	}
	if !key.Expires.IsZero() {
		terms = append(terms, "until "+key.Expires.Format(time.RFC3339))
	}
	return strings.Join(terms, ", ")
}

// unaudited holds the acts of the log that the event stream is not known to have, in order.
type unaudited struct {
	mu   sync.Mutex
	acts []loggedAct
}

type loggedAct struct {
	sequence uint64
	keyID    string
	event    func(admin.Key, Operator) events.Event
	who      Operator
	// emitted keeps an outage from filling the publisher with copies.
	emitted bool
}

func (u *unaudited) trim(audited uint64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.acts = slices.DeleteFunc(u.acts, func(act loggedAct) bool { return act.sequence <= audited })
}

func (u *unaudited) add(sequence uint64, e *Entry) {
	u.mu.Lock()
	defer u.mu.Unlock()
	switch {
	case e.Operator == nil || len(u.acts) >= maxUnaudited:
	case e.Revokes != "":
		u.acts = append(u.acts, loggedAct{sequence: sequence, keyID: e.Revokes, event: Revocation, who: *e.Operator})
	default:
		u.acts = append(u.acts, loggedAct{sequence: sequence, keyID: check.Fingerprint(e.SHA256), event: Creation, who: *e.Operator})
	}
}

// toEmit returns the acts that it has not returned before, and the sequence of the last act of all, or 0.
func (u *unaudited) toEmit() (acts []loggedAct, last uint64) {
	u.mu.Lock()
	defer u.mu.Unlock()
	acts = slices.DeleteFunc(slices.Clone(u.acts), func(act loggedAct) bool { return act.emitted })
	for i := range u.acts {
		u.acts[i].emitted, last = true, u.acts[i].sequence
	}
	return acts, last
}

// Audit sees to it that the event stream gets every act of the log, whichever replica made it, until stop is called.
func (l *Live) Audit(publisher *events.Publisher) (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for tick, last := time.Tick(auditInterval), false; !last; {
			select {
			case <-stopping:
				last = true
			case <-tick:
			}
			l.finishAudits(publisher)
		}
	}()
	return func() {
		close(stopping)
		<-stopped
	}
}

// finishAudits leaves what fails to the next call.
func (l *Live) finishAudits(publisher *events.Publisher) {
	t := l.table.Load()
	acts, last := t.unaudited.toEmit()
	for _, act := range acts {
		if key, exists := t.byID(act.keyID); exists {
			publisher.Emit(act.event(key, act.who))
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), auditTimeout)
	defer cancel()
	// A log that was lost and begun again is not told of the former one's entries.
	if last > 0 && publisher.StoreActs(ctx) == nil && l.CatchUp(ctx) == nil && l.table.Load() == t {
		_, _ = l.store(ctx, Entry{Audited: last, At: l.env.Now().UnixMilli()}, "")
	}
}
