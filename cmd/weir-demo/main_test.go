package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/client"
	"github.com/weir/weir/subjects"
)

func TestTheDemoFillsTheDashboardAndLeavesNothing(t *testing.T) {
	temp := t.TempDir()
	t.Setenv("TMPDIR", temp)
	var url, natsURL string
	stop := testenv.Run(t, func(ctx context.Context, ready func()) error {
		printed, out := io.Pipe()
		defer out.Close()
		go func() {
			for lines := bufio.NewScanner(printed); lines.Scan(); {
				if line := strings.TrimSpace(lines.Text()); strings.HasPrefix(line, "http://") {
					url = line
				} else if _, address, found := strings.Cut(line, "--tenant dukla --nats "); found {
					natsURL = address
					ready()
				}
			}
		}()
		return run(ctx, flags{HTTP: "127.0.0.1:0", Listen: "127.0.0.1:0"}, out)
	})

	unseen := []string{
		`"total":\{"allowed":[1-9][^,]*,"refused":[1-9]`, `"principal":"user:import-script"`, `"budgets":\[\{"tenant":"tatran"`,
		`"tenant":"spartak","pending":[1-9]`, `"letters":\[\{"id":"result-1","tenant":"dukla"`,
		`"kind":"tier"`, `"kind":"limit"`, `"kind":"block"`, `"alert":"token_hits","status":"firing"`,
		`"response":"[^,]*subscription was deleted`, `"retry_after":true`, `"factor":0\.`, `"api":\{"allowed":[1-9]`,
	}
	for deadline := time.Now().Add(testenv.Patience); len(unseen) > 0; time.Sleep(500 * time.Millisecond) {
		response, err := http.Get(url + "/api/state")
		testenv.Must(t, err)
		state, err := io.ReadAll(response.Body)
		response.Body.Close()
		testenv.Must(t, err)
		unseen = slices.DeleteFunc(unseen, func(pattern string) bool { return regexp.MustCompile(pattern).Match(state) })
		if time.Now().After(deadline) {
			t.Fatalf("never saw %q in %s", unseen, state)
		}
	}

	limits, err := client.New(testenv.Connect(t, natsURL), client.Config{Timeout: testenv.Patience})
	testenv.Must(t, err)
	testenv.Eventually(t, "dukla to spend money", func() bool {
		usage, err := limits.Usage(t.Context(), subjects.Check{Tenant: "dukla"})
		return err == nil && slices.ContainsFunc(usage, func(u subjects.RuleUsage) bool { return u.Unit == subjects.MicroUSD && u.Used > 0 })
	})

	stop()
	if left, err := os.ReadDir(temp); err != nil || len(left) > 0 {
		t.Errorf("left behind: %v, %v", left, err)
	}
}

func TestABusyPortIsNamed(t *testing.T) {
	busy, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Must(t, err)
	defer busy.Close()
	for _, f := range []flags{
		{HTTP: busy.Addr().String(), Listen: "127.0.0.1:0"},
		{HTTP: "127.0.0.1:0", Listen: busy.Addr().String()},
	} {
		if err := run(t.Context(), f, io.Discard); err == nil || !strings.Contains(err.Error(), busy.Addr().String()) {
			t.Errorf("%+v: %v", f, err)
		}
	}
}
