package promises

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const (
	loadLimit  = 100_000_000
	loadPolicy = `
rules:
  - {name: fixed, per: [user], limit: 100M/365d, algorithm: fixed_window}
  - {name: sliding, per: [user], limit: 100M/365d, algorithm: sliding_window}
  - {name: log, per: [user], unit: words, limit: 100M/365d, algorithm: sliding_log}
  - {name: billed, per: [tenant], unit: words, limit: 100M/month, algorithm: fixed_window, meter: true}`
	loadCheck = `{"resource": "write", "tenant": "acme", "user": "u%d", "id": "%d", "units": {"words": %d}, "detail": true}`

	loadCallers, reservedWords, usedWords = 8, 50, 7
	// openCalls is how many reservations each caller has open, so that many are settled by the other build.
	openCalls = 20
)

// load has callers that send each request again until it goes through, as those with ids may.
type load struct {
	t     *testing.T
	conn  atomic.Pointer[nats.Conn]
	calls [loadCallers]atomic.Int64
	done  atomic.Bool
}

func (l *load) insist(subject, request string) (decision subjects.Decision) {
	for deadline := time.Now().Add(2 * testenv.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		msg, err := l.conn.Load().Request(subject, []byte(request), time.Second)
		var settlement subjects.Settled
		if err == nil && json.Unmarshal(msg.Data, &decision) == nil && json.Unmarshal(msg.Data, &settlement) == nil && (decision.Allowed || settlement.Settled) {
			return decision
		}
	}
	l.t.Errorf("%s never went through", request)
	l.done.Store(true)
	return decision
}

// call reserves until the load is done. Just before it settles a check, it repeats it.
func (l *load) call(user int) {
	calls := &l.calls[user]
	for settled := int64(0); !l.t.Failed() && (!l.done.Load() || settled < calls.Load()); time.Sleep(time.Millisecond) {
		if !l.done.Load() && calls.Load() < settled+openCalls {
			l.insist(subjects.CheckSubject, fmt.Sprintf(loadCheck, user, calls.Add(1), reservedWords))
			continue
		}
		settled++
		check := fmt.Sprintf(loadCheck, user, settled, reservedWords)
		if !l.insist(subjects.CheckSubject, check).Duplicate {
			l.t.Errorf("%s was forgotten", check)
		}
		l.insist(subjects.SettleSubject, fmt.Sprintf(`{"check": %s, "units": {"words": %d}}`, check, usedWords))
	}
}

func (l *load) awaitMoreCalls() {
	for user := range l.calls {
		enough := l.calls[user].Load() + 3*openCalls
		testenv.Eventually(l.t, "more calls", func() bool { return l.calls[user].Load() > enough })
	}
}

func TestAnUpgradeUnderLoadKeepsEveryCount(t *testing.T) {
	u, l := newUpgrade(t, releases(t)[1], loadPolicy), &load{t: t}
	old := u.start(u.released, "usage", "limiter")
	l.conn.Store(u.connect("caller"))
	var callers sync.WaitGroup
	finish := func() { l.done.Store(true); callers.Wait() }
	defer finish()
	for user := range loadCallers {
		callers.Go(func() { l.call(user) })
	}
	l.awaitMoreCalls()
	u.replace(old)
	l.conn.Store(u.connect("caller"))
	l.awaitMoreCalls()
	finish()

	var allWords int64
	for user := range l.calls {
		allWords += usedWords * l.calls[user].Load()
	}
	for user := range l.calls {
		calls, got := l.calls[user].Load(), map[string]int64{}
		for _, gate := range l.insist(subjects.PeekSubject, fmt.Sprintf(loadCheck, user, 0, 0)).Gates {
			got[gate.Rule] = loadLimit - gate.Remaining
		}
		if want := map[string]int64{"fixed": calls, "sliding": calls, "log": usedWords * calls, "billed": allWords}; !maps.Equal(got, want) {
			t.Errorf("user %d has used %v, want %v", user, got, want)
		}
	}
	u.operate(u.current, "usage report "+aroundToday()+" --csv", fmt.Sprintf(",%d,", allWords))
}

func TestANewLimiterWaitsUntilTheOldOneHasStopped(t *testing.T) {
	u := newUpgrade(t, releases(t)[1], "rules: [{name: once, per: [user], limit: 1/365d, algorithm: fixed_window}]")
	u.startNATS(u.current)
	testenv.Must(t, u.redis.Client.Do(t.Context(), "ACL", "SETUSER", "weir", "+@all").Err())
	old := u.start(u.released, "limiter")["limiter"]
	u.operate(u.released, "replicas", "limiter")

	next := u.launch(u.current, "limiter")
	next.AwaitListening(t, next.http)
	testenv.Eventually(t, "the new limiter to say what it waits for", func() bool {
		_, reply := u.http(next, "GET /ready")
		return strings.Contains(reply, "is of an earlier release")
	})
	check := func(user int) string { return fmt.Sprintf(`{"resource": "r", "user": "u%d"}`, user) }
	for user := range 20 { // Were both to answer, each would admit a user once.
		u.expect("caller", "check", check(user), "allowed", true)
		u.expect("caller", "check", check(user), "allowed", false)
	}
	u.stop(old)
	u.awaitReady(next)
	u.expect("caller", "check", check(0), "allowed", false)
}
