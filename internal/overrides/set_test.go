package overrides

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

func setOf(changes ...Change) *Set {
	byKey := map[string]*parsedChange{}
	for _, change := range changes {
		parsed := &parsedChange{entry: entry{Change: change}}
		parsed.limit, _ = policy.ParseLimit(change.Limit)
		parsed.network, _ = netip.ParsePrefix(change.IP)
		byKey[change.key()] = parsed
	}
	return &Set{contents: newContents(byKey)}
}

func listAll(s *Set, kind Kind) (all []Change) {
	for after := ""; ; {
		page := s.List(kind, after, testenv.Epoch)
		all = append(all, page.Changes...)
		if page.Next == "" {
			return all
		}
		after = page.Next
	}
}

func TestPagesListEachChangeInForceOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	s := setOf(subnetBlock(1, "eva", 0), Change{Kind: Limit, Setting: Setting{Tenant: "t", Rule: "r"}})
	want := map[string]bool{}
	for range 5000 {
		change := tierOf(random.IntN(1500))
		delete(want, change.Tenant)
		switch random.IntN(4) {
		case 0:
			s.put(change.key(), nil)
		case 1:
			change.Until = testenv.Epoch
			s.put(change.key(), &parsedChange{entry: entry{Change: change}})
		default:
			s.put(change.key(), &parsedChange{entry: entry{Change: change}})
			want[change.Tenant] = true
		}
	}
	for _, change := range listAll(s, Tier) {
		if !want[change.Tenant] {
			t.Fatalf("%+v is listed twice, or is not in force", change)
		}
		delete(want, change.Tenant)
	}
	if len(want) > 0 || len(listAll(s, Block)) != 1 || len(listAll(s, Limit)) != 1 {
		t.Errorf("%d tiers are missing, or another kind is wrong", len(want))
	}
}

func TestTheLongestBlockSaysWhenACallerIsFree(t *testing.T) {
	wide := Change{Kind: Block, Setting: Setting{IP: "10.0.0.0/8"}, Until: testenv.Epoch.Add(time.Minute)}
	s := setOf(wide, subnetBlock(1, "eva", time.Hour), subnetBlock(2, "eva", 0))
	for fields, want := range map[string]time.Time{
		`"ip":"10.0.1.7"`:              testenv.Epoch.Add(time.Hour),
		`"ip":"10.0.1.7","user":"ada"`: wide.Until,
		`"ip":"10.0.2.7"`:              {},
	} {
		request, err := check.Parse([]byte(`{"resource":"r",` + fields + `}`))
		testenv.Must(t, err)
		if until, blocked := s.Blocked(request, testenv.Epoch); !blocked || !until.Equal(want) {
			t.Errorf("%s: blocked is %v, until %v", fields, blocked, until)
		}
	}
}

func TestAChangeThatThePolicyNoLongerAllowsIsIgnored(t *testing.T) {
	p, err := policy.Parse([]byte(`
tiers: {gold: {multiplier: 2}}
tenants: {"1": {tier: gold, limits: {streams: 3}}}
rules: [{name: streams, per: tenant, algorithm: concurrency, limit: 1}]`))
	testenv.Must(t, err)
	s := setOf(tierOf(1), Change{Kind: Limit, Setting: Setting{Tenant: "1", Rule: "streams", Limit: "9/minute"}})
	limit, _ := s.Limit(p, "1", "streams", testenv.Epoch)
	rate := s.Rate(p, p.Outbound.Queues[policy.DefaultQueue], "1", testenv.Epoch)
	got := []string{s.Tier(p, "1", testenv.Epoch), limit.String(), rate.String()}
	if want := []string{"gold", "3", "200/minute"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// BenchmarkList reads every page at two sizes. The time for each change should be about the same.
func BenchmarkList(b *testing.B) {
	for _, count := range []int{5000, defaultBounds.total} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			changes := make([]Change, count)
			for i := range changes {
				changes[i] = tierOf(i)
			}
			s := setOf(changes...)
			for b.Loop() {
				for page := s.List(Tier, "", testenv.Epoch); page.Next != ""; {
					page = s.List(Tier, page.Next, testenv.Epoch)
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*count), "ns/change")
		})
	}
}
