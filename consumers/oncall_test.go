package consumers_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/consumers/alerts"
	"github.com/weir/weir/consumers/audit"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func TestEveryTargetGetsWhatItAsksForWithinItsLimits(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {token_hits: {severity: high}, anonymous_ip_hits: {above: 1, severity: medium}}")
	d.startLimiter(inMemory)
	pagerDuty, slack, hook := startReceiver(t, pagerDutyLimits), startReceiver(t, slackLimits), startReceiver(t, acceptAny)
	for range 2 { // The pace holds over both processes.
		d.startAlerts(alerts.Config{
			PagerDutyKey: routingKey + "\n", PagerDuty: pagerDuty.target(), Slack: slack.target(),
			Webhook: alerts.Target{URL: hook.url, MinSeverity: "High "},
		})
	}
	d.send(32, browse("192.0.2.7"), 2)
	d.await("firing anonymous_ip_hits 192.0.2.7")
	d.hit(101, "<!channel> & "+strings.Repeat("é\n", 160))
	pagerDuty.await(1)
	d.clock.Advance(2 * time.Hour)

	var trigger, resolve pagerDutyEvent
	posts := pagerDuty.await(2)
	testenv.Must(t, json.Unmarshal([]byte(posts[0]), &trigger))
	testenv.Must(t, json.Unmarshal([]byte(posts[1]), &resolve))
	expectEqual(t, trigger.Action+" "+trigger.Payload.Severity, "trigger error")
	expectEqual(t, resolve.Action+" "+resolve.DedupKey, "resolve "+trigger.DedupKey)

	expectIn(t, strings.Join(slack.await(4), "\n"),
		"[FIRING] anonymous_ip_hits (medium)", "[FIRING] token_hits (high)", "[RESOLVED] token_hits", `lt;!channel`)

	var fields map[string]json.RawMessage
	testenv.Must(t, json.Unmarshal([]byte(hook.await(2)[0]), &fields))
	for _, field := range []string{"alert", "status", "severity", "subject", "summary", "since"} {
		if fields[field] == nil {
			t.Errorf("the webhook got no %s", field)
		}
	}
	expectEqual(t, len(pagerDuty.bodies())+len(hook.bodies()), 4)
}

func TestAFailingTargetDelaysNoOtherAndLosesNothingInARestart(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {token_hits: {severity: critical}}")
	d.startLimiter(inMemory)
	pagerDuty, slack, hook := startReceiver(t, pagerDutyLimits), startReceiver(t, slackLimits), startReceiver(t, acceptAny)
	pagerDuty.fail(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	hook.fail(answer(http.StatusServiceUnavailable))
	cfg := alerts.Config{PagerDutyKey: routingKey, PagerDuty: pagerDuty.target(), Slack: slack.target(), Webhook: hook.target()}
	alertsRole := d.startAlerts(cfg)
	d.hit(101, "ada")
	pagerDuty.awaitAttempts(1)
	d.hit(101, "bob")
	slack.await(2)
	hook.awaitAttempts(2)
	expectIn(t, alertsRole.scrape(), `weir_alert_deliveries_total{outcome="delivered",target="webhook"} 0`)
	if strings.Contains(alertsRole.scrape(), `weir_consumer_lag_seconds{consumer="webhook"} 0`+"\n") {
		t.Error("the failing target shows no lag")
	}

	alertsRole.stop()
	pagerDuty.fail(nil)
	hook.fail(nil)
	alertsRole = d.startAlerts(cfg)
	pagerDuty.await(2)
	hook.await(2)
	alertsRole.awaitMetric(`weir_consumer_lag_seconds{consumer="webhook"} 0`)
	expectEqual(t, headlines(hook.alerts()), adaFiring+"\n"+bobFiring)
	expectEqual(t, len(slack.bodies()), 2)
}

func TestATestPageReportsEachTargetAndShowsNoSecret(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {target_failing: {disabled: true}}")
	pagerDuty, slack, hook := startReceiver(t, pagerDutyLimits), startReceiver(t, slackLimits), startReceiver(t, acceptAny)
	slack.fail(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "3")
		w.WriteHeader(http.StatusTooManyRequests)
	})
	hook.fail(answer(http.StatusBadRequest))
	cutOff := httpServer(t, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	redirecting := httpServer(t, func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, hook.url, http.StatusFound) })
	alertsRole := d.startAlerts(alerts.Config{
		PagerDutyKey: routingKey, PagerDuty: pagerDuty.target(), Slack: slack.target(), Webhook: hook.target(),
		Alertmanagers: []alerts.Target{{URL: "http://weir:s3cr3t@" + cutOff + "?key=s3cr3t"}, {URL: "http://" + redirecting}},
	})

	result := ask[admin.TestPageResult](d, admin.SendTestPage.Subject, admin.TestPageRequest{Severity: "medium"})
	expectIn(t, fmt.Sprint(result.Targets), "{pagerduty skipped }", "{slack retrying HTTP 429", "{webhook rejected HTTP 400",
		"{alertmanager "+cutOff+" retrying ", "{alertmanager "+redirecting+" retrying HTTP 302")
	slack.fail(nil)
	hook.fail(nil)
	if times := slack.awaitAttempts(2); times[1].Sub(times[0]) < 3*time.Second {
		t.Errorf("Retry-After was cut to %v", times[1].Sub(times[0]))
	}

	d.clock.Advance(time.Minute)
	hook.await(1) // The page that was rejected does not hold up the next.
	expectEqual(t, headlines(hook.alerts()), "resolved test "+result.Alert.Subject)
	shown := fmt.Sprint(result, alertsRole.scrape())
	for _, line := range alertsRole.logs.All() {
		shown += fmt.Sprintln(line.Message, line.ContextMap())
	}
	if strings.Contains(shown, "s3cr3t") || strings.Contains(shown, routingKey) {
		t.Errorf("a secret shows in:\n%s", shown)
	}
}

func TestPagesWaitForTheRightPagerDutyKeyAndTheOtherTargetsAreTold(t *testing.T) {
	t.Parallel()
	d := deploy(t, "alerts: {token_hits: {severity: high}, target_failing: {for: 0s}}")
	d.useRealTime()
	d.startLimiter(inMemory)
	pagerDuty, hook := startReceiver(t, acceptAny), startReceiver(t, acceptAny)
	pagerDuty.fail(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "Invalid routing key", http.StatusBadRequest)
	})
	cfg := alerts.Config{PagerDutyKey: "s3cr3t", PagerDuty: pagerDuty.target(), Webhook: hook.target()}
	alertsRole := d.startAlerts(cfg)
	d.hit(101, "ada")
	hook.await(2)
	expectEqual(t, headlines(hook.alerts()), adaFiring+"\nfiring target_failing pagerduty")
	expectIn(t, hook.alerts()[1].Summary, "HTTP 400", "weir alerts test")
	alertsRole.awaitMetric(`weir_alert_target_failing{target="pagerduty"} 1`)
	expectEqual(t, alertsRole.logs.FilterMessage("an on-call target's settings look wrong").Len(), 1)

	alertsRole.stop()
	pagerDuty.fail(nil)
	cfg.PagerDutyKey = routingKey
	d.startAlerts(cfg)
	d.await("resolved target_failing pagerduty")
	expectEqual(t, len(pagerDuty.await(1)), 1)
	expectIn(t, pagerDuty.bodies()[0], routingKey, "user:ada")
}

func TestARealAlertmanager(t *testing.T) {
	t.Parallel()
	program, address, folder := testenv.Program(t, "prometheus-alertmanager"), testenv.FreeAddress(t), t.TempDir()
	onCall := startReceiver(t, acceptAny)
	config := filepath.Join(folder, "alertmanager.yml")
	testenv.Must(t, os.WriteFile(config, fmt.Appendf(nil, `
route: {receiver: on-call, group_by: ["..."], group_wait: 10ms, group_interval: 200ms}
receivers: [{name: on-call, webhook_configs: [{url: %q, send_resolved: true}]}]`, onCall.url), 0o600))
	testenv.Start(t, program, "--config.file", config, "--storage.path", folder, "--web.listen-address", address, "--cluster.listen-address=").
		AwaitListening(t, address)

	d := deploy(t, "")
	d.useRealTime()
	d.startLimiter(inMemory)
	d.startAlerts(alerts.Config{Alertmanagers: []alerts.Target{{URL: "http://" + address + "/"}}})
	d.hit(101, "ada")
	expectNotice := func(n int, status string) (summary string) {
		var notice struct {
			Status string
			Alerts []struct{ Labels, Annotations map[string]string }
		}
		testenv.Must(t, json.Unmarshal([]byte(onCall.await(n)[n-1]), &notice))
		expectEqual(t, notice.Status, status)
		if got := notice.Alerts[0].Labels; !maps.Equal(got, map[string]string{"alertname": "token_hits", "severity": "medium", "source": "weir", "subject": "user:ada"}) {
			t.Errorf("the labels are %v", got)
		}
		return notice.Alerts[0].Annotations["summary"]
	}
	expectIn(t, expectNotice(1, "firing"), "had 101 hits in 1h")
	d.clock.Advance(2 * time.Hour)
	expectNotice(2, "resolved")
}

func TestWrongSettings(t *testing.T) {
	t.Parallel()
	nc, url := testenv.StartNATS(t).Connect(), startReceiver(t, acceptAny).url
	alertsRole := func(cfg alerts.Config) error { cfg.NATS = nc; return alerts.Run(t.Context(), cfg) }
	auditRole := func(cfg audit.Config) error { cfg.NATS = nc; return audit.Run(t.Context(), cfg) }
	for want, err := range map[string]error{
		"is required":                    audit.Run(t.Context(), audit.Config{}),
		"must be from 1 to 5":            alertsRole(alerts.Config{Env: role.Env{Replicas: 6}}),
		"policy: ":                       alertsRole(alerts.Config{Env: role.Env{Policy: []byte("alerts: {token_hit: {}}")}}),
		"has a URL but no key":           alertsRole(alerts.Config{PagerDuty: alerts.Target{URL: url}}),
		"Slack webhook URL: must be":     alertsRole(alerts.Config{Slack: alerts.Target{URL: strings.TrimPrefix(url, "http://")}}),
		"alert webhook minimum severity": alertsRole(alerts.Config{Webhook: alerts.Target{URL: url, MinSeverity: "urgent"}}),
		"retention: must be":             auditRole(audit.Config{RetentionDays: -1}),
		"MongoDB URI: ":                  auditRole(audit.Config{MongoURI: "mongo://weir:s3cr3t@" + testenv.FreeAddress(t)}),
	} {
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cr3t") {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
