package main

import (
	"bytes"
	"context"
	"io"
	"os/user"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/testenv"
)

// outcome is how a command ended.
type outcome struct {
	code     int
	out, err string
}

// weir runs a command line in this process.
func weir(t *testing.T, args ...string) outcome {
	t.Helper()
	var out, err bytes.Buffer
	code := run(t.Context(), args, terminal{&out, &err})
	return outcome{code, out.String(), err.String()}
}

// expect fails unless the command ended with the code and printed every piece.
func (o outcome) expect(t *testing.T, code int, pieces ...string) {
	t.Helper()
	if o.code != code {
		t.Fatalf("exit code %d, want %d\n%s%s", o.code, code, o.out, o.err)
	}
	for _, piece := range pieces {
		if !strings.Contains(o.out+o.err, piece) {
			t.Errorf("the output lacks %q:\n%s%s", piece, o.out, o.err)
		}
	}
}

// serve runs the service in this process, on free ports, with further flags.
func serve(t *testing.T, host app.Host, flags ...string) app.Addresses {
	t.Helper()
	var command serveCommand
	_, err := kong.Must(&command).Parse(append([]string{"--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir()}, flags...))
	testenv.Must(t, err)
	if host.Logger == nil {
		host.Logger = zap.NewNop()
	}
	if host.Out == nil {
		host.Out = io.Discard
	}
	var addresses app.Addresses
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		host.Ready = func(running app.Addresses) {
			addresses = running
			ready()
		}
		return app.Run(ctx, command.Config, host)
	})
	return addresses
}

func TestHelpAndUnknownFlags(t *testing.T) {
	weir(t).expect(t, 0, "serve")
	weir(t, "serve", "--help").expect(t, 0, "--store-timeout", "WEIR_STORE_TIMEOUT")
	weir(t, "serve", "--rdis", "x").expect(t, exitError, "--redis")
}

func TestAnEmptyLastCellKeepsATableAligned(t *testing.T) {
	var out strings.Builder
	terminal{out: &out}.table([][]string{{"RESULT", "RESPONSE"}, {"HTTP 410 Gone", ""}, {"HTTP 500", "down"}})
	const want = "RESULT         RESPONSE\nHTTP 410 Gone\nHTTP 500       down\n"
	if out.String() != want {
		t.Errorf("got:\n%swant:\n%s", out.String(), want)
	}
}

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
