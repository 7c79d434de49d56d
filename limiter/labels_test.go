package limiter_test

import (
	"fmt"
	"testing"

	"github.com/weir/weir/limiter/internal/fair"
)

func TestOneTenantCannotTakeEveryServiceLabel(t *testing.T) {
	t.Parallel()
	d := deploy(t, "rules: [{name: a, per: tenant, limit: 1000/minute}]")
	for i := range 120 {
		d.admit(1, fmt.Sprintf(`{"resource":"r","tenant":"greedy","service":"s%d"}`, i))
	}
	quiet := "quiet"
	for fair.Named(quiet) == fair.Named("greedy") {
		quiet += "er"
	}
	d.admit(1, fmt.Sprintf(`{"resource":"r","tenant":%q,"service":"shop"}`, quiet))
	d.expectMetrics(
		`weir_decisions_total{result="allowed",rule="a",service="other"} 70`,
		`weir_decisions_total{result="allowed",rule="a",service="shop"} 1`,
	)
}
