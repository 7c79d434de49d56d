package policy

import (
	"os"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestOnlyTheProxyAnswersAboutUsage(t *testing.T) {
	const text = "rules: [{name: a, per: ip, limit: 99/m}]\ngateway: {routes: [{path: /u, usage: true}]}"
	for door, want := range map[*Door][]string{
		Proxy:       nil,
		ForwardAuth: {"gateway: routes: /u: usage: forward auth answers no request itself, so the app gets these; that needs the proxy"},
	} {
		if diff := cmp.Diff(want, warningsAt(t, text, door)); diff != "" {
			t.Errorf("at %s: %s", door.Name, diff)
		}
	}
}

func TestThePolicyOfTheGuideToSellingAnAPIGivesNoWarning(t *testing.T) {
	page, err := os.ReadFile("../../docs/guides/sell-an-api.md")
	if err != nil {
		t.Fatal(err)
	}
	_, text, _ := strings.Cut(string(page), "```yaml")
	text, _, _ = strings.Cut(text, "```")
	if got := warningsAt(t, text, Proxy); got != nil {
		t.Errorf("got %q", got)
	}
}
