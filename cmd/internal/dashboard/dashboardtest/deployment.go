// Package dashboardtest starts the deployments that the dashboard's tests look at.
package dashboardtest

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// Deployment is a NATS server, on which a test starts Weir's processes.
type Deployment struct {
	T    testing.TB
	NATS *testenv.NATS
	Conn *nats.Conn
}

// Deploy starts the NATS server and connects to it.
func Deploy(t testing.TB, configure ...func(*server.Options)) Deployment {
	started := testenv.StartNATS(t, configure...)
	return Deployment{t, started, started.Connect()}
}

// Serve runs weir serve, and returns the URL of its dashboard.
func (d Deployment) Serve(policy string, flags ...string) (url string, stop func()) {
	d.T.Helper()
	dir := d.T.TempDir()
	file := filepath.Join(dir, "policy.yaml")
	testenv.Must(d.T, os.WriteFile(file, []byte(policy), 0o600))
	var cfg app.Config
	_, err := kong.Must(&cfg).Parse(append([]string{"--nats", d.NATS.URL, "--http=127.0.0.1:0", "--data", dir, "--policy", file}, flags...))
	testenv.Must(d.T, err)
	stop = testenv.Run(d.T, func(ctx context.Context, ready func()) error {
		return app.Run(ctx, cfg, app.Host{
			Logger: zap.NewNop(), Out: io.Discard, Ready: func(at app.Addresses) { url = at.HTTP; ready() },
			Now: time.Now, // With a clock passed in, budgets are reported at once.
		})
	})
	return url, stop
}

// Call sends a request, and ends the test unless it is answered.
func Call[Out any](d Deployment, subject string, request any) Out {
	d.T.Helper()
	ctx, cancel := context.WithTimeout(d.T.Context(), testenv.Patience)
	defer cancel()
	reply, err := rpc.Call[Out](ctx, d.Conn, subject, request)
	testenv.Must(d.T, err)
	return reply
}

// Check sends the same check several times.
func (d Deployment) Check(times int, check subjects.Check) {
	d.T.Helper()
	for range times {
		Call[subjects.Decision](d, subjects.CheckSubject, check)
	}
}

// Receiver answers every webhook with the status and the body, and returns its URL. With the status
// 429 it asks for a wait of 3000 seconds.
func (d Deployment) Receiver(status int, body string) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if status == http.StatusTooManyRequests {
			w.Header().Set("Retry-After", "3000")
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}))
	d.T.Cleanup(server.Close)
	return server.URL
}

// Send queues the same webhook several times.
func (d Deployment) Send(times int, webhook subjects.Webhook) {
	d.T.Helper()
	webhook.Body = "x"
	for range times {
		Call[subjects.Queued](d, subjects.WebhookSendSubject, webhook)
	}
}
