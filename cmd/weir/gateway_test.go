package main

import (
	"encoding/json"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestTheGatewayRunsOnlyWithAnAddressAndItsRole(t *testing.T) {
	t.Parallel()
	for flags, runs := range map[string]bool{
		"--roles=gateway --gateway=127.0.0.1:0": true,
		"--roles=limiter --gateway=127.0.0.1:0": false,
		"--roles=limiter,gateway":               false,
	} {
		var banner strings.Builder
		address := serve(t, app.Host{Out: &banner}, strings.Fields(flags)...).Gateway[admin.API]
		if (address != "") != runs || strings.Contains(banner.String(), "gateway\n") != runs || !strings.Contains(banner.String(), address) {
			t.Errorf("%s: the API is at %q, and the banner is:\n%s", flags, address, &banner)
		}
	}
}

func TestWrongGatewayFlagsNameTheCause(t *testing.T) {
	t.Parallel()
	for flags, want := range map[string]string{
		"":                       "--roles gateway needs an address",
		"--proxy=127.0.0.1:0":    "--proxy needs --upstream",
		"--upstream=127.0.0.1:1": "--upstream needs --proxy",
		"--gateway-grpc=8081":    "--gateway-grpc: listen tcp",
		"--proxy=127.0.0.1:0 --upstream=ftp://127.0.0.1":                                         "--upstream: must be a URL",
		"--proxy=127.0.0.1:0 --upstream=http://127.0.0.1:1/?a=b":                                 "no query",
		"--gateway=127.0.0.1:0 --policy=" + policyFile(t, "gateway: {jwt: {jwks: absent.json}}"): "jwks: open absent.json",
	} {
		start := []string{"serve", "--roles=gateway", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir()}
		weir(t, append(start, strings.Fields(flags)...)...).expect(t, exitError, want)
	}
}

func TestImportPrintsThePolicyApartFromItsNotes(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "edge.yaml")
	testenv.Must(t, os.WriteFile(file, []byte("domain: d\ndescriptors:\n  - {key: k, detailed_metric: true, rate_limit: {unit: hour, requests_per_unit: 5}}"), 0o600))
	imported := weir(t, "policy", "import", "envoy", file)
	imported.expect(t, 0, "limit: 5/hour")
	if !strings.Contains(imported.err, "edge.yaml:3: detailed_metric") {
		t.Errorf("standard error has %q", imported.err)
	}
	weir(t, "policy", "check", policyFile(t, imported.out)).expect(t, 0, "is valid (rules: 1)")
	weir(t, "policy", "import", "envoy", file, file).expect(t, exitError, "edge.yaml:3: this key and value are given twice")
}

func TestOneProcessWithBothRolesCountsWhileNATSIsAway(t *testing.T) {
	t.Parallel()
	broker := testenv.StartNATS(t)
	addresses := serve(t, app.Host{}, "--roles=limiter,gateway", "--gateway=127.0.0.1:0", "--nats", broker.URL,
		"--policy", policyFile(t, "rules: [{name: once, per: [], limit: 1/day, algorithm: sliding_log}]"))
	broker.Stop()
	defer broker.Start() // Without it, the limiter would take a long time to stop.
	for _, want := range []bool{true, false} {
		response, err := http.Post("http://"+addresses.Gateway[admin.API]+"/v1/check", "application/json", strings.NewReader(`{"resource": "r"}`))
		testenv.Must(t, err)
		var decision subjects.Decision
		testenv.Must(t, errors.Join(json.NewDecoder(response.Body).Decode(&decision), response.Body.Close()))
		if decision.Allowed != want || decision.Degraded {
			t.Errorf("got %+v, want allowed to be %v", decision, want)
		}
	}
}

func TestTheBannerSaysWhereCountsAreSavedWithoutRedis(t *testing.T) {
	t.Parallel()
	var banner strings.Builder
	data := t.TempDir()
	serve(t, app.Host{Out: &banner}, "--roles=limiter", "--data", data)
	if !strings.Contains(banner.String(), "saved in "+data) {
		t.Errorf("the banner is:\n%s", &banner)
	}
}
