package main

import (
	"os/user"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testenv"
)

func TestACommandThatNobodyAnswersNamesTheRole(t *testing.T) {
	t.Parallel()
	nats := testenv.StartNATS(t).URL
	for command, role := range map[string]string{
		"webhook queues": "outbound", "webhook status m": "outbound", "check r": "limiter", "tier list": "limiter", "audit": "audit",
	} {
		weir(t, append(strings.Fields(command), "--nats", nats)...).expect(t, exitError, role+" role")
	}
}

func TestAnOperatorHasANameWithoutTheVariableUSER(t *testing.T) {
	t.Setenv("USER", "")
	current, err := user.Current()
	if err != nil {
		t.Skip("the system has no name for this user:", err)
	}
	if got := new(operator).name(); got != current.Username {
		t.Errorf("the name is %q, want %q", got, current.Username)
	}
}
