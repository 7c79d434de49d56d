package dashboard_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/alecthomas/kong"
	"github.com/nats-io/nats.go"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/app"
	"github.com/weir/weir/internal/dashboard"
	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

// deployment is a NATS, on which a test starts Weir's processes.
type deployment struct {
	t    *testing.T
	nats *testenv.NATS
	nc   *nats.Conn
}

func deploy(t *testing.T) deployment {
	server := testenv.StartNATS(t)
	return deployment{t, server, server.Connect()}
}

// serve runs weir serve, and returns the URL of its dashboard.
func (d deployment) serve(policy string, flags ...string) (url string, stop func()) {
	d.t.Helper()
	dir := d.t.TempDir()
	file := filepath.Join(dir, "policy.yaml")
	testenv.Must(d.t, os.WriteFile(file, []byte(policy), 0o600))
	var cfg app.Config
	_, err := kong.Must(&cfg).Parse(append([]string{"--nats", d.nats.URL, "--http=127.0.0.1:0", "--data", dir, "--policy", file}, flags...))
	testenv.Must(d.t, err)
	stop = testenv.Run(d.t, func(ctx context.Context, ready func()) error {
		return app.Run(ctx, cfg, app.Host{
			Logger: zap.NewNop(), Out: io.Discard, Ready: func(at app.Addresses) { url = at.HTTP; ready() },
			Now: time.Now, // With a clock passed in, budgets are reported at once.
		})
	})
	return url, stop
}

func call[Out any](d deployment, subject string, request any) Out {
	d.t.Helper()
	ctx, cancel := context.WithTimeout(d.t.Context(), testenv.Patience)
	defer cancel()
	reply, err := rpc.Call[Out](ctx, d.nc, subject, request)
	testenv.Must(d.t, err)
	return reply
}

func (d deployment) check(times int, check subjects.Check) {
	d.t.Helper()
	for range times {
		call[subjects.Decision](d, subjects.CheckSubject, check)
	}
}

// receiver answers every webhook with the status, and returns its URL.
func (d deployment) receiver(status int) string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
	d.t.Cleanup(server.Close)
	return server.URL
}

// mount is a dashboard's routes, without a listener.
func mount(t *testing.T, cfg dashboard.Config) http.Handler {
	mux := http.NewServeMux()
	dashboard.New(t.Context(), cfg).Mount(mux)
	return mux
}

func lacking(text string, pieces []string) (missing []string) {
	for _, piece := range pieces {
		if !strings.Contains(text, piece) {
			missing = append(missing, piece)
		}
	}
	return missing
}
