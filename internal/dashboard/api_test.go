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

	"github.com/weir/weir/internal/dashboard"
	"github.com/weir/weir/internal/limiteradmin"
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
	d := deploy(t)
	handler := mount(t, dashboard.Config{NATS: d.nc, Loopback: true})
	const explain, check = "POST /api/explain", `{"check": {"resource": "a"}}`
	expect := func(wantStatus int, want, route, body string, header ...string) {
		t.Helper()
		if status, reply := send(handler, route, body, header...); status != wantStatus || !strings.Contains(reply, want) {
			t.Errorf("%s %.60s: %d %.200s, want %d with %q", route, body, status, reply, wantStatus, want)
		}
	}
	expect(http.StatusServiceUnavailable, "weir serve --roles limiter", explain, check)

	d.serve("extends: platform", "--roles=limiter")
	expect(http.StatusOK, `"allowed":true`, explain, check)
	expect(http.StatusBadRequest, "not valid JSON", explain, `{"check"`)
	expect(http.StatusBadRequest, "resource: is required", explain, "")
	expect(http.StatusBadRequest, "tennant", explain, `{"check": {"resource": "a", "tennant": "b"}}`)
	expect(http.StatusBadRequest, "too_large", explain, strings.Repeat(" ", 1<<20)+check)
	expect(http.StatusForbidden, "cross-origin", explain, check, "Sec-Fetch-Site", "cross-site")
	expect(http.StatusBadRequest, "5m, 15m or 1h", "GET /api/state?span=1d", "")
	expect(http.StatusMethodNotAllowed, "", "DELETE /api/policy", "")
	expect(http.StatusNotFound, "", "GET /assets/", "")
	expect(http.StatusNotFound, "", "GET /assets/missing.js", "")
}

// A NATS user for the dashboard is made from the list in the docs, so that list must be exact.
func TestManyPagesAskLittleAndOnlyWhatTheDocsList(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.serve(testPolicy)
	call[subjects.Queued](d, subjects.WebhookSendSubject, subjects.Webhook{Tenant: "a", URL: d.receiver(http.StatusGone), Body: "x"})

	// Its own connection shows all that the dashboard sends, and the spy shows on which subjects.
	own := d.nats.Connect()
	handler := mount(t, dashboard.Config{NATS: own, Loopback: true})
	spy, err := d.nc.SubscribeSync(subjects.AdminPrefix + ">")
	testenv.Must(t, err)
	testenv.Must(t, d.nc.Flush())

	const pages = 40
	start := time.Now()
	testenv.Eventually(t, "a dead letter", func() bool {
		var open sync.WaitGroup
		for range pages {
			open.Go(func() {
				send(handler, "GET /api/state", "")
				send(handler, "GET /api/policy", "")
			})
		}
		open.Wait()
		_, state := send(handler, "GET /api/state", "")
		return strings.Contains(state, `"died"`)
	})
	send(handler, "POST /api/explain", `{"check": {"resource": "a"}}`)
	rounds := 1 + int(time.Since(start)/(1500*time.Millisecond))
	sent := int(own.Stats().OutMsgs)

	asked := map[string]int{}
	for asked[limiteradmin.ExplainSubject] == 0 {
		msg, err := spy.NextMsg(testenv.Patience)
		testenv.Must(t, err)
		asked[msg.Subject]++
	}
	page, err := os.ReadFile("../../docs/dashboard.md")
	testenv.Must(t, err)
	listed := regexp.MustCompile(`ratelimit\.v1\.[a-z.]+[a-z]`).FindAllString(string(page), -1)
	if slices.Sort(listed); !slices.Equal(slices.Sorted(maps.Keys(asked)), listed) {
		t.Errorf("it asked %v\nthe docs list %v", asked, listed)
	}
	if sent > rounds*len(listed) {
		t.Errorf("%d pages made it send %d messages in the time for %d rounds", pages, sent, rounds)
	}
}
