package dashboard_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/overrides"
	"github.com/weir/weir/subjects"
)

// BenchmarkPages times each request until its reply is whole, with no answer taken from the cache. That
// holds for up to 100 iterations, after which a tenant is asked about again.
func BenchmarkPages(b *testing.B) {
	for _, tenants := range []int{100, 10_000} {
		b.Run(fmt.Sprint("tenants=", tenants), func(b *testing.B) {
			d := deployTenants(b, tenants)
			board, mux := dashboard.New(b.Context(), dashboard.Config{NATS: d.Conn, Loopback: true}), http.NewServeMux()
			board.AskEveryTime()
			board.Mount(mux)
			wholeState := []string{fmt.Sprint(`"total":`, tenants), fmt.Sprint(`"pending":`, tenants), `"budgets":[{`}
			await(b, mux, "GET /api/state", wholeState...)
			await(b, mux, fmt.Sprint("GET /api/find?q=t", tenants-1), `"name":"calls","count":1`)

			b.Run("state", func(b *testing.B) {
				for b.Loop() {
					await(b, mux, "GET /api/state", wholeState...)
				}
			})
			b.Run("search for nobody", func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					await(b, mux, fmt.Sprint("GET /api/find?q=nobody", i), `"pages":[]}`)
				}
			})
			b.Run("tenant's page", func(b *testing.B) {
				for i := 0; b.Loop(); i++ {
					await(b, mux, fmt.Sprint("GET /api/find?q=t", i%tenants),
						`"plan":{`, `"kind":"tier"`, `"used":1`, `"name":"calls","count":1`, `"pending":1`, `"usage_history":{"data"`)
				}
			})
		})
	}
}

// deployTenants gives each tenant an entry in the policy, a live tier, metered use, a hit and a backlog.
func deployTenants(b *testing.B, tenants int) dashboardtest.Deployment {
	var policy strings.Builder
	policy.WriteString(`
tiers: {pro: {multiplier: 2}}
rules: [{name: calls, per: [tenant], algorithm: fixed_window, limit: 1/month, meter: true}]
alerts: {tenant_budget: {rule: calls}}
outbound: {allow_networks: [127.0.0.1], queues: {paused: {rate: 0/hour}}}
tenants:
`)
	for i := range tenants {
		fmt.Fprintf(&policy, "  t%d: {tier: pro}\n", i)
	}
	d := dashboardtest.Deploy(b)
	d.Serve(policy.String())
	receiver := d.Receiver(http.StatusOK, "")
	for i := range tenants {
		tenant := fmt.Sprint("t", i)
		dashboardtest.Call[overrides.Change](d, admin.SetTier.Subject, overrides.Setting{Tenant: tenant, Tier: "default"})
		d.Check(2, subjects.Check{Resource: "read", Tenant: tenant, User: "user-of-" + tenant})
		d.Send(1, subjects.Webhook{Tenant: tenant, Queue: "paused", URL: receiver})
	}
	return d
}
