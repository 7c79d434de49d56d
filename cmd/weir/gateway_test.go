package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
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
