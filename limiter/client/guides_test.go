package client_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func TestTheCodeInTheGuidesIsCompiled(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		testenv.Must(t, err)
		return string(text)
	}
	squeeze := func(code string) string { return strings.Join(strings.Fields(code), "") }
	sources, err := filepath.Glob("../*/example_test.go")
	testenv.Must(t, err)
	compiled := ""
	for _, source := range append(sources, "../limitertest/limitertest_test.go", "../ts/test/guides.ts", "../ts/test/wait.test.ts") {
		compiled += squeeze(read(source))
	}
	for _, guide := range []string{"clients", "policy", "guides/mcp-server", "guides/http-api", "guides/plain-nats", "guides/throttle-your-own-calls"} {
		blocks := regexp.MustCompile("(?s)```(?:go|ts)\r?\n(.*?)```").FindAllStringSubmatch(read("../../docs/"+guide+".md"), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no code", guide)
		}
		for _, block := range blocks {
			if !strings.Contains(compiled, squeeze(block[1])) {
				t.Errorf("%s has code that is in no example:\n%s", guide, block[1])
			}
		}
	}
}
