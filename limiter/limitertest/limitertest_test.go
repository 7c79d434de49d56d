package limitertest_test

import (
	"testing"
	"time"

	"github.com/weir/weir/limiter/limitertest"
	"github.com/weir/weir/subjects"
)

func TestOneExportAnHour(t *testing.T) {
	weir := limitertest.Start(t, "rules: [{name: exports, per: [user], limit: 1/hour, algorithm: sliding_log}]")
	allowed := func() bool {
		decision, err := weir.Client.Check(t.Context(), subjects.Check{Resource: "export", User: "ada"})
		if err != nil {
			t.Fatal(err)
		}
		return decision.Allowed
	}
	if !allowed() || allowed() {
		t.Fatal("want the first export allowed and the second refused")
	}
	weir.Advance(time.Hour)
	if !allowed() {
		t.Fatal("want an export allowed an hour later")
	}
}
