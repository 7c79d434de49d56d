package policy

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/check"
)

// conditionKinds gives, for each kind of condition, the match of rule number i. Of each kind, only
// rule 77 fits checkForRule77.
var conditionKinds = []struct {
	name  string
	match func(i int) string
}{
	{"exact", func(i int) string { return fmt.Sprintf("resource: mcp.tool.t%d.send", i) }},
	{"prefix", func(i int) string { return fmt.Sprintf("resource: 'mcp.tool.t%d.*'", i) }},
	{"suffix", func(i int) string { return fmt.Sprintf("resource: '*.t%d.send'", i) }},
	{"shared-prefix", func(i int) string { return fmt.Sprintf("resource: 'mcp.*.t%d.send'", i) }},
	{"infix", func(i int) string { return fmt.Sprintf("resource: '*.t%d.*'", i) }},
	{"cidr", func(i int) string { return fmt.Sprintf("ip: 10.%d.%d.0/%d", i/256, i%256, 24+i%9) }},
	{"cidr-and-service", func(i int) string { return fmt.Sprintf("service: api, ip: 10.%d.%d.0/24", i/256, i%256) }},
}

const checkForRule77 = `{"resource":"mcp.tool.t77.send","service":"api","user":"ada","ip":"10.0.77.0"}`

func numbered(count int, line func(i int) string) string {
	var text strings.Builder
	for i := range count {
		text.WriteString(line(i) + "\n")
	}
	return text.String()
}

func rulesMatching(count int, match func(i int) string, more string) string {
	return "rules:\n" + numbered(count, func(i int) string {
		return fmt.Sprintf("  - {name: r%d, per: user, limit: 99/m, match: {%s}%s}", i, match(i), more)
	})
}

func TestTheIndexLeavesOneRuleToTestWhateverTheKindOfCondition(t *testing.T) {
	for _, kind := range conditionKinds {
		p := parse(t, rulesMatching(300, kind.match, ""))
		request, _ := check.Parse([]byte(checkForRule77))
		if got := p.ruleIndex.candidates(nil, Call{Request: request}); len(got) != 1 || got[0] != 77 {
			t.Errorf("%s: %d rules are left to test", kind.name, len(got))
		}
	}
}

// BenchmarkTenThousandRules reads and resolves one check. Each kind of condition reports its cost as
// a multiple of that of exact matches.
func BenchmarkTenThousandRules(b *testing.B) {
	var exact float64
	for _, kind := range conditionKinds {
		b.Run(kind.name, func(b *testing.B) {
			p := parse(b, rulesMatching(maxRules, kind.match, ""))
			for b.Loop() {
				request, _ := check.Parse([]byte(checkForRule77))
				if r, err := p.Resolve(request, false, fileSettings{}, time.Time{}); err != nil || len(r.Gates) != 1 {
					b.Fatalf("got %d gates, %v", len(r.Gates), err)
				}
			}
			cost := float64(b.Elapsed()) / float64(b.N)
			if kind.name == "exact" {
				exact = cost
			}
			if exact > 0 {
				b.ReportMetric(cost/exact, "x-exact")
			}
		})
	}
}

// BenchmarkParse reads files of two sizes. The time for each entry should be the same in both.
func BenchmarkParse(b *testing.B) {
	section := func(name, format string) func(int) string {
		return func(count int) string {
			return name + ":\n" + numbered(count, func(i int) string { return fmt.Sprintf(format, i) })
		}
	}
	for name, file := range map[string]func(count int) string{
		"rules": func(count int) string { return rulesMatching(count, conditionKinds[0].match, "") },
		"leaky": func(count int) string {
			return rulesMatching(count, conditionKinds[0].match, ", algorithm: leaky_bucket")
		},
		"bypass":  section("bypass", "  - {name: b%d, match: {user: u%[1]d}}"),
		"tenants": section("tenants", "  t%d: {tier: default}"),
	} {
		for _, count := range []int{1000, maxRules} {
			b.Run(fmt.Sprint(name, "/", count), func(b *testing.B) {
				text := file(count)
				for b.Loop() {
					parse(b, text)
				}
				b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*count), "µs/entry")
			})
		}
	}
}

func TestALongMappingIsReadWholeWithMemoryInProportion(t *testing.T) {
	file := func(count int) string {
		return "tiers: &shared\n  t1: {}\ntenants: # all of them\n  <<: *shared\n" + numbered(count, func(i int) string {
			return fmt.Sprintf("  t%d:\n    # a comment\n    tier: t1", count-i)
		}) + "timezone: Europe/Vienna"
	}
	allocated := func(count int) float64 {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		p := parse(t, file(count))
		runtime.ReadMemStats(&after)
		if len(p.Tenants) != count || p.Tenants["t1"].Tier != "t1" || p.Zone.String() != "Europe/Vienna" {
			t.Errorf("%d of %d tenants, t1 is %+v, and the zone is %s", len(p.Tenants), count, p.Tenants["t1"], p.Zone)
		}
		return float64(after.TotalAlloc-before.TotalAlloc) / float64(count)
	}
	if few, many := allocated(600), allocated(6000); many > 1.5*few {
		t.Errorf("each of 600 tenants takes %.0f bytes, and each of 6,000 takes %.0f", few, many)
	}
	_, err := Parse([]byte(strings.Replace(file(600), "  t2:", "  t600:", 1)))
	if diff := cmp.Diff(error(Faults{{1799, `tenants: "t600" is given twice, first on line 5`}}), err); diff != "" {
		t.Error(diff)
	}
}
