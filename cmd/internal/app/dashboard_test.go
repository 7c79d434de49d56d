package app

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
)

func TestOnlyTheDashboardNeedsATokenOffLoopback(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	for token, want := range map[string]int{"": http.StatusForbidden, "s3cret": http.StatusUnauthorized} {
		w, err := startHTTP("127.0.0.1:0", nil, prometheus.NewRegistry(), http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), zap.NewNop())
		testenv.Must(t, err)
		t.Cleanup(w.stop)
		if !w.loopback {
			t.Fatal("127.0.0.1 is not taken for loopback")
		}
		w.loopback = false // The test opens no port to other machines.
		core, logs := observer.New(zap.WarnLevel)
		testenv.Run(t, func(ctx context.Context, ready func()) error {
			return (&service{http: w}).runDashboard(ctx, roleEnv{Config: &Config{Dashboard: DashboardConfig{Token: token}}, Env: role.Env{NATS: nc, Logger: zap.New(core), Ready: ready}})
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

func TestOfferedCommandsNameNATSWithoutItsCredentials(t *testing.T) {
	for urls, want := range map[string]string{
		DefaultNATS: "", "nats://ada:s3cret@127.0.0.1:4222": "", "token@a:1": "a:1",
		"nats://a:1, tls://ada:s3@cret@b:2,ada:s3cret@c": "nats://a:1, tls://b:2,c",
	} {
		if got := commandNATS(urls); got != want {
			t.Errorf("%s: got %q, want %q", urls, got, want)
		}
	}
}

func TestWhatIsOpenToLoopbackIsClosedToProxiesAndWebPages(t *testing.T) {
	nc := testenv.StartNATS(t).Connect()
	w, err := startHTTP("127.0.0.1:0", nil, prometheus.NewRegistry(), http.NotFoundHandler(), zap.NewNop())
	testenv.Must(t, err)
	t.Cleanup(w.stop)
	testenv.Run(t, func(ctx context.Context, ready func()) error {
		return (&service{http: w}).runDashboard(ctx, roleEnv{Config: &Config{}, Env: role.Env{NATS: nc, Logger: zap.NewNop(), Ready: ready}})
	})
	for _, c := range []struct {
		host, header string
		want         int
	}{
		{"localhost", "Accept", http.StatusOK}, {"host.docker.internal:8480", "Accept", http.StatusOK},
		{"evil.example", "Accept", http.StatusForbidden}, {"localhost", "X-Forwarded-For", http.StatusForbidden}, {"localhost", "Forwarded", http.StatusForbidden},
	} {
		for _, path := range []string{"/", "/metrics"} {
			request, response := httptest.NewRequest(http.MethodGet, "http://"+c.host+path, nil), httptest.NewRecorder()
			request.Header.Set(c.header, "192.0.2.7")
			if w.mux.ServeHTTP(response, request); response.Code != c.want {
				t.Errorf("%s with %+v: got %d", path, c, response.Code)
			}
		}
	}
}

func TestABlankDashboardTokenIsRefused(t *testing.T) {
	cfg := Config{Roles: []string{"all"}, Replicas: 1, Dashboard: DashboardConfig{Token: " "}}
	if err := cfg.validate(); err == nil || !strings.Contains(err.Error(), "--dashboard-token") {
		t.Errorf("got %v", err)
	}
}
