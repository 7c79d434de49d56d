package events

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
)

// simulation is an outbox with small bounds, a clock that the test moves, and all that it has published.
type simulation struct {
	*outbox
	t     *testing.T
	clock testenv.Clock

	published      []Event
	publishedBytes int
}

func simulate(t *testing.T) *simulation {
	s := &simulation{t: t}
	s.outbox = newOutbox(bounds{table: 256 << 10, buffer: 128 << 10, perSecond: 40_000}, s.clock.Now, s.clock.Now)
	return s
}

func (s *simulation) emit(event Event) {
	s.add(&event)
	if s.table.bytes >= s.bounds.table || s.bufferBytes > 2*(s.bounds.buffer+s.bounds.table) {
		s.t.Fatalf("the table holds %d bytes, and the buffer %d", s.table.bytes, s.bufferBytes)
	}
}

func (s *simulation) publish() {
	ready := s.ready()
	for _, each := range ready {
		event, err := Decode(each.kind.Subject(), each.data)
		testenv.Must(s.t, err)
		s.published, s.publishedBytes = append(s.published, event), s.publishedBytes+len(each.data)
	}
	s.remove(len(ready))
}

// total adds up the counts of the published events that a test selects.
func (s *simulation) total(selected func(Event) bool) (total int) {
	for _, event := range s.published {
		if selected(event) {
			total += int(event.Count)
		}
	}
	return total
}

func hit(tenant, user, resource string) Event {
	return Event{Type: Hit, Rule: "calls", Tenant: tenant, User: user, Principal: "user:" + user, Resource: resource}
}

// floods give the nth event of each kind of flood. The quiet callers search in the tenant slovan.
var floods = map[string]func(n int) Event{
	"resource":         func(n int) Event { return hit("slovan", "mallory", strconv.Itoa(n)) },
	"escaped resource": func(n int) Event { return hit("slovan", "mallory", strings.Repeat("<", 100)+strconv.Itoa(n)) },
	"user":             func(n int) Event { return hit("slovan", strconv.Itoa(n), "search") },
	"user, resource":   func(n int) Event { return hit("slovan", strconv.Itoa(n), strconv.Itoa(n)) },
	"tenant":           func(n int) Event { return hit(strconv.Itoa(n), "mallory", "search") },
	"every field":      func(n int) Event { return hit(strconv.Itoa(n), strconv.Itoa(n), strconv.Itoa(n)) },
	"address":          func(n int) Event { return Event{Type: Hit, Rule: "calls", IP: strconv.Itoa(n), Resource: "search"} },
	"resource, by 20 users": func(n int) Event {
		return hit("slovan", strconv.Itoa(n%20), strconv.Itoa(n))
	},
	"user, each used twice": func(n int) Event { return hit("trnava", strconv.Itoa(n/2), strconv.Itoa(n)) },
	"tenant, each used twice": func(n int) Event {
		return hit(strconv.Itoa(n/2), "mallory", "export")
	},
	"tenant, of budgets": func(n int) Event { return Event{Type: Budget, Tenant: strconv.Itoa(n), Count: 1, Used: 1, Limit: 100} },
}

const floodSeconds, floodPerSecond, quietCallers = 4, 2000, 30

// emitQuietly has each quiet caller refused once, and an operator change a tier.
func (s *simulation) emitQuietly() {
	for n := range quietCallers {
		s.emit(hit("slovan", "quiet"+strconv.Itoa(n), "search"))
	}
	s.emit(Event{Type: Admin, Act: "tier.set", By: "eva"})
}

// runFlood has the quiet callers appear once before the flood, and then once in each of its seconds.
func (s *simulation) runFlood(flood func(int) Event, outage bool) {
	s.emitQuietly()
	s.endSecond()
	s.allowance = 0 // It would be, once the flood had lasted a while.
	for n := range floodSeconds * floodPerSecond {
		s.emit(flood(n))
		s.clock.Advance(time.Second / floodPerSecond)
		switch n % floodPerSecond {
		case floodPerSecond / 2:
			s.emitQuietly()
		case floodPerSecond - 1:
			s.endSecond()
		}
		if !outage {
			s.publish()
		}
	}
	s.publish()
	s.endSecond()
	s.publish()
}

func TestAFloodKeepsItsTotalAndCostsNobodyElseARecord(t *testing.T) {
	for varied, flood := range floods {
		for _, outage := range []bool{false, true} {
			t.Run(varied+", outage "+strconv.FormatBool(outage), func(t *testing.T) {
				s := simulate(t)
				if outage {
					s.bounds.buffer = 4 << 10
				}
				s.runFlood(flood, outage)

				quiet := s.total(func(e Event) bool { return strings.HasPrefix(e.User, "quiet") && e.Resource == "search" && !e.Folded })
				acts := s.total(func(e Event) bool { return e.By == "eva" && e.Count == 1 })
				flooded := s.total(func(Event) bool { return true }) - quiet - acts
				if quiet != (1+floodSeconds)*quietCallers || acts != 1+floodSeconds || flooded != floodSeconds*floodPerSecond {
					t.Errorf("published %d of the quiet callers' hits, %d acts and %d of the flood", quiet, acts, flooded)
				}
				if most := (1 + floodSeconds) * s.bounds.perSecond; !outage && s.publishedBytes > most {
					t.Errorf("%d bytes went to the stream, and only %d may", s.publishedBytes, most)
				}
				if misleading := s.total(func(e Event) bool { return e.Type == Budget && e.Tenant == "" && e.Limit > 0 }); misleading > 0 {
					t.Errorf("the use of %d tenants is shown against one limit", misleading)
				}
			})
		}
	}
}

func TestOneCallersFloodStaysTheirsAndLeavesASample(t *testing.T) {
	s := simulate(t)
	for n := range 5000 {
		s.emit(floods["resource"](n))
	}
	_, folded := s.endSecond()
	s.publish()
	named := s.total(func(e Event) bool { return e.Principal == "user:mallory" && e.Tenant == "slovan" && e.Rule == "calls" })
	sample := s.total(func(e Event) bool { return e.Resource != "" })
	if named != 5000 || sample == 0 || len(s.published) > 150 || folded.occurrences != int64(5000-sample) || folded.source != "user:mallory" {
		t.Errorf("%d hits are the caller's and %d have a resource, in %d events; the report is %+v", named, sample, len(s.published), folded)
	}
}

func TestOneAddressFoldsWhateverItVariesThoughThereIsRoom(t *testing.T) {
	for _, varied := range []string{"user", "user, resource", "tenant", "every field", "user, each used twice", "tenant, each used twice"} {
		s := simulate(t)
		s.bounds = boundsFor(1 << 30)
		const seconds, perSecond = 5, 500
		var report foldReport
		for n := range seconds * perSecond {
			event := floods[varied](n)
			event.From = "192.0.2.1"
			s.emit(event)
			if n%perSecond == perSecond-1 {
				for i := range quietCallers {
					quiet := hit("slovan", fmt.Sprint("quiet", n, i), "search")
					quiet.From = fmt.Sprint("198.51.100.", i/10) // Three offices.
					s.emit(quiet)
				}
				s.clock.Advance(time.Second)
				_, report = s.endSecond()
				s.publish()
			}
		}
		quiet := s.total(func(e Event) bool { return strings.HasPrefix(e.User, "quiet") && !e.Folded })
		flooded, kept := s.total(func(Event) bool { return true })-quiet, len(s.published)-quiet
		if quiet != seconds*quietCallers || flooded != seconds*perSecond || kept > 20*seconds || report.source == "" {
			t.Errorf("%s: %d quiet hits are whole, and %d events count %d of a flood by %q", varied, quiet, kept, flooded, report.source)
		}
	}
}

func TestABurstOfCallersAndEveryWebhookKeepTheirDetail(t *testing.T) {
	s := simulate(t)
	for n := range 9000 {
		if n < 3000 {
			s.emit(floods["user"](n))
		}
		s.emit(Event{Type: Webhook, Status: Delivered, Tenant: "slovan", Webhook: strconv.Itoa(n)})
		s.publish()
	}
	s.endSecond()
	s.publish()
	if len(s.published) != 12_000 {
		t.Errorf("got %d events", len(s.published))
	}
}

func TestActsPastTheirOwnBoundAreStillCounted(t *testing.T) {
	s := simulate(t)
	for n := range 10_000 {
		s.emit(Event{Type: Admin, Act: "reset", User: strconv.Itoa(n)})
	}
	for range 2 {
		s.endSecond()
		s.publish()
	}
	if acts := s.total(func(e Event) bool { return e.Act == "reset" }); acts != 10_000 {
		t.Errorf("got %d acts", acts)
	}
}

func TestARepeatedEventAllocatesNothing(t *testing.T) {
	s := simulate(t)
	allocations := testing.AllocsPerRun(100, func() {
		event := Event{Type: Hit, User: "ada"}
		s.add(&event)
	})
	if allocations > 0 {
		t.Errorf("each repeat makes %v allocations", allocations)
	}
}

func TestAFloodOfACallersActsIsFoldedAndAnOperatorsActIsNot(t *testing.T) {
	const flood = 5000
	s := simulate(t)
	for n := range flood {
		s.addAs(fromChecks, &Event{Type: Admin, Act: "webhook.cancel", Tenant: "greedy", Detail: strconv.Itoa(n)})
	}
	s.addAs(fromChecks, &Event{Type: Admin, Act: "webhook.cancel", Tenant: "quiet", Detail: "m"})
	s.emit(Event{Type: Admin, Act: "webhook.cancel", Tenant: "greedy", By: "ada"})
	s.endSecond()
	if s.orderedBytes > 500 {
		t.Errorf("the callers take room that is kept for operators: %d bytes are in use", s.orderedBytes)
	}
	s.publish()
	counted := s.total(func(e Event) bool { return e.Tenant == "greedy" && e.By == "" })
	keptWhole := s.total(func(e Event) bool { return !e.Folded && (e.By == "ada" || e.Detail == "m") })
	if counted != flood || keptWhole != 2 || len(s.published) > flood/10 {
		t.Errorf("%d events count %d of the flood, and keep %d others whole", len(s.published), counted, keptWhole)
	}
}
