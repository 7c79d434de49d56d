package consumers_test

import (
	"testing"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/role"
)

func TestAnAlertLinksToItsSubjectsPage(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiter(inMemory)
	d.startAlerts(alerts.Config{DashboardURL: " https://ops.example/weir/ "})
	d.hit(101, "a b+<é>/#")
	expectEqual(t, d.await("firing token_hits user:a b+<é>/#").Link, "https://ops.example/weir/#/find/user%3Aa%20b%2B%3C%C3%A9%3E%2F%23")

	for _, wrong := range []string{"ops.example", "https://eva:secret@ops.example", "https://ops.example/#/"} {
		if alerts.Run(t.Context(), alerts.Config{Env: role.Env{NATS: d.nc}, DashboardURL: wrong}) == nil {
			t.Errorf("%s was accepted", wrong)
		}
	}
}
