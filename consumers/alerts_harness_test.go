package consumers_test

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
)

func (d *deployment) startAlerts(cfg alerts.Config) *replica {
	d.t.Helper()
	r := newRole(d.t)
	d.alertsRoles = append(d.alertsRoles, r)
	if cfg.NATS == nil {
		cfg.NATS = d.connect()
	}
	cfg.Policy, cfg.Replicas, cfg.Now, cfg.Logger, cfg.Metrics = d.policy, d.replicas, d.now, r.logger, r.metrics
	r.stop = testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		cfg.Ready = ready
		return alerts.Run(ctx, cfg)
	})
	return r
}

// startLimiterAndAlerts starts a limiter, and the alerts role with no targets.
func (d *deployment) startLimiterAndAlerts() *replica {
	d.t.Helper()
	d.startLimiter(inMemory)
	return d.startAlerts(alerts.Config{})
}

// awaitStatus asks for the status until it holds. It keeps asking while there is no leader to answer.
func (d *deployment) awaitStatus(what string, holds func(admin.AlertStatus) bool) (status admin.AlertStatus) {
	d.t.Helper()
	poll(d.t, what, func() bool {
		ctx, cancel := context.WithTimeout(d.t.Context(), 5*time.Second)
		defer cancel()
		var err error
		status, err = rpc.Call[admin.AlertStatus](ctx, d.nc, admin.ShowAlerts.Subject, struct{}{})
		return err == nil && !status.CatchingUp && holds(status)
	})
	return status
}

func (d *deployment) awaitHits(user string, hits int64) {
	d.t.Helper()
	d.awaitStatus("the hits of "+user, func(status admin.AlertStatus) bool {
		return slices.ContainsFunc(status.Principals, func(p admin.Principal) bool { return p.Principal == "user:"+user && p.Hits == hits })
	})
}

// awaitAllHitsCounted waits until every hit so far has been counted, by sending one more after them.
func (d *deployment) awaitAllHitsCounted() {
	d.t.Helper()
	d.markers++
	d.hit(1, numbered("marker", d.markers))
	d.awaitHits(numbered("marker", d.markers), 1)
}

// published returns every message of the alert stream.
func (d *deployment) published() (alerts []admin.Alert) {
	d.t.Helper()
	for _, msg := range d.stored("WEIR_ALERTS") {
		var alert admin.Alert
		testenv.Must(d.t, json.Unmarshal(msg.Data, &alert))
		alerts = append(alerts, alert)
	}
	return alerts
}

func headline(alert admin.Alert) string {
	return strings.TrimSpace(strings.Join([]string{alert.Status, alert.Name, alert.Subject, alert.Held}, " "))
}

func headlines(alerts []admin.Alert) string {
	lines := make([]string, len(alerts))
	for i, alert := range alerts {
		lines[i] = headline(alert)
	}
	return strings.Join(lines, "\n")
}

// await returns the latest alert with a headline such as "firing token_hits user:ada".
func (d *deployment) await(wanted string) (found admin.Alert) {
	d.t.Helper()
	poll(d.t, wanted, func() bool {
		for _, alert := range d.published() {
			if headline(alert) == wanted {
				found = alert
			}
		}
		return found.Name != ""
	})
	return found
}

// rounds is how many rounds all the alerts processes have finished.
func (d *deployment) rounds() (total float64) {
	for _, r := range d.alertsRoles {
		families, err := r.metrics.Gather()
		testenv.Must(d.t, err)
		for _, family := range families {
			if family.GetName() == "weir_alerts_rounds_total" {
				total += family.GetMetric()[0].GetCounter().GetValue()
			}
		}
	}
	return total
}

// expectOnly waits for a whole round, in which a wrong alert would appear, and then compares all that were published.
func (d *deployment) expectOnly(wanted ...string) {
	d.t.Helper()
	before := d.rounds()
	poll(d.t, "a whole round", func() bool { return d.rounds() >= before+2 })
	expectEqual(d.t, headlines(d.published()), strings.Join(wanted, "\n"))
}
