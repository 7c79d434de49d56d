package consumers_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const (
	adaFiring   = "firing token_hits user:ada"
	adaResolved = "resolved token_hits user:ada"
	bobFiring   = "firing token_hits user:bob"
)

func TestCountsAndAlertsSurviveARestart(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	alertsRole := d.startLimiterAndAlerts()
	d.hit(60, "ada")
	d.publish(events.Hit, "not an event")
	d.awaitAllHitsCounted()
	alertsRole.stop()

	d.hit(41, "ada")
	alertsRole = d.startAlerts(alerts.Config{})
	expectEqual(t, d.await(adaFiring).Count, 101)
	alertsRole.stop()

	alertsRole = d.startAlerts(alerts.Config{})
	d.awaitHits("ada", 101)
	d.expectOnly(adaFiring)
	alertsRole.stop()

	d.clock.Advance(2 * time.Hour)
	d.startAlerts(alerts.Config{})
	d.awaitStatus("the new leader", func(status admin.AlertStatus) bool { return len(status.Firing) == 1 })
	d.clock.Advance(5 * time.Minute)
	d.await(adaResolved)
}

func TestTwoConsumersPageOnceEvenWhenBothThinkTheyLead(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiter(inMemory)
	hook, link := startReceiver(t, acceptAny), testenv.StartLink(t, d.server.Address)
	first := d.startAlerts(alerts.Config{Env: role.Env{NATS: testenv.Connect(t, link.Address)}, Webhook: hook.target()})
	second := d.startAlerts(alerts.Config{Webhook: hook.target()})
	d.hit(101, "ada")
	hook.await(1)
	d.expectOnly(adaFiring)
	expectIn(t, second.scrape(), "weir_alerts_leader 0")

	link.Stall()
	d.hit(101, "bob")
	d.await(bobFiring)
	for _, both := range []*replica{first, second} {
		expectIn(t, both.scrape(), "\nweir_alerts_leader 1\n")
	}
	link.Resume()
	first.awaitMetric("weir_alerts_leader 0")
	hook.await(2)
	d.expectOnly(adaFiring, bobFiring)
	expectEqual(t, headlines(hook.alerts()), adaFiring+"\n"+bobFiring)
}

func TestAlertsGoOnWhenNATSComesBackEmpty(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiter(inMemory)
	hook := startReceiver(t, acceptAny)
	d.startAlerts(alerts.Config{Webhook: hook.target()})
	d.hit(101, "ada")
	d.hit(100, "bob")
	d.awaitHits("bob", 100)
	hook.await(1)

	d.server.RestartEmpty()
	d.awaitLimiter()
	d.hit(1, "bob")
	hook.await(2)
	expectEqual(t, headlines(hook.alerts()), adaFiring+"\n"+bobFiring)
}

func TestAStormIsGrouped(t *testing.T) {
	t.Parallel()
	const users = 300 // More than one round publishes, and than a status lists.
	d := deploy(t, "alerts: {token_hits: {above: 0}}")
	d.startLimiter(inMemory)
	hook := startReceiver(t, acceptAny)
	alertsRole := d.startAlerts(alerts.Config{Webhook: hook.target()})
	checks := make([]subjects.Check, users)
	for i := range checks {
		checks[i] = comment(numbered("u", i))
		checks[i].Cost = 11
	}
	d.decide(checks)
	status := d.awaitStatus("the whole storm", func(status admin.AlertStatus) bool { return status.FiringTotal == users+1 })
	expectEqual(t, len(status.Firing), admin.MaxAlertsListed)
	expectEqual(t, strings.Count(alertsRole.scrape(), "\nweir_principal_hits{"), admin.MaxPrincipals)
	hook.await(11)
	expectEqual(t, headline(hook.alerts()[10]), "firing token_hits many")
	expectIn(t, hook.alerts()[10].Summary, "A storm of token_hits", "weir alerts")

	d.clock.Advance(65 * time.Minute)
	poll(t, "the storm's end", func() bool { return strings.HasSuffix(headlines(hook.alerts()), "resolved token_hits many") })
	if pages := len(hook.alerts()); pages > 23 { // 11 fire and resolve, and the group may be repeated for its later members.
		t.Errorf("%d pages", pages)
	}
	expectEqual(t, strings.Count(headlines(d.published()), "firing token_hits user:"), users)
}

func TestASilenceHoldsAPageUntilItEnds(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiter(inMemory)
	hook := startReceiver(t, acceptAny)
	cfg := alerts.Config{Webhook: hook.target()}
	alertsRole := d.startAlerts(cfg)
	ask[admin.Silence](d, admin.SilenceAlert.Subject, admin.SilenceRequest{Alert: " Token-Hits", Subject: "User:ada", For: "30 Minutes", By: "eva"})
	alertsRole.stop()
	d.startAlerts(cfg)

	d.hit(101, "ada")
	d.await(adaFiring + " silenced")
	d.hit(101, "bob")
	hook.await(1)
	d.clock.Advance(30 * time.Minute)
	hook.await(2)
	expectEqual(t, headlines(hook.alerts()), bobFiring+"\n"+adaFiring)
}

func TestWrongAdminRequests(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startAlerts(alerts.Config{})
	type silence = admin.SilenceRequest
	refuses := func(subject string, request any, want string) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		defer cancel()
		_, err := rpc.Call[struct{}](ctx, d.nc, subject, request)
		if refusal, ok := errors.AsType[*subjects.Error](err); !ok || !strings.Contains(refusal.Message, want) {
			t.Errorf("%+v: got %v, want %s", request, err, want)
		}
	}
	for want, request := range map[string]silence{
		`did you mean "token_hits"`: {Alert: "token_hit", For: "1h"},
		"for: ":                     {Alert: "token_hits"},
		"must be user:ID":           {Alert: "token_hits", Subject: "ada", For: "1h"},
		"wider than the /24":        {Alert: "subnet_surge", Subject: "10.0.0.0/8", For: "1h"},
		"neither an IP address":     {Alert: "anonymous_ip_hits", Subject: "nowhere", For: "1h"},
		"is always redis":           {Alert: "store_down", Subject: "valkey", For: "1h"},
		"subject is up to":          {Alert: "dead_letters", Subject: strings.Repeat("x", 600), For: "1h"},
	} {
		refuses(admin.SilenceAlert.Subject, request, want)
	}
	refuses(admin.UnsilenceAlert.Subject, silence{Alert: "store_down"}, "no such silence")
	refuses(admin.SendTestPage.Subject, admin.TestPageRequest{Severity: "loud"}, "severity: ")

	for i := range admin.MaxSilences {
		silenced := ask[admin.Silence](d, admin.SilenceAlert.Subject, silence{Alert: "subnet_surge", Subject: fmt.Sprintf("10.0.%d.7", i), For: "1h"})
		expectEqual(t, silenced.Subject, fmt.Sprintf("10.0.%d.0/24", i))
	}
	refuses(admin.SilenceAlert.Subject, silence{Alert: "dead_letters", Subject: "slovan", For: "1h"}, "100 silences already")
	ask[admin.Silence](d, admin.SilenceAlert.Subject, silence{Alert: "subnet_surge", For: "1h"}) // As that refusal advises.
}

func TestANewThresholdAppliesToPastHits(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiter(inMemory)
	updates := make(chan []byte, 1)
	d.startAlerts(alerts.Config{Env: role.Env{PolicyUpdates: updates}})
	d.hit(51, "ada")
	d.awaitHits("ada", 51)
	updates <- []byte("extends: platform\nalerts: {token_hits: {above: 50}}")
	expectEqual(t, d.await(adaFiring).Count, 51)
	updates <- []byte("extends: platform\nalerts: {token_hits: {disabled: true}}")
	d.await(adaResolved)
	d.awaitHits("ada", 51)
}

func TestWhatTheAlertsRoleStores(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	d.startLimiterAndAlerts()
	ask[admin.Silence](d, admin.SilenceAlert.Subject, admin.SilenceRequest{Alert: "token_hits", Subject: "user:bob", For: "1d", By: "eva"})
	d.hit(101, "ada")
	d.await(adaFiring)
	d.clock.Advance(2 * time.Hour)
	d.await(adaResolved)
	d.hit(101, "bob")
	d.await(bobFiring + " silenced")

	var got strings.Builder
	for _, msg := range d.stored("WEIR_ALERTS") {
		fmt.Fprintf(&got, "%s %s\n", msg.Subject, msg.Data)
	}
	bucket, err := d.js.KeyValue(t.Context(), "weir_alerts")
	testenv.Must(t, err)
	silences, err := bucket.Get(t.Context(), "v1.silences")
	testenv.Must(t, err)
	fmt.Fprintf(&got, "%s %s\n", silences.Key(), silences.Value())
	expectGolden(t, "alerts-version1.txt", got.String())
}
