package main

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

func TestTheCommandsThatAlertsSuggestWork(t *testing.T) {
	t.Parallel()
	service := serve(t, app.Host{}, "--roles=limiter,alerts", "--policy", policyFile(t, `
rules:
  - {name: closed, match: {resource: closed}, per: [], limit: 0/hour}
  - {name: total, per: [tenant], limit: 1/hour}
alerts:
  token_hits: {above: 0}
  anonymous_ip_hits: {above: 0}
  subnet_surge: {above: 0, addresses: 1, block: 1h}
  tenant_budget: {rule: total, for: 1s}`))
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", service.NATS)...) }
	on("alerts").expect(t, 0, "Nothing is firing.")
	for _, caller := range []string{"--user=-ada", "--token=t_5f", "--ip=2001:db8::7"} {
		on("check", "closed", caller)
	}
	on("check", "open", "--tenant=slovan")

	var suggested [][]string
	testenv.Eventually(t, "five alerts", func() bool {
		suggested = regexp.MustCompile(`(?m): weir (.*)$`).FindAllStringSubmatch(on("alerts").out, -1)
		return len(suggested) == 5
	})
	on("alerts", "--json").expect(t, 0, `"firing_total":5`, `"subject":"2001:db8::/48"`)
	for _, command := range suggested {
		on(strings.Fields(command[1])...).expect(t, 0)
	}
	on("block", "list").expect(t, 0, "user -ada is blocked", "token ", "2001:db8::/64 is blocked")
	on("limit", "list").expect(t, 0, "tenant slovan has 2/hour under total")
}

func TestSilencesAndTestPages(t *testing.T) {
	t.Parallel()
	var refusing atomic.Bool
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if refusing.Load() {
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	t.Cleanup(receiver.Close)
	service := serve(t, app.Host{}, "--roles=alerts,audit", "--pagerduty-key=key", "--pagerduty-url", receiver.URL,
		"--slack-webhook", receiver.URL, "--alertmanager", receiver.URL, "--alert-webhook", receiver.URL, "--alert-webhook-min-severity=critical")
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", service.NATS)...) }

	on("alerts", "silence", "subnet_surge", "192.0.2.7", "--for=2h", "--by=eva").expect(t, 0, "Silenced: subnet_surge for 192.0.2.0/24 until")
	on("alerts").expect(t, 0, "Silenced: subnet_surge for 192.0.2.0/24", "by eva")
	on("alerts", "unsilence", "subnet_surge", "192.0.2.0/24").expect(t, 0, "Removed")
	on("alerts", "unsilence", "subnet_surge", "192.0.2.0/24").expect(t, exitError, "no such silence")

	on("alerts", "test", "--severity=medium", "--json").expect(t, 0, `"pagerduty","outcome":"skipped"`, `"webhook","outcome":"skipped"`,
		`"slack","outcome":"delivered"`, strings.TrimPrefix(receiver.URL, "http://")+`","outcome":"delivered"`)
	refusing.Store(true)
	on("alerts", "test").expect(t, exitError, "rejected  HTTP 400", "has not reached every target")

	testenv.Eventually(t, "the four acts", func() bool { return strings.Count(on("audit", "--action=admin").out, " alerts.") == 4 })
	if audit := on("audit").out; strings.Contains(audit, "192.0.2") {
		t.Errorf("an address is in the audit log:\n%s", audit)
	}
}
