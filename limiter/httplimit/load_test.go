package httplimit_test

import (
	"net/http"
	"testing"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/httplimit"
	"github.com/weir/weir/limiter/limitertest"
)

func TestOnlyAdmittedRequestsAreReportedAsLoad(t *testing.T) {
	t.Parallel()
	weir, mux := limitertest.Start(t, "rules: [{name: three, match: {operation: read}, per: [ip], limit: 3/minute, algorithm: fixed_window}]"), http.NewServeMux()
	heard := testenv.HearLoad(t, weir.NATS)
	mux.Handle("/ok", ok)
	mux.HandleFunc("/broken", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
	mux.HandleFunc("/panic", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	api := newLimiter(t, weir.Client, httplimit.Config{Service: "api", ReportLoad: true, Exempt: []string{"/health"}}).Handler(mux)
	expect(t, send(api, "GET /ok"), 200, "X-RateLimit-Resource", "/ok")
	expect(t, send(api, "GET /missing"), 404)
	expect(t, send(api, "GET /broken"), 502)
	expect(t, send(api, "GET /ok"), 429)
	send(api, "GET /health")
	func() {
		defer func() { _ = recover() }()
		send(api, "POST /panic")
	}()
	if got := heard(4); got.Service != "api" || got.Calls != 4 || got.Failed != 2 {
		t.Errorf("got %+v", got)
	}
	if _, err := httplimit.New(weir.Client, httplimit.Config{ReportLoad: true}); err == nil {
		t.Error("ReportLoad was accepted without a Service")
	}
}
