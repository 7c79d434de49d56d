package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func TestThePlansPagesCommands(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../../docs/plans.md")
	testenv.Must(t, err)
	file := policyFile(t, regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(string(page))[1])
	if checked := weir(t, "policy", "check", file); strings.Contains(checked.out, "warning") {
		t.Error(checked.out)
	}
	runLine := startLimiter(t, "--policy", file)
	commands := regexp.MustCompile("(?m)^\\$ weir (.*)\n((?:[^$`\n].*\n)*)").FindAllStringSubmatch(string(page), -1)
	if len(commands) == 0 {
		t.Fatal("the page has no commands")
	}
	for _, command := range commands {
		if got := runLine(command[1]).out; got != command[2] {
			t.Errorf("weir %s printed\n%swant\n%s", command[1], got, command[2])
		}
	}
	runLine("usage").expect(t, exitError, "--tenant acme")
	runLine("grant acme calls 5/day").expect(t, exitError, "without a window")
}
