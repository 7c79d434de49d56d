package app

import (
	"context"
	"net/http"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/testenv"
)

func TestOnlyTheDashboardNeedsATokenOffLoopback(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	for token, want := range map[string]int{"": http.StatusForbidden, "s3cret": http.StatusUnauthorized} {
		w, err := startWeb("127.0.0.1:0", prometheus.NewRegistry(), zap.NewNop())
		testenv.Must(t, err)
		t.Cleanup(w.stop)
		if !w.loopback {
			t.Fatal("127.0.0.1 is not taken for loopback")
		}
		w.loopback = false // The test opens no port to other machines.
		w.answering.Store(true)
		core, logs := observer.New(zap.WarnLevel)
		testenv.Run(t, func(ctx context.Context, ready func()) error {
			return w.runDashboard(ctx, roleEnv{Config: &Config{Dashboard: DashboardConfig{Token: token}}, NATS: nc, Logger: zap.New(core), Ready: ready})
		})

		if warned := logs.FilterMessageSnippet("--dashboard-token").Len() > 0; warned != (token == "") {
			t.Errorf("with the token %q, it logged %v", token, logs.All())
		}
		for path, want := range map[string]int{"/": want, "/api/state": want, "/health": http.StatusOK, "/ready": http.StatusOK, "/metrics": http.StatusOK} {
			response, err := http.Get(w.url + path)
			testenv.Must(t, err)
			if response.Body.Close(); response.StatusCode != want {
				t.Errorf("with the token %q, %s has status %d, want %d", token, path, response.StatusCode, want)
			}
		}
	}
}
