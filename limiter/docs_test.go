package limiter_test

import (
	"encoding/json"
	"os"
	"regexp"
	"testing"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

func excerpts(t *testing.T, page, pattern string) [][]string {
	t.Helper()
	text, err := os.ReadFile("../docs/" + page)
	testenv.Must(t, err)
	found := regexp.MustCompile(pattern).FindAllStringSubmatch(string(text), -1)
	if len(found) == 0 {
		t.Fatalf("%s has no examples", page)
	}
	return found
}

func TestTheProtocolPagesExchanges(t *testing.T) {
	t.Parallel()
	d := deploy(t, "")
	for _, exchange := range excerpts(t, "protocol.md", `(?m)^([a-z.]+) +(\{.*)\n +→ +(.*)$`) {
		var want, got map[string]any
		testenv.Must(t, json.Unmarshal([]byte(exchange[3]), &want))
		testenv.Must(t, json.Unmarshal([]byte(d.send(exchange[1], exchange[2])), &got))
		for field := range want {
			if got[field] != want[field] {
				t.Errorf("%s\ngot %v", exchange[0], got)
			}
		}
	}
}

func TestThePolicyPagesFiles(t *testing.T) {
	for _, file := range excerpts(t, "policy.md", "(?s)```yaml\n(.*?)```") {
		if p, err := policy.Parse([]byte(file[1])); err != nil || len(p.Warnings) > 0 {
			t.Errorf("%s\n%v", file[1], err)
		}
	}
}
