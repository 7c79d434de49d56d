package client_test

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

func TestARefusalDescribesItsRuleAndNamesNoOtherCaller(t *testing.T) {
	t.Parallel()
	longName := strings.Repeat("x", 300)
	weir := limitertest.Start(t, `
rules:
  - {name: writes, match: {service: registry, operation: [write, mutate], user: [ada, bo]}, per: [tenant], limit: 1/15m}
  - {name: office, match: {resource: admin}, require: {ip: 192.0.2.0/24}}
  - {name: bulk, match: {resource: [bulk, `+longName+`]}, require: {scopes: bulk}}
`)
	for _, c := range []struct {
		check subjects.Check
		want  *subjects.RuleSummary
	}{
		{
			subjects.Check{Resource: "r", Service: "registry", Operation: "write", User: "ada", Tenant: "slovan", Cost: 2, Detail: true},
			&subjects.RuleSummary{Period: "15 minutes", Per: []string{"tenant"}, Covers: "service registry and operation write or mutate"},
		},
		{subjects.Check{Resource: "admin", Detail: true}, &subjects.RuleSummary{Covers: "resource admin", Requires: "ip"}},
		{
			subjects.Check{Resource: "bulk", Detail: true},
			&subjects.RuleSummary{Covers: ("resource bulk or " + longName)[:197] + "...", Requires: "the scope bulk"},
		},
		{subjects.Check{Resource: "admin"}, nil},
	} {
		decision, err := weir.Client.Check(t.Context(), c.check)
		testenv.Must(t, err)
		if diff := cmp.Diff(c.want, decision.About); diff != "" || decision.Allowed {
			t.Errorf("%+v got %+v:\n%s", c.check, decision, diff)
		}
	}
}
