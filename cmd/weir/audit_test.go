package main

import (
	"bufio"
	"context"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

const closedPolicy = "rules: [{name: closed, per: [], limit: 0/hour}]"

func TestAuditSearchesAndFollows(t *testing.T) {
	t.Parallel()
	data := t.TempDir()
	service := serve(t, app.Host{}, "--policy", policyFile(t, closedPolicy), "--roles=limiter,audit", "--data", data)
	on := func(args ...string) outcome { return weir(t, append(args, "--nats", service.NATS)...) }
	on("audit").expect(t, 0, "No records since")
	on("check", "r", "--user=ada", "--tenant=slovan")
	on("check", "r\x1b[2J", "--user=bob rule=x")
	testenv.Eventually(t, "both records", func() bool { return strings.Count(on("audit", "--json").out, "\n") == 2 })

	const ada = "rate_limited      ×1  r person=ada tenant=slovan rule=closed\n"
	on("audit").expect(t, 0, ada, `"r\x1b[2J" person="bob rule=x" rule=closed`)
	if got := on("audit", "--tenant=slovan", "--action=Rate-Limited", "--since=5 min ago").out; !strings.HasSuffix(got, ada) || strings.Contains(got, "bob") {
		t.Errorf("got %s", got)
	}
	on("audit", "--until=1h").expect(t, 0, "No records")
	weir(t, "audit", "--files", filepath.Join(data, "audit"), "--person=ada", "--json").expect(t, 0, `"personId":"ada","tenantId":"slovan"`)
	on("audit", "--since=lately").expect(t, exitError, "--since: must be")
	on("audit", "--action=admn").expect(t, exitError, `did you mean "admin"`)
	on("audit", "--follow", "--until=1h").expect(t, exitError, "can't be used together")

	ctx, stop := context.WithTimeout(t.Context(), testenv.Patience)
	defer stop()
	printed, out := io.Pipe()
	ended := make(chan int, 1)
	go func() {
		defer out.Close()
		ended <- run(ctx, []string{"audit", "-f", "--since=1h", "--person=ada", "--nats", service.NATS}, terminal{out, out})
	}()
	on("check", "later", "--user=ada")
	lines := bufio.NewScanner(printed)
	for _, want := range []string{" r person=ada", " later person=ada"} {
		if !lines.Scan() || !strings.Contains(lines.Text(), want) {
			t.Errorf("got %q, want %q", lines.Text(), want)
		}
	}
	stop()
	if <-ended != 0 {
		t.Error("being stopped was an error")
	}
}

func TestMomentsAsPeopleTypeThem(t *testing.T) {
	want := testenv.Epoch
	for _, text := range []string{
		"2h", " 2 Hours ago", "2027-01-04", "2027-01-04 00:00", "2027-01-04t00:00:00", "2027-01-04T01:00+01:00", "2027-01-04T00:00:00.000Z",
	} {
		if got, err := parseMoment(text, want.Add(2*time.Hour)); err != nil || !got.Equal(want) {
			t.Errorf("%q is %v, %v", text, got, err)
		}
	}
}
