package gateway_test

import (
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

// slowApp works on a request with the query "slow" until it may finish, or the proxy cancels the request. On /mcp it
// sends its header first, as the SDKs do, and reports its progress.
type slowApp struct {
	started, finish chan struct{}
	cancelled       atomic.Bool
}

func newSlowApp() *slowApp {
	return &slowApp{started: make(chan struct{}, 1), finish: make(chan struct{})}
}

func (app *slowApp) serve(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	if r.URL.RawQuery != "slow" {
		return
	}
	app.started <- struct{}{}
	for {
		if r.URL.Path == "/mcp" {
			w.Header().Set("Content-Type", "text/event-stream")
			fmt.Fprint(w, ": working\n\n")
			_ = http.NewResponseController(w).Flush()
		}
		select {
		case <-time.After(5 * time.Millisecond):
		case <-app.finish:
			return
		case <-r.Context().Done():
			app.cancelled.Store(true)
			return
		}
	}
}

func (app *slowApp) startAndHangUp(d *deployment, path, body string) {
	conn := d.dial(d.proxy, fmt.Sprintf("POST %s?slow HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body))
	<-app.started
	conn.Close()
}

func TestAPlaceIsHeldUntilTheAppHasAnsweredAClientThatLeft(t *testing.T) {
	t.Parallel()
	for path, body := range map[string]string{"/report": "", "/mcp": call(1, "report", "")} {
		t.Run(path, func(t *testing.T) {
			app := newSlowApp()
			d := deploy(t, inFlightPolicy, app.serve)
			app.startAndHangUp(d, path, body)
			for range 20 {
				time.Sleep(5 * time.Millisecond) // Nothing shows when the proxy has noticed the hang-up.
				get(t, d.proxy+"/report")
			}
			if d.served.Load() != 1 || app.cancelled.Load() {
				t.Errorf("%d ran under a limit of 1 (cancelled: %v)", d.served.Load(), app.cancelled.Load())
			}
			close(app.finish)
			testenv.Eventually(t, "the place to be free", func() bool { return get(t, d.proxy+"/report").status == 200 })
		})
	}
}

func TestARequestWhoseClientLeftIsCancelledAfterItsBound(t *testing.T) {
	t.Parallel()
	for path, body := range map[string]string{"/report": "", "/mcp": call(1, "report", "")} {
		app := newSlowApp()
		d := deploy(t, inFlightPolicy, app.serve, func(cfg *gateway.Config) { cfg.Bounds.Abandoned = 20 * time.Millisecond })
		app.startAndHangUp(d, path, body)
		testenv.Eventually(t, "the request to be cancelled", app.cancelled.Load)
		testenv.Eventually(t, "the place to be free", func() bool { return get(t, d.proxy+"/report").status == 200 })
	}
}

func TestARequestWithoutAPlaceIsCancelledWhenItsClientLeaves(t *testing.T) {
	t.Parallel()
	for path, body := range map[string]string{"/other": "", "/mcp": call(1, "other", "")} {
		app := newSlowApp()
		app.startAndHangUp(deploy(t, inFlightPolicy, app.serve), path, body)
		testenv.Eventually(t, "the request to be cancelled", app.cancelled.Load)
	}
}
