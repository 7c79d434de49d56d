package dashboard_test

import (
	"encoding/base64"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
)

func TestWhoSeesTheDashboard(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve("extends: platform", "--roles=limiter")
	basic := func(credentials string) string {
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(credentials))
	}
	const ok, unauthorized, forbidden = http.StatusOK, http.StatusUnauthorized, http.StatusForbidden

	for _, setup := range []struct {
		name     string
		cfg      dashboard.Config
		requests map[[2]string]int // Host and Authorization
	}{
		{"loopback", dashboard.Config{Loopback: true}, map[[2]string]int{
			{"127.0.0.1:8480"}: ok, {"127.0.0.2"}: ok, {"[::1]:8480"}: ok, {"localhost:9000"}: ok, {"LocalHost."}: ok,
			{"rebound.example:8480"}: forbidden, {"localhost.example"}: forbidden, {"127.0.0.1.example"}: forbidden, {""}: forbidden,
		}},
		{"loopback with a token", dashboard.Config{Loopback: true, Token: "s3cret"}, map[[2]string]int{
			{"localhost"}: unauthorized, {"weir.example", "Bearer s3cret"}: ok,
		}},
		{"not loopback", dashboard.Config{}, map[[2]string]int{
			{"localhost"}: forbidden, {"weir.example", "Bearer "}: forbidden, {"weir.example", basic(":")}: forbidden,
		}},
		{"not loopback, with a blank token", dashboard.Config{Token: " \n"}, map[[2]string]int{{"weir.example", "Bearer  "}: forbidden}},
		{"not loopback, with a token from a file", dashboard.Config{Token: "s3cret\n"}, map[[2]string]int{
			{"weir.example", "Bearer s3cret"}: ok, {"weir.example", "bearer  s3cret "}: ok,
			{"weir.example", basic("ada:s3cret")}: ok, {"weir.example", basic(":s3cret")}: ok,
			{"localhost"}: unauthorized, {"weir.example", "Bearer s3cre"}: unauthorized, {"weir.example", "Bearer s3crets"}: unauthorized,
			{"weir.example", "Bearer S3CRET"}: unauthorized, {"weir.example", basic("s3cret:")}: unauthorized,
		}},
	} {
		setup.cfg.NATS = d.Conn
		handler := mount(t, setup.cfg)
		for sent, want := range setup.requests {
			for _, route := range []string{"GET /", "GET /assets/main.js", "GET /api/state", "GET /api/policy", "POST /api/explain"} {
				method, path, _ := strings.Cut(route, " ")
				request, response := httptest.NewRequest(method, path, strings.NewReader(`{"check": {"resource": "a"}}`)), httptest.NewRecorder()
				request.Host = sent[0]
				request.Header.Set("Authorization", sent[1])
				handler.ServeHTTP(response, request)

				body, header := response.Body.String(), response.Header()
				switch {
				case response.Code != want:
					t.Errorf("%s, %s with %q: status %d, want %d", setup.name, route, sent, response.Code, want)
				case want != ok && (!strings.Contains(body, "--dashboard-token") || strings.ContainsAny(body, "{<")):
					t.Errorf("%s, %s: a refusal must say what to do and no more, but is %q", setup.name, route, body)
				case (want == unauthorized) != strings.HasPrefix(header.Get("WWW-Authenticate"), "Basic"):
					t.Errorf("%s, %s: WWW-Authenticate is %q", setup.name, route, header.Get("WWW-Authenticate"))
				case !strings.HasPrefix(header.Get("Content-Security-Policy"), "default-src 'none'") || header.Get("Cache-Control") != "no-store":
					t.Errorf("%s, %s: headers %v", setup.name, route, header)
				}
			}
		}
	}
}
