package history

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/testenv"
)

func span(fromMS, toMS int) Span {
	return Span{From: time.Duration(fromMS) * time.Millisecond, To: time.Duration(toMS) * time.Millisecond}
}

func at(ms int, outcome Outcome) Attempt {
	return Attempt{Span: span(ms, ms+10), Outcome: outcome}
}

func degraded(ms int, outcome Outcome) Attempt {
	attempt := at(ms, outcome)
	attempt.Degraded = true
	return attempt
}

func duplicate(ms int) Attempt {
	attempt := at(ms, Accepted)
	attempt.Duplicate = true
	return attempt
}

// add adds a check by the user who is named after the rule.
func add(h *History, rule, id string, attempts ...Attempt) *Check {
	h.Checks = append(h.Checks, Check{Rule: rule, User: rule, ID: id, Amount: 1, Attempts: attempts})
	return &h.Checks[len(h.Checks)-1]
}

func find(h *History, id string) *Check {
	return &h.Checks[slices.IndexFunc(h.Checks, func(check Check) bool { return check.ID == id })]
}

func setUsed(h *History, rule string, used int64) {
	h.Counters = slices.DeleteFunc(h.Counters, func(counter Counter) bool { return counter.Rule == rule })
	h.Counters = append(h.Counters, Counter{Rule: rule, User: rule, Used: used, UsedInTwin: used})
}

func setAudit(h *History, records ...AuditRecord) {
	h.AuditLogs = map[string][]AuditRecord{"weir1": records, "weir2": records}
}

// sound returns ten seconds in which every guarantee held and nothing failed.
func sound() *History {
	h := &History{
		Began: time.Unix(1_800_000_000, 0), Ended: 10 * time.Second, IDs: IDs{Keep: time.Hour, KeepWithUnits: time.Hour},
		Rules: map[string]Rule{
			"quota":  {Limit: 2, OnStoreFailure: "closed"},
			"log":    {Limit: 2, Window: time.Second, OnStoreFailure: "open"},
			"local":  {Limit: 1, OnStoreFailure: "local"},
			"tokens": {Limit: 1000, Unit: "tokens", OnStoreFailure: "closed"},
			"news":   {Limit: 1000, OnStoreFailure: "open"},
		},
		WebhooksPerSecond: 2,
		Markers:           map[string][]Marker{},
		RedisReplies:      map[string][]time.Duration{},
		Buffers:           map[string][]BufferReading{},
	}
	for ms := 0; ms < 10_000; ms += 100 {
		h.Markers["redis1"] = append(h.Markers["redis1"], Marker{Span: span(ms, ms+1), Written: true, Survived: true})
		h.Markers["redis2"] = append(h.Markers["redis2"], Marker{Span: span(ms, ms+1)})
		h.RedisReplies["redis1"] = append(h.RedisReplies["redis1"], span(ms+5, 0).From)
		for _, weir := range []string{"weir1", "weir2"} {
			h.Buffers[weir] = append(h.Buffers[weir], BufferReading{Span: span(ms, ms+1), Empty: true})
		}
	}
	add(h, "quota", "first", at(1000, Accepted), duplicate(3000))
	add(h, "quota", "second", at(4000, Accepted))
	add(h, "quota", "third", at(5000, Limited))
	for _, ms := range []int{1000, 1500, 2000} {
		add(h, "log", "", at(ms, Accepted))
	}
	add(h, "local", "", degraded(1000, Accepted))
	add(h, "local", "", degraded(1100, Accepted))
	tokens := add(h, "tokens", "tokens", at(1000, Accepted))
	tokens.Amount, tokens.SettledAmount, tokens.Settlements = 100, 30, []Attempt{at(2000, Accepted), at(3000, Accepted)}
	add(h, "news", "news", at(1000, Unknown), at(4000, Accepted)).Recipients = []string{"ada", "bo"}
	h.Checks[3].Attempts[0].Door, h.Checks[4].Attempts[0].Door = API, Proxy
	h.Notifications = []Notification{{Broadcast: "news", Recipient: "bo"}, {Broadcast: "news", Recipient: "ada"}}
	setUsed(h, "quota", 2)
	setUsed(h, "tokens", 30)
	setUsed(h, "news", 1)
	setAudit(h, AuditRecord{ID: "a", User: "quota", Count: 1})
	for i := range 6 {
		id := fmt.Sprint("w", i)
		h.Webhooks = append(h.Webhooks, Webhook{Tenant: "t", ID: id, Attempts: []Attempt{at(0, Accepted)}})
		h.Deliveries = append(h.Deliveries, Delivery{Tenant: "t", ID: id, Timestamp: int64(i / 2), Succeeded: true})
	}
	return h
}

// loseMarkers makes a failover forget what redis1 was sent from 1 s until just before 2 s.
func loseMarkers(h *History) {
	for i := 10; i < 20; i++ {
		h.Markers["redis1"][i].Survived = false
	}
}

// meter turns on the history of a rule, and gives the total that its user has there.
func meter(h *History, name string, used int64) {
	rule := h.Rules[name]
	rule.Metered = true
	h.Rules[name], h.Usage = rule, map[string]int64{name: used}
}

// useShortWindow has a user of a further rule, of 2 in 2 s, admitted at each of the times.
func useShortWindow(h *History, algorithm string, times ...int) {
	h.Rules["short"] = Rule{Algorithm: algorithm, Limit: 2, Window: 2 * time.Second, OnStoreFailure: "closed"}
	for _, ms := range times {
		add(h, "short", "", at(ms, Accepted))
	}
}

func refuseShortWindow(h *History, ms int) {
	add(h, "short", "", at(ms, Limited))
	setAudit(h, append(h.AuditLogs["weir1"], AuditRecord{ID: "b", User: "short", Count: 1})...)
}

func forgotten(ms int) Attempt {
	return Attempt{Span: span(ms, ms+10), Outcome: Refused, Detail: unknownID}
}

func killWeir(h *History, ms int) {
	h.Faults = append(h.Faults, Fault{Span: span(ms, ms+500), Kind: Kill, Part: "weir1"})
}

func deliverAgain(h *History, seconds ...int64) {
	for _, second := range seconds {
		h.Deliveries = append(h.Deliveries, Delivery{Tenant: "t", ID: "w0", Timestamp: second, Succeeded: true})
	}
}

// changes are made to the sound history one at a time. Each breaks the properties listed, and no other.
// One that lists none is a loss that the guarantees allow.
var changes = []struct {
	name   string
	breaks []string
	change func(h *History)
}{
	{"nothing changes", nil, func(*History) {}},

	{"one too many is admitted", []string{"limits", "counters"}, func(h *History) { add(h, "quota", "", at(6000, Accepted)) }},
	{"one too many is admitted in a window", []string{"limits"}, func(h *History) { add(h, "log", "", at(2400, Accepted)) }},
	{"a fixed window begins afresh", nil, func(h *History) { useShortWindow(h, "fixed_window", 1800, 1900, 2100, 2200) }},
	{"a fixed window forgets early", []string{"limits"}, func(h *History) { useShortWindow(h, "fixed_window", 2100, 2200, 3900) }},
	{"a sliding window fades", nil, func(h *History) { useShortWindow(h, "sliding_window", 1800, 1900, 3100) }},
	{"a sliding window forgets the last", []string{"limits"}, func(h *History) { useShortWindow(h, "sliding_window", 1800, 1900, 2900) }},
	{"a bucket refills", nil, func(h *History) { useShortWindow(h, "token_bucket", 1000, 1100, 2100, 3100) }},
	{"a bucket refills too fast", []string{"limits"}, func(h *History) { useShortWindow(h, "token_bucket", 1000, 1100, 2100, 2900) }},
	{"a full window refuses", nil, func(h *History) { useShortWindow(h, "fixed_window", 1000, 1100); refuseShortWindow(h, 1900) }},
	{"a window that has ended refuses", []string{"refusals"}, func(h *History) {
		useShortWindow(h, "fixed_window", 1000, 1100)
		refuseShortWindow(h, 2100)
	}},
	{"a refund does not arrive", []string{"refusals"}, func(h *History) {
		useShortWindow(h, "fixed_window", 1000, 1100)
		h.Checks[len(h.Checks)-1].Settlements = []Attempt{at(1500, Accepted)}
		refuseShortWindow(h, 1900)
	}},
	{"a slow reply may belong to the next window", nil, func(h *History) {
		add(h, "log", "", Attempt{Span: span(2400, 2600), Outcome: Accepted})
	}},
	{"a failover forgets a charge and its id", nil, func(h *History) {
		loseMarkers(h)
		find(h, "first").Attempts[1] = at(3000, Accepted)
		add(h, "quota", "", at(1500, Accepted))
	}},
	{"a failover excuses nothing at another time", []string{"limits", "counters"}, func(h *History) {
		loseMarkers(h)
		add(h, "quota", "", at(2500, Accepted))
	}},
	{"a second primary that no Weir uses excuses nothing", []string{"limits", "counters"}, func(h *History) {
		for i := range h.Markers["redis2"] {
			h.Markers["redis2"][i].Written = true
		}
		add(h, "quota", "", at(6000, Accepted))
	}},
	{"a long gap between markers can hide a failover", nil, func(h *History) {
		h.Markers["redis1"] = slices.Delete(h.Markers["redis1"], 55, 85)
		add(h, "quota", "", at(6000, Accepted))
	}},

	{"the proxy admits nothing", []string{"gateway"}, func(h *History) { h.Checks[4].Attempts[0].Outcome = Unknown }},

	{"a closed rule admits without Redis", []string{"degraded"}, func(h *History) { add(h, "quota", "", degraded(6000, Accepted)) }},
	{"an open rule limits without Redis", []string{"degraded"}, func(h *History) {
		killWeir(h, 9000)
		add(h, "log", "", degraded(8900, Limited))
	}},
	{"local counters admit too many", []string{"degraded"}, func(h *History) { add(h, "local", "", degraded(2000, Accepted)) }},
	{"a restart begins a local counter afresh", nil, func(h *History) {
		killWeir(h, 1200)
		add(h, "local", "", degraded(2000, Accepted))
	}},

	{"a repeat is admitted as new", []string{"ids"}, func(h *History) { find(h, "first").Attempts[1].Duplicate = false }},
	{"a settlement finds no id", []string{"ids"}, func(h *History) { find(h, "tokens").Settlements[1] = forgotten(3000) }},
	{"a settlement comes after its id has expired", nil, func(h *History) {
		h.IDs.KeepWithUnits, find(h, "tokens").Settlements[1] = 2*time.Second, forgotten(3000)
	}},
	{"a repeat is charged after its id has expired", nil, func(h *History) { h.IDs.Keep = 3 * time.Second; setUsed(h, "news", 2) }},
	{"an id that has expired excuses no duplicate", []string{"usage"}, func(h *History) { h.IDs.Keep = time.Second; meter(h, "quota", 3) }},
	{"a repeat is charged in silence", []string{"counters"}, func(h *History) { setUsed(h, "news", 2) }},
	{"a charge is forgotten", []string{"counters"}, func(h *History) { setUsed(h, "quota", 1) }},
	{"a settlement is ignored", []string{"counters"}, func(h *History) { setUsed(h, "tokens", 100) }},
	{"a settlement that got no answer may be missing", nil, func(h *History) {
		find(h, "tokens").Settlements = []Attempt{at(2000, Unknown)}
		setUsed(h, "tokens", 100)
	}},
	{"a limit refuses before it is full", []string{"counters"}, func(h *History) {
		find(h, "second").Attempts[0].Outcome = NotSent
		setUsed(h, "quota", 1)
	}},
	{"one of two rules is charged", []string{"counters"}, func(h *History) { h.Counters[0].UsedInTwin++ }},

	{"a recipient is missed", []string{"broadcasts"}, func(h *History) { h.Notifications = h.Notifications[1:] }},
	{"a recipient is notified twice", []string{"broadcasts"}, func(h *History) { h.Notifications = append(h.Notifications, h.Notifications[0]) }},
	{"a refused broadcast goes out", []string{"broadcasts"}, func(h *History) {
		find(h, "news").Attempts = []Attempt{degraded(1000, Refused)}
	}},
	{"an unanswered broadcast reaches nobody", nil, func(h *History) {
		find(h, "news").Attempts, h.Notifications = []Attempt{at(1000, Unknown)}, nil
	}},

	{"a webhook is lost", []string{"webhooks"}, func(h *History) { h.Deliveries = h.Deliveries[1:] }},
	{"a failed webhook is not retried", []string{"webhooks"}, func(h *History) { h.Deliveries[0].Succeeded = false }},
	{"one attempt takes its timestamp late", nil, func(h *History) { deliverAgain(h, 1) }},
	{"webhooks go in a burst", []string{"pace"}, func(h *History) { deliverAgain(h, 7, 7, 7, 7) }},
	{"webhooks go a little too fast for long", []string{"pace"}, func(h *History) { deliverAgain(h, 0, 2) }},

	{"a refusal is not audited", []string{"audit"}, func(h *History) { setAudit(h) }},
	{"a refusal is audited twice", []string{"audit"}, func(h *History) { setAudit(h, AuditRecord{ID: "a", User: "quota", Count: 2}) }},
	{"a record is written twice", []string{"audit"}, func(h *History) {
		add(h, "quota", "", at(6000, Unknown))
		setAudit(h, slices.Repeat(h.AuditLogs["weir1"], 2)...)
	}},
	{"one copy of the log lacks a record", []string{"audit"}, func(h *History) { h.AuditLogs["weir2"] = nil }},
	{"the usage is what was admitted", nil, func(h *History) { meter(h, "quota", 2) }},
	{"a repeat is metered again", []string{"usage"}, func(h *History) { meter(h, "quota", 3) }},
	{"a check is not metered", []string{"usage"}, func(h *History) { meter(h, "quota", 1) }},
	{"a degraded check is not metered", []string{"usage"}, func(h *History) { meter(h, "local", 1) }},
	{"the usage is what was settled", nil, func(h *History) { meter(h, "tokens", 30) }},
	{"a settlement is not metered", []string{"usage"}, func(h *History) { meter(h, "tokens", 100) }},
	{"a settlement is metered twice", []string{"usage"}, func(h *History) { meter(h, "tokens", -40) }},
	{"a kill loses use that Redis had", []string{"usage"}, func(h *History) {
		killWeir(h, 4500)
		h.Buffers["weir1"][44].UnpublishedUse = time.Second
		meter(h, "quota", 1)
	}},
	{"a failover that is later undone lacks what a killed limiter left", nil, func(h *History) {
		killWeir(h, 4500)
		h.Buffers["weir1"][44].UnpublishedUse = time.Second
		for i := 60; i < 80; i++ {
			h.Markers["redis2"][i].Written = true
		}
		meter(h, "quota", 1)
	}},
	{"a limiter that is cut off loses use that Redis had", []string{"usage"}, func(h *History) {
		h.Faults = append(h.Faults, Fault{Span: span(4500, 5000), Kind: Sever, Part: "weir1"})
		h.Buffers["weir1"][44].UnpublishedUse = time.Second
		meter(h, "quota", 1)
	}},
	{"a kill loses a check whose repeat was a duplicate", []string{"usage"}, func(h *History) {
		killWeir(h, 1005)
		find(h, "first").Attempts[0].Outcome = Unknown
		meter(h, "quota", 1)
	}},
	{"a check that got no answer is billed besides its repeat", []string{"usage"}, func(h *History) {
		find(h, "first").Attempts[0].Outcome = Unknown
		meter(h, "quota", 3)
	}},
	{"a check that Redis charged too late is not billed", []string{"usage"}, func(h *History) {
		find(h, "first").Attempts[0] = degraded(1000, Refused)
		meter(h, "quota", 1)
	}},
	{"a kill loses use that was admitted without Redis", nil, func(h *History) { killWeir(h, 1105); meter(h, "local", 1) }},

	{"a kill loses the last second's events", nil, func(h *History) { killWeir(h, 5900); setAudit(h) }},
	{"a kill loses older events", []string{"audit"}, func(h *History) { killWeir(h, 7000); setAudit(h) }},
	{"a kill loses older events that were in the buffer", nil, func(h *History) {
		for i := 55; i < 70; i++ {
			h.Buffers["weir1"][i].Empty = false
		}
		killWeir(h, 7000)
		setAudit(h)
	}},

	{"a role stays down", []string{"recovery"}, func(h *History) { h.Unhealthy = []string{"weir1 is not ready"} }},
	{"a process crashes", []string{"recovery"}, func(h *History) { h.Crashes = []string{"weir1 ended by itself"} }},
}

func TestEachChangeBreaksItsPropertiesAndNoOthers(t *testing.T) {
	for _, test := range changes {
		t.Run(test.name, func(t *testing.T) {
			h := sound()
			test.change(h)
			var broken, violations []string
			for _, result := range h.Judge() {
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
		loaded, err := Load(path)
		testenv.Must(t, err)
		if diff := cmp.Diff(h.Judge(), loaded.Judge()); diff != "" {
			t.Errorf("%s: %s", test.name, diff)
		}
	}
}
