package dashboard_test

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/cmd/internal/dashboard"
	"github.com/weir/weir/cmd/internal/dashboard/dashboardtest"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func send(handler http.Handler, route, body string, header ...string) (status int, reply string) {
	method, path, _ := strings.Cut(route, " ")
	request, response := httptest.NewRequest(method, "http://localhost"+path, strings.NewReader(body)), httptest.NewRecorder()
	for pair := range slices.Chunk(header, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	handler.ServeHTTP(response, request)
	return response.Code, response.Body.String()
}

func TestWrongRequests(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	handler := mount(t, dashboard.Config{NATS: d.Conn, Loopback: true})
	const explain, check = "POST /api/explain", `{"check": {"resource": "a"}}`
	expect := func(wantStatus int, want, route, body string, header ...string) {
		t.Helper()
		if status, reply := send(handler, route, body, header...); status != wantStatus || !strings.Contains(reply, want) {
			t.Errorf("%s %.60s: %d %.200s, want %d with %q", route, body, status, reply, wantStatus, want)
		}
	}
	expect(http.StatusServiceUnavailable, "no limiter is running", explain, check)

	d.Serve("extends: platform", "--roles=limiter")
	expect(http.StatusOK, `"allowed":true`, explain, check)
	expect(http.StatusBadRequest, "not valid JSON", explain, `{"check"`)
	expect(http.StatusBadRequest, "resource: is required", explain, "")
	expect(http.StatusBadRequest, "tennant", explain, `{"check": {"resource": "a", "tennant": "b"}}`)
	expect(http.StatusBadRequest, "too_large", explain, strings.Repeat(" ", 1<<20)+check)
	expect(http.StatusForbidden, "cross-origin", explain, check, "Sec-Fetch-Site", "cross-site")
	expect(http.StatusBadRequest, "5m, 15m or 1h", "GET /api/state?span=1d", "")
	expect(http.StatusBadRequest, "a search is from 1 to", "GET /api/find?q="+strings.Repeat("a", 5000), "")
	expect(http.StatusMethodNotAllowed, "", "DELETE /api/policy", "")
	expect(http.StatusNotFound, "", "GET /assets/", "")
	expect(http.StatusNotFound, "", "GET /assets/missing.js", "")
}

// A NATS user for the dashboard is made from the list in the docs, so that list must be exact.
func TestManyPagesAskLittleAndOnlyWhatTheDocsList(t *testing.T) {
	t.Parallel()
	d := dashboardtest.Deploy(t)
	d.Serve(`
rules: [{name: calls, per: [tenant], limit: 1/day, algorithm: fixed_window, meter: true, cooldown: {after: 1, for: [1h]}}]
outbound: {allow_networks: [127.0.0.1/32]}
`, "--gateway=127.0.0.1:0")
	d.Send(1, subjects.Webhook{Tenant: "a", ID: "a", URL: d.Receiver(http.StatusGone, "")})
	testenv.Eventually(t, "a cooldown", func() bool {
		d.Check(1, subjects.Check{Resource: "a", Tenant: "a"})
		return dashboardtest.Call[admin.LimiterStatus](d, admin.ShowLimiters.Subject, nil).Cooldowns > 0
	})

	// Its own connection shows all that the dashboard sends, and the spy shows on which subjects.
	own := d.NATS.Connect()
	handler := mount(t, dashboard.Config{NATS: own, Loopback: true})
	var mu sync.Mutex
	asked := map[string]int{}
	for _, subject := range []string{subjects.AdminPrefix + ">", subjects.UsageSubject} {
		_, err := d.Conn.Subscribe(subject, func(msg *nats.Msg) {
			mu.Lock()
			defer mu.Unlock()
			asked[msg.Subject]++
		})
		testenv.Must(t, err)
	}
	testenv.Must(t, d.Conn.Flush())

	const pages = 20
	start := time.Now()
	testenv.Eventually(t, "every part of both pages", func() bool {
		var open sync.WaitGroup
		for range pages {
			open.Go(func() {
				send(handler, "GET /api/state", "")
				send(handler, "GET /api/policy", "")
				send(handler, "GET /api/find?q=a", "")
			})
		}
		open.Wait()
		_, state := send(handler, "GET /api/state", "")
		_, found := send(handler, "GET /api/find?q=a", "")
		return strings.Contains(state, `"died"`) && strings.Contains(state, `"requests"`) && strings.Contains(state, `"counter"`) &&
			strings.Contains(found, `"days"`) && strings.Contains(found, `"state":"dead"`)
	})
	send(handler, "POST /api/explain", `{"check": {"resource": "a"}}`)
	rounds := 1 + int(time.Since(start)/(1500*time.Millisecond))
	sent := int(own.Stats().OutMsgs)

	testenv.Eventually(t, "the spy to hear the last request", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return asked[admin.ExplainCheck.Subject] > 0
	})
	mu.Lock()
	defer mu.Unlock()
	page, err := os.ReadFile("../../../docs/dashboard.md")
	testenv.Must(t, err)
	listed := regexp.MustCompile(`ratelimit\.v1\.[a-z.]+[a-z]`).FindAllString(string(page), -1)
	if slices.Sort(listed); !slices.Equal(slices.Sorted(maps.Keys(asked)), listed) {
		t.Errorf("it asked %v\nthe docs list %v", asked, listed)
	}
	// A round asks on a few subjects more than once, since a name may be a tenant or a user.
	if sent > 2*rounds*len(listed) {
		t.Errorf("%d pages made it send %d messages in the time for %d rounds", pages, sent, rounds)
	}
}

// mount is a dashboard's routes, without a listener.
func mount(t *testing.T, cfg dashboard.Config) http.Handler {
	mux := http.NewServeMux()
	dashboard.New(t.Context(), cfg).Mount(mux)
	return mux
}
