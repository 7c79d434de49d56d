package checker

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/cmd/dev/soak/internal/history"
	"github.com/weir/weir/internal/testenv"
)

func span(fromMS, toMS int) history.Span {
	return history.Span{From: time.Duration(fromMS) * time.Millisecond, To: time.Duration(toMS) * time.Millisecond}
}

func at(ms int, outcome history.Outcome) history.Attempt {
	return history.Attempt{Span: span(ms, ms+10), Outcome: outcome}
}

func degraded(ms int, outcome history.Outcome) history.Attempt {
	attempt := at(ms, outcome)
	attempt.Degraded = true
	return attempt
}

func duplicate(ms int) history.Attempt {
	attempt := at(ms, history.Accepted)
	attempt.Duplicate = true
	return attempt
}

// add adds a check by the user who is named after the rule.
func add(h *history.History, rule, id string, attempts ...history.Attempt) *history.Check {
	h.Checks = append(h.Checks, history.Check{Rule: rule, User: rule, ID: id, Amount: 1, Attempts: attempts})
	return &h.Checks[len(h.Checks)-1]
}

func find(h *history.History, id string) *history.Check {
	return &h.Checks[slices.IndexFunc(h.Checks, func(check history.Check) bool { return check.ID == id })]
}

func setUsed(h *history.History, rule string, used int64) {
	h.Counters = slices.DeleteFunc(h.Counters, func(counter history.Counter) bool { return counter.Rule == rule })
	h.Counters = append(h.Counters, history.Counter{Rule: rule, User: rule, Used: used, UsedInTwin: used})
}

func setAudit(h *history.History, records ...history.AuditRecord) {
	h.AuditLogs = map[string][]history.AuditRecord{"weir1": records, "weir2": records}
}

// sound returns ten seconds in which every guarantee held and nothing failed.
func sound() *history.History {
	h := &history.History{
		Rules: map[string]history.Rule{
			"quota":  {Limit: 2, OnStoreFailure: "closed"},
			"log":    {Limit: 2, Window: time.Second, OnStoreFailure: "open"},
			"local":  {Limit: 1, OnStoreFailure: "local"},
			"tokens": {Limit: 1000, Unit: "tokens", OnStoreFailure: "closed"},
			"news":   {Limit: 1000, OnStoreFailure: "open"},
		},
		WebhooksPerSecond: 2,
		Markers:           map[string][]history.Marker{},
		RedisReplies:      map[string][]time.Duration{},
		Buffers:           map[string][]history.BufferReading{},
	}
	for ms := 0; ms < 10_000; ms += 100 {
		h.Markers["redis1"] = append(h.Markers["redis1"], history.Marker{Span: span(ms, ms+1), Written: true, Survived: true})
		h.Markers["redis2"] = append(h.Markers["redis2"], history.Marker{Span: span(ms, ms+1)})
		h.RedisReplies["redis1"] = append(h.RedisReplies["redis1"], span(ms+5, 0).From)
		for _, weir := range []string{"weir1", "weir2"} {
			h.Buffers[weir] = append(h.Buffers[weir], history.BufferReading{Span: span(ms, ms+1), Empty: true})
		}
	}
	add(h, "quota", "first", at(1000, history.Accepted), duplicate(3000))
	add(h, "quota", "second", at(4000, history.Accepted))
	add(h, "quota", "third", at(5000, history.Limited))
	for _, ms := range []int{1000, 1500, 2000} {
		add(h, "log", "", at(ms, history.Accepted))
	}
	add(h, "local", "", degraded(1000, history.Accepted))
	add(h, "local", "", degraded(1100, history.Accepted))
	tokens := add(h, "tokens", "tokens", at(1000, history.Accepted))
	tokens.Amount, tokens.SettledAmount, tokens.Settlements = 100, 30, []history.Attempt{at(2000, history.Accepted), at(3000, history.Accepted)}
	add(h, "news", "news", at(1000, history.Unknown), at(4000, history.Accepted)).Recipients = []string{"ada", "bo"}
	h.Notifications = []history.Notification{{Broadcast: "news", Recipient: "bo"}, {Broadcast: "news", Recipient: "ada"}}
	setUsed(h, "quota", 2)
	setUsed(h, "tokens", 30)
	setUsed(h, "news", 1)
	setAudit(h, history.AuditRecord{ID: "a", User: "quota", Count: 1})
	for i := range 6 {
		id := fmt.Sprint("w", i)
		h.Webhooks = append(h.Webhooks, history.Webhook{Tenant: "t", ID: id, Attempts: []history.Attempt{at(0, history.Accepted)}})
		h.Deliveries = append(h.Deliveries, history.Delivery{Tenant: "t", ID: id, Timestamp: int64(i / 2), Succeeded: true})
	}
	return h
}

// loseMarkers makes a failover forget what redis1 was sent from 1 s until just before 2 s.
func loseMarkers(h *history.History) {
	for i := 10; i < 20; i++ {
		h.Markers["redis1"][i].Survived = false
	}
}

// meter turns on the history of a rule, and gives the total that its user has there.
func meter(h *history.History, name string, used int64) {
	rule := h.Rules[name]
	rule.Metered = true
	h.Rules[name], h.Usage = rule, map[string]int64{name: used}
}

func killWeir(h *history.History, ms int) {
	h.Faults = append(h.Faults, history.Fault{Span: span(ms, ms+500), Kind: history.Kill, Part: "weir1"})
}

func deliverAgain(h *history.History, seconds ...int64) {
	for _, second := range seconds {
		h.Deliveries = append(h.Deliveries, history.Delivery{Tenant: "t", ID: "w0", Timestamp: second, Succeeded: true})
	}
}

// changes are made to the sound history one at a time. Each breaks the properties listed, and no other.
// One that lists none is a loss that the guarantees allow.
var changes = []struct {
	name   string
	breaks []string
	change func(h *history.History)
}{
	{"nothing changes", nil, func(*history.History) {}},

	{"one too many is admitted", []string{"limits", "counters"}, func(h *history.History) { add(h, "quota", "", at(6000, history.Accepted)) }},
	{"one too many is admitted in a window", []string{"limits"}, func(h *history.History) { add(h, "log", "", at(2400, history.Accepted)) }},
	{"a slow reply may belong to the next window", nil, func(h *history.History) {
		add(h, "log", "", history.Attempt{Span: span(2400, 2600), Outcome: history.Accepted})
	}},
	{"a failover forgets a charge and its id", nil, func(h *history.History) {
		loseMarkers(h)
		find(h, "first").Attempts[1] = at(3000, history.Accepted)
		add(h, "quota", "", at(1500, history.Accepted))
	}},
	{"a failover excuses nothing at another time", []string{"limits", "counters"}, func(h *history.History) {
		loseMarkers(h)
		add(h, "quota", "", at(2500, history.Accepted))
	}},
	{"a second primary that no Weir uses excuses nothing", []string{"limits", "counters"}, func(h *history.History) {
		for i := range h.Markers["redis2"] {
			h.Markers["redis2"][i].Written = true
		}
		add(h, "quota", "", at(6000, history.Accepted))
	}},
	{"a long gap between markers can hide a failover", nil, func(h *history.History) {
		h.Markers["redis1"] = slices.Delete(h.Markers["redis1"], 55, 85)
		add(h, "quota", "", at(6000, history.Accepted))
	}},

	{"a closed rule admits without Redis", []string{"degraded"}, func(h *history.History) { add(h, "quota", "", degraded(6000, history.Accepted)) }},
	{"an open rule limits without Redis", []string{"degraded"}, func(h *history.History) {
		killWeir(h, 9000)
		add(h, "log", "", degraded(8900, history.Limited))
	}},
	{"local counters admit too many", []string{"degraded"}, func(h *history.History) { add(h, "local", "", degraded(2000, history.Accepted)) }},
	{"a restart begins a local counter afresh", nil, func(h *history.History) {
		killWeir(h, 1200)
		add(h, "local", "", degraded(2000, history.Accepted))
	}},

	{"a repeat is admitted as new", []string{"ids"}, func(h *history.History) { find(h, "first").Attempts[1].Duplicate = false }},
	{"a repeat is charged in silence", []string{"counters"}, func(h *history.History) { setUsed(h, "news", 2) }},
	{"a charge is forgotten", []string{"counters"}, func(h *history.History) { setUsed(h, "quota", 1) }},
	{"a settlement is ignored", []string{"counters"}, func(h *history.History) { setUsed(h, "tokens", 100) }},
	{"a settlement that got no answer may be missing", nil, func(h *history.History) {
		find(h, "tokens").Settlements = []history.Attempt{at(2000, history.Unknown)}
		setUsed(h, "tokens", 100)
	}},
	{"a limit refuses before it is full", []string{"counters"}, func(h *history.History) {
		find(h, "second").Attempts[0].Outcome = history.NotSent
		setUsed(h, "quota", 1)
	}},
	{"one of two rules is charged", []string{"counters"}, func(h *history.History) { h.Counters[0].UsedInTwin++ }},

	{"a recipient is missed", []string{"broadcasts"}, func(h *history.History) { h.Notifications = h.Notifications[1:] }},
	{"a recipient is notified twice", []string{"broadcasts"}, func(h *history.History) { h.Notifications = append(h.Notifications, h.Notifications[0]) }},
	{"a refused broadcast goes out", []string{"broadcasts"}, func(h *history.History) {
		find(h, "news").Attempts = []history.Attempt{degraded(1000, history.Refused)}
	}},
	{"an unanswered broadcast reaches nobody", nil, func(h *history.History) {
		find(h, "news").Attempts, h.Notifications = []history.Attempt{at(1000, history.Unknown)}, nil
	}},

	{"a webhook is lost", []string{"webhooks"}, func(h *history.History) { h.Deliveries = h.Deliveries[1:] }},
	{"a failed webhook is not retried", []string{"webhooks"}, func(h *history.History) { h.Deliveries[0].Succeeded = false }},
	{"one attempt takes its timestamp late", nil, func(h *history.History) { deliverAgain(h, 1) }},
	{"webhooks go in a burst", []string{"pace"}, func(h *history.History) { deliverAgain(h, 7, 7, 7, 7) }},
	{"webhooks go a little too fast for long", []string{"pace"}, func(h *history.History) { deliverAgain(h, 0, 2) }},

	{"a refusal is not audited", []string{"audit"}, func(h *history.History) { setAudit(h) }},
	{"a refusal is audited twice", []string{"audit"}, func(h *history.History) { setAudit(h, history.AuditRecord{ID: "a", User: "quota", Count: 2}) }},
	{"a record is written twice", []string{"audit"}, func(h *history.History) {
		add(h, "quota", "", at(6000, history.Unknown))
		setAudit(h, slices.Repeat(h.AuditLogs["weir1"], 2)...)
	}},
	{"one copy of the log lacks a record", []string{"audit"}, func(h *history.History) { h.AuditLogs["weir2"] = nil }},
	{"the usage is what was admitted", nil, func(h *history.History) { meter(h, "quota", 2) }},
	{"a repeat is metered again", []string{"usage"}, func(h *history.History) { meter(h, "quota", 3) }},
	{"a check is not metered", []string{"usage"}, func(h *history.History) { meter(h, "quota", 1) }},
	{"a degraded check is not metered", []string{"usage"}, func(h *history.History) { meter(h, "local", 1) }},
	{"the usage is what was settled", nil, func(h *history.History) { meter(h, "tokens", 30) }},
	{"a settlement is not metered", []string{"usage"}, func(h *history.History) { meter(h, "tokens", 100) }},
	{"a settlement is metered twice", []string{"usage"}, func(h *history.History) { meter(h, "tokens", -40) }},
	{"a kill loses use that was published", []string{"usage"}, func(h *history.History) { killWeir(h, 4500); meter(h, "quota", 1) }},
	{"a kill loses use that was not published", nil, func(h *history.History) {
		killWeir(h, 4500)
		h.Buffers["weir1"][44].UnpublishedUse = time.Second
		meter(h, "quota", 1)
	}},

	{"a kill loses the last second's events", nil, func(h *history.History) { killWeir(h, 5900); setAudit(h) }},
	{"a kill loses older events", []string{"audit"}, func(h *history.History) { killWeir(h, 7000); setAudit(h) }},
	{"a kill loses older events that were in the buffer", nil, func(h *history.History) {
		for i := 55; i < 70; i++ {
			h.Buffers["weir1"][i].Empty = false
		}
		killWeir(h, 7000)
		setAudit(h)
	}},

	{"a role stays down", []string{"recovery"}, func(h *history.History) { h.Unhealthy = []string{"weir1 is not ready"} }},
	{"a process crashes", []string{"recovery"}, func(h *history.History) { h.Crashes = []string{"weir1 ended by itself"} }},
}

func TestEachChangeBreaksItsPropertiesAndNoOthers(t *testing.T) {
	for _, test := range changes {
		t.Run(test.name, func(t *testing.T) {
			h := sound()
			test.change(h)
			var broken, violations []string
			for _, result := range Check(h) {
				if len(result.Violations) > 0 {
					broken, violations = append(broken, result.Property), append(violations, result.Violations...)
				}
			}
			if !slices.Equal(broken, test.breaks) {
				t.Errorf("it broke %v, want %v: %q", broken, test.breaks, violations)
			}
		})
	}
}

func TestEveryPropertyIsBrokenBySomeChange(t *testing.T) {
	var broken []string
	for _, test := range changes {
		broken = append(broken, test.breaks...)
	}
	for _, property := range properties {
		if !slices.Contains(broken, property.name) {
			t.Errorf("no change shows that %q can fail", property.name)
		}
	}
}

func TestASavedHistoryGivesTheSameResults(t *testing.T) {
	path := filepath.Join(t.TempDir(), "history.json")
	for _, test := range changes {
		h := sound()
		test.change(h)
		testenv.Must(t, h.Save(path))
		loaded, err := history.Load(path)
		testenv.Must(t, err)
		if diff := cmp.Diff(Check(h), Check(loaded)); diff != "" {
			t.Errorf("%s: %s", test.name, diff)
		}
	}
}
