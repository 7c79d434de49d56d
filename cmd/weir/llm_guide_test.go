package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
)

// writeBook stands in for a model that writes 20,000 tokens if it may.
func writeBook(w http.ResponseWriter, r *http.Request) {
	var call struct {
		Limit int `json:"max_completion_tokens"`
	}
	_ = json.NewDecoder(r.Body).Decode(&call)
	output, finish := 20_000, "stop"
	if call.Limit < output {
		output, finish = call.Limit, "length"
	}
	fmt.Fprintf(w, `{"choices":[{"finish_reason":%q}],"usage":{"prompt_tokens":7,"completion_tokens":%d}}`, finish, output)
}

func TestTheLLMGuideSpendsADailyBudgetAndReportsDollars(t *testing.T) {
	t.Parallel()
	guide, err := os.ReadFile("../../docs/guides/llm-budget.md")
	testenv.Must(t, err)
	blocks := map[string][]string{}
	for _, found := range regexp.MustCompile("(?s)```(\\w+)\n(.*?)```").FindAllStringSubmatch(string(guide), -1) {
		blocks[found[1]] = append(blocks[found[1]], found[2])
	}
	if _, err := policy.Parse([]byte(strings.Join(blocks["yaml"], ""))); err != nil {
		t.Errorf("with the provider's limit: %v", err)
	}
	provider := httptest.NewServer(http.HandlerFunc(writeBook))
	defer provider.Close()
	policyFile := filepath.Join(t.TempDir(), "budget.yaml")
	testenv.Must(t, os.WriteFile(policyFile, []byte(regexp.MustCompile(`https://[\w.]+`).ReplaceAllString(blocks["yaml"][0], provider.URL)), 0o600))
	flags := strings.Fields(strings.NewReplacer("budget.yaml", policyFile, ":8080", ":0").Replace(blocks["sh"][0]))[2:]
	running := serve(t, app.Host{Now: new(testenv.Clock).Now, Tick: 100 * time.Millisecond}, flags...)

	calls := exec.Command(testenv.Program(t, "sh"), "-c", strings.ReplaceAll(blocks["sh"][1], "127.0.0.1:8080", running.Gateway[admin.Proxy]))
	testenv.Program(t, "curl")
	calls.Env = []string{"PATH=" + os.Getenv("PATH")} // Neither a key nor a proxy of this machine's is to be used.
	if got, err := calls.CombinedOutput(); err != nil || string(got) != blocks["text"][0] {
		t.Errorf("the calls printed (%v):\n%s", err, got)
	}
	for _, step := range guideStep.FindAllStringSubmatch(blocks["console"][0], -1) {
		args := append(strings.Fields(strings.ReplaceAll(step[2], "'", "")), "--nats", running.NATS)
		if args[0] == "usage" {
			expectEventually(t, step[3], args)
		} else if got := weir(t, args...); got.out != step[3] {
			t.Errorf("weir %s printed:\n%s%s", step[2], got.out, got.err)
		}
	}
}
