package outbound_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/outbound"
	"github.com/weir/weir/subjects"
)

func (s *testbed) secret(request admin.SecretRequest) *standardwebhooks.Webhook {
	s.t.Helper()
	verifier, err := standardwebhooks.NewWebhook(must[admin.Secret](s, admin.ShowSecret.Subject, request).Secret)
	testenv.Must(s.t, err)
	return verifier
}

func TestBodyArrivesByteForByteAndSigned(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	const payload = "{ \"z\": 1.50, \"a\": \"<&> \\u00e9 é \u2028\",\r\n\t\"big\": 12345678901234567890123 }"
	for i, c := range []struct {
		hook        subjects.Webhook
		contentType string
	}{
		{subjects.Webhook{Payload: []byte(payload)}, "application/json"},
		{subjects.Webhook{Payload: []byte(" {}\n")}, "application/json"},
		{subjects.Webhook{Payload: []byte(`{"cut": "\ud83d", "cut": 2}`)}, "application/json"},
		{subjects.Webhook{Payload: []byte("null")}, "application/json"},
		{subjects.Webhook{Body: " a=1\r\n\x00ž\n", ID: "číslo 1\r\nHost: x"}, "text/plain; charset=utf-8"},
		{subjects.Webhook{Body: strings.Repeat("x", 256<<10), Headers: map[string]string{"content-type": "text/csv"}}, "text/csv"},
	} {
		c.hook.Tenant, c.hook.URL = "a", strings.Replace(rec.URL, "http://", "HTTP://name:p%40ss@", 1)+"/in?k=v"
		s.send(c.hook)
		got := rec.await(i + 1)[i]
		expectEqual(t, "body", string(got.body), string(c.hook.Payload)+c.hook.Body)
		name, password, _ := got.request.BasicAuth()
		expectEqual(t, "request", []string{got.request.Method, got.request.RequestURI, got.request.Header.Get("Content-Type"), name, password},
			[]string{"POST", "/in?k=v", c.contentType, "name", "p@ss"})
		testenv.Must(t, s.secret(admin.SecretRequest{Tenant: "a"}).Verify(got.body, got.request.Header))
		if s.secret(admin.SecretRequest{Tenant: "b"}).Verify(got.body, got.request.Header) == nil {
			t.Error("another tenant's secret verifies it")
		}
	}
}

func TestRotatedSecretSignsUntilItsGraceEnds(t *testing.T) {
	s, rec, clock := newTestbed(t), newReceiver(t, nil), new(testenv.Clock)
	for range 2 { // The worker that rotates need not be the one that signs.
		s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fastQueue), Now: clock.Now}})
	}
	secrets := []*standardwebhooks.Webhook{s.secret(admin.SecretRequest{Tenant: "a"})}
	rotate := func(request admin.SecretRequest) {
		request.Tenant = "a"
		secrets = append(secrets, s.secret(request))
	}
	expectValid := func(want ...bool) {
		t.Helper()
		// The other worker hears of a rotation a moment after the reply, so a first webhook may be too early.
		testenv.Eventually(t, fmt.Sprint("the secrets to verify as ", want), func() bool {
			count := rec.count()
			s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
			got := rec.await(count + 1)[count]
			return slices.EqualFunc(secrets, want, func(secret *standardwebhooks.Webhook, valid bool) bool {
				return valid == (secret.VerifyIgnoringTimestamp(got.body, got.request.Header) == nil)
			})
		})
	}
	expectValid(true)
	rotate(admin.SecretRequest{Rotate: true})
	clock.Advance(23 * time.Hour)
	rotate(admin.SecretRequest{Set: " whsec_" + strings.Repeat("A", 32) + "\n"})
	expectValid(true, true, true)
	clock.Advance(time.Hour)
	expectValid(false, true, true)
	rotate(admin.SecretRequest{Rotate: true, Grace: "0"})
	expectValid(false, false, false, true)
	for _, e := range s.events(events.Admin, 4) {
		if e.Act != "webhook.secret" || strings.Contains(fmt.Sprint(e), "whsec_") {
			t.Errorf("admin event %+v", e)
		}
	}
	if rec.count() > 100 {
		t.Errorf("it took %d webhooks, so a worker followed only when its cache ran out", rec.count())
	}
}

func TestLoopbackIsRefusedUnlessThePolicyAllowsIt(t *testing.T) {
	s, rec, updates := newTestbed(t), newReceiver(t, nil), make(chan []byte)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(), PolicyUpdates: updates}})
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	s.awaitCounts(admin.Counts{})

	// The connection that is open now must not outlive its permission. The second text is taken only
	// once the first is in force.
	updates <- []byte("extends: platform")
	updates <- []byte("extends: platform")
	for _, host := range []string{"127.0.0.1", "localhost", "[::ffff:127.0.0.1]"} {
		s.send(subjects.Webhook{Tenant: "a", URL: strings.Replace(rec.URL, "127.0.0.1", host, 1)})
	}
	for _, letter := range s.awaitDead(3) {
		if letter.Reason != "forbidden_address" || !strings.Contains(letter.Error, "allow_networks") {
			t.Errorf("%+v", letter)
		}
	}
	expectEqual(t, "requests", rec.count(), 1)
}

func TestHugeResponseIsNotReadAndCountsOnce(t *testing.T) {
	s, written, done := newTestbed(t), new(atomic.Int64), make(chan struct{})
	rec := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
		defer close(done)
		for chunk := make([]byte, 64<<10); written.Load() < 50<<20; written.Add(int64(len(chunk))) {
			if _, err := w.Write(chunk); err != nil {
				return
			}
		}
	})
	w := s.startWorker()
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	s.awaitCounts(admin.Counts{})
	<-done
	// What the worker never took from the socket cannot be in its memory. The kernel buffers a few MB.
	if written.Load() > 20<<20 {
		t.Errorf("the receiver could write %d MB", written.Load()>>20)
	}
	expectEqual(t, "attempts", []float64{w.metric("weir_webhook_attempts_total"), w.metric("weir_webhook_results_total", "delivered")}, []float64{1, 1})
	testenv.AwaitMetric(t, w.metrics, 1, "weir_webhook_attempt_seconds", "webhooks")
	testenv.AwaitMetric(t, w.metrics, 1, "weir_webhook_received_total", "queued")
}

func TestResponseThatNeverEndsHoldsUpNothing(t *testing.T) {
	s := newTestbed(t)
	s.startWorker(fastQueue, "retry: []", "timeout: 1h")
	for _, head := range []string{"200 OK\r\nContent-Length: 10", "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket"} {
		rec := newReceiver(t, func(w http.ResponseWriter, _ *http.Request, _ int) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 %s\r\n\r\n", head)
			<-t.Context().Done()
		})
		s.send(subjects.Webhook{Tenant: "a", URL: rec.URL})
	}
	expectEqual(t, "the dead letter's status", s.awaitDead(1)[0].HTTPStatus, 101)
}

func TestUntrustedCertificateGetsNoWebhook(t *testing.T) {
	s, server := newTestbed(t), httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("it got one") }))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	s.startWorker("retry: []")
	s.send(subjects.Webhook{Tenant: "a", URL: server.URL})
	if letter := s.awaitDead(1)[0]; !strings.Contains(letter.Error, "certificate") {
		t.Errorf("%+v", letter)
	}
}

func TestURLSecretsStayOutOfLogsEventsAndDeadLetters(t *testing.T) {
	s := newTestbed(t)
	core, logs := observer.New(zap.DebugLevel)
	s.run(outbound.Run, outbound.Config{Env: role.Env{Policy: policyWith(fastQueue, "retry: [1ms]"), Logger: zap.New(core)}})
	for _, respond := range []func(http.ResponseWriter, *http.Request, int){
		func(w http.ResponseWriter, r *http.Request, _ int) {
			http.Error(w, "Cannot POST "+r.RequestURI, http.StatusNotFound)
		},
		func(http.ResponseWriter, *http.Request, int) { panic(http.ErrAbortHandler) },
		func(w http.ResponseWriter, r *http.Request, _ int) { // Not HTTP: it echoes the request line.
			conn, _, _ := http.NewResponseController(w).Hijack()
			fmt.Fprintf(conn, "POST %s HTTP/1.1\r\n\r\n", r.RequestURI)
			conn.Close()
		},
	} {
		url := strings.Replace(newReceiver(t, respond).URL, "//", "//hush:hush@", 1) + "/hush?key=hush"
		s.send(subjects.Webhook{Tenant: "a", URL: url, Body: "hush", Headers: map[string]string{"X-Key": "hush"}})
	}
	shown := fmt.Sprint(s.awaitDead(3), s.events(events.Webhook, 6))
	for _, line := range logs.All() {
		shown += fmt.Sprint(line.Message, line.ContextMap())
	}
	if strings.Contains(shown, "hush") || !strings.Contains(shown, "webhook dead") {
		t.Error(shown)
	}
}

func TestURLIsSentAsABrowserWouldSendIt(t *testing.T) {
	s, rec := newTestbed(t), newReceiver(t, nil)
	s.startWorker(fastQueue)
	typed := rec.URL + "/a%2Fb/gól?text=gól 1"
	s.send(subjects.Webhook{Tenant: "a", URL: typed})
	storedAsTyped := fmt.Sprintf(`1 {"id":"m","url":%q,"accepted":"2027-01-04T00:00:00Z"}`+"\nbody", typed)
	_, err := s.js.Publish(t.Context(), "ratelimit.v1.internal.webhook.pending.webhooks.a", []byte(storedAsTyped))
	testenv.Must(t, err)
	for _, got := range rec.await(2) {
		expectEqual(t, "request", got.request.RequestURI, "/a%2Fb/g%C3%B3l?text=g%C3%B3l%201")
	}
}

func TestWebhooksGoThroughTheProxyUnlessTheirAddressIsRefused(t *testing.T) {
	s, rec, proxy := newTestbed(t), newReceiver(t, nil), newReceiver(t, nil)
	s.startWorker(fastQueue, "proxy: "+strings.Replace(proxy.URL, "//", "//weir:password@", 1))
	s.send(subjects.Webhook{Tenant: "a", URL: strings.Replace(rec.URL, "127.0.0.1", "127.0.0.2", 1), ID: "refused"})
	s.send(subjects.Webhook{Tenant: "a", URL: rec.URL + "/in", ID: "allowed"})
	expectEqual(t, "reason", s.awaitDead(1)[0].Reason, "forbidden_address")
	expectEqual(t, "through the proxy", ids(proxy.all()), []string{"allowed"})
	request := proxy.all()[0].request
	expectEqual(t, "request", request.RequestURI+" "+request.Header.Get("Proxy-Authorization"), rec.URL+"/in Basic d2VpcjpwYXNzd29yZA==")
	expectEqual(t, "past the proxy", rec.count(), 0)
}
