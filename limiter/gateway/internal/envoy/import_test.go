package envoy_test

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/gateway/internal/envoy"
)

func importText(texts ...string) ([]byte, []envoy.Note, error) {
	var files []envoy.File
	for i, text := range texts {
		files = append(files, envoy.File{Name: fmt.Sprintf("%c.yaml", 'a'+i), Text: []byte(text)})
	}
	return envoy.Import(files)
}

func TestWhatCannotBeCarriedOverIsNamedWithItsLine(t *testing.T) {
	text, notes, err := importText(`domain: d
descriptors:
  - key: plan
    detailed_metric: true
    descriptors:
      - key: path
        rate_limit:
          unit: minute
          requests_per_unit: 1
          replaces:
            - name: other
      - {key: path, value: /free}
  - {key: plan, value: gold}
`, `domain: d
descriptors:
  - {key: remote_address, value: "10.1*", rate_limit: {unit: day, requests_per_unit: 1}}
  - {key: resource, value: Export, rate_limit: {unit: day, requests_per_unit: 1}}
`)
	want := []string{
		"a.yaml:4: detailed_metric is left out",
		`a.yaml:11: replaces is left out`,
		`b.yaml:3: the limits for "10.1*" are left out`,
		"b.yaml:4: resource is compared without case",
		"b.yaml:4: the key resource replaces",
	}
	if err != nil || len(notes) != len(want) {
		t.Fatalf("got %v, %v", notes, err)
	}
	for i, note := range notes {
		if !strings.HasPrefix(note.String(), want[i]) || !strings.Contains(string(text), "#   "+want[i]) {
			t.Errorf("got %s, want %s", note, want[i])
		}
	}
}

func TestAWrongFileIsRefusedWithItsLine(t *testing.T) {
	const start = "domain: d\ndescriptors:\n"
	for text, want := range map[string]string{
		"":                                      "a.yaml:1: has no domain",
		start + "  - key: a\n    rate_limt: {}": `a.yaml:4: unknown field "rate_limt"`,
		start + "  - value: a":                  "a.yaml:3: a descriptor has no key",
		start + "  - key: a\n  - key: a":        "a.yaml:4: this key and value are given twice, first on line 3",
		start + "  - key: a\n    rate_limit: {unit: fortnight}":       "a.yaml:4: unit:",
		start + "  - {key: a, rate_limit: {requests_per_unit: lots}}": "a.yaml:3: requests_per_unit:",
		start + "  - {key: a, value: [b]}":                            "a.yaml:3: must be a single value",
	} {
		if _, _, err := importText(text); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func TestAliasesAndSeveralDocumentsAreRead(t *testing.T) {
	text, _, err := importText("---\ndomain: a\ndescriptors:\n  - {key: k, rate_limit: {unit: day, requests_per_unit: &n 12}}\n" +
		"  - {key: l, rate_limit: {unit: day, requests_per_unit: *n}}\n---\ndomain: b\ndescriptors: [{key: k, rate_limit: {unit: month, requests_per_unit: 1}}]\n---\n")
	if err != nil || strings.Count(string(text), "12/day") != 2 || !strings.Contains(string(text), "1/720h") {
		t.Errorf("got %v:\n%s", err, text)
	}
}

func TestWhateverEnvoysServiceAcceptsIsImported(t *testing.T) {
	const plain = "domain: d\ndescriptors:\n  - key: k\n    rate_limit: {unit: day, requests_per_unit: 12}\n"
	block := "|\n" + regexp.MustCompile(`(?m)^`).ReplaceAllString(plain, "    ")
	configMap := "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: limits}\ndata:\n  LOG_LEVEL: debug\n  EMPTY:\n  config.yaml: "
	for text, source := range map[string]string{
		"name: d\n" + plain: "a.yaml:4",
		plain + "    metadata: {service: {any: [1, 2.5]}}\n    name: out-of-place\n": "a.yaml:3",
		"domain: other\n" + plain: "a.yaml:4",
		"domain: d\ndescriptors:\n  - {key: a, rate_limit: &r {unit: day, unlimited: true}}\n  - {key: k, rate_limit: {<<: *r, unlimited: no, requests_per_unit: 1_2}}": "a.yaml:4",
		configMap + block: "a.yaml:10",
		"kind: Service\nspec: {}\n---\n" + configMap + block + "\n---\n# The end\n":                      "a.yaml:13",
		fmt.Sprintf(`{"kind": "List", "items": [{"kind": "ConfigMap", "data": {"c.yaml": %q}}]}`, plain): "a.yaml[c.yaml]:3",
	} {
		imported, _, err := importText(text)
		if err != nil {
			t.Errorf("%s\n%v", text, err)
			continue
		}
		p, _ := policy.Parse(imported)
		if rule := p.Rule("d-k"); len(p.Rules) != 1 || rule == nil || rule.Limit.Count != 12 || !strings.Contains(string(imported), "# "+source+"\n") {
			t.Errorf("%s\nbecame:\n%s", text, imported)
		}
	}
}

func FuzzAnImportIsAValidPolicyOrAnError(f *testing.F) {
	sample, err := os.ReadFile("testdata/edge.yaml")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(sample))
	f.Fuzz(func(t *testing.T, text string) {
		if imported, _, err := importText(text); err == nil {
			if _, err := policy.Parse(imported); err != nil {
				t.Errorf("%v in:\n%s", err, imported)
			}
		}
	})
}

func TestAPeerThatMayNotAskIsDenied(t *testing.T) {
	server := envoy.NewServer(envoy.Config{MayAsk: netip.Addr.IsLoopback, Count: func(admin.Outcome) {}})
	defer server.Stop(t.Context())
	for address, want := range map[string]codes.Code{"192.0.2.7": codes.PermissionDenied, "127.0.0.1": codes.InvalidArgument} {
		ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: &net.TCPAddr{IP: net.ParseIP(address)}})
		if _, err := server.ShouldRateLimit(ctx, &rls.RateLimitRequest{}); status.Code(err) != want {
			t.Errorf("%s: %v", address, err)
		}
	}
}
