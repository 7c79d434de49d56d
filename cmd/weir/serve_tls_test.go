package main

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/testenv"
)

func TestEveryListenerSpeaksTLSAndFollowsTheCertificate(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "reached by", r.Header.Get("X-Forwarded-Proto"))
		if r.URL.Path == "/events" {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		}
	}))
	t.Cleanup(upstream.Close)
	first, second := testenv.NewCertificate(t), testenv.NewCertificate(t)
	core, logs := observer.New(zap.InfoLevel)
	running := serve(t, app.Host{Logger: zap.New(core)}, "--roles=limiter,gateway", "--tls-cert", first.File, "--tls-key", first.KeyFile,
		"--gateway=127.0.0.1:0", "--gateway-grpc=127.0.0.1:0", "--proxy=127.0.0.1:0", "--upstream", upstream.URL,
		"--policy", secretFile(t, "extends: simple\ngateway: {routes: [{path: /events, stream: true}]}"))
	proxy := running.Gateway[admin.Proxy]

	expectServed := func(trusted *tls.Config) {
		t.Helper()
		client := http.Client{Transport: &http.Transport{TLSClientConfig: trusted, DisableKeepAlives: true}}
		for url, want := range map[string]string{
			running.HTTP + "/health":                                     "alive",
			"https://" + running.Gateway[admin.API] + "/v1/openapi.json": "{",
			"https://" + proxy + "/":                                     "reached by https",
			"https://" + proxy + "/events":                               "reached by https",
		} {
			response, err := client.Get(url)
			testenv.Must(t, err)
			line, _ := bufio.NewReader(response.Body).ReadString('\n')
			response.Body.Close()
			if !strings.HasPrefix(line, want) {
				t.Errorf("%s: %s %q", url, response.Status, line)
			}
		}
		conn, err := grpc.NewClient(running.Gateway[admin.GRPC], grpc.WithTransportCredentials(credentials.NewTLS(trusted)))
		testenv.Must(t, err)
		defer conn.Close()
		_, err = grpc_health_v1.NewHealthClient(conn).Check(t.Context(), new(grpc_health_v1.HealthCheckRequest))
		testenv.Must(t, err)
	}
	handshakes := func(trusted *tls.Config) bool {
		conn, err := tls.Dial("tcp", proxy, trusted)
		return err == nil && conn.Close() == nil
	}
	expectServed(first.TLS)

	for range 3 {
		response, err := http.Get("http://" + proxy)
		if err == nil {
			body, _ := io.ReadAll(response.Body)
			response.Body.Close()
			if response.StatusCode != http.StatusBadRequest {
				t.Errorf("plain HTTP got %s %s", response.Status, body)
			}
		}
	}

	testenv.Must(t, os.Rename(second.File, first.File))
	testenv.Eventually(t, "a complaint of the key that does not fit", func() bool {
		return handshakes(first.TLS) && logs.FilterMessageSnippet("keeping the old certificate").Len() > 0
	})
	expectServed(first.TLS)

	testenv.Must(t, os.Rename(second.KeyFile, first.KeyFile))
	testenv.Eventually(t, "the new certificate", func() bool { return handshakes(second.TLS) })
	expectServed(second.TLS)
	if logged := logs.FilterMessageSnippet("TLS handshake error").Len(); logged > 2 {
		t.Errorf("%d failed handshakes were logged", logged)
	}
}

func TestWrongTLSAndStorageFlagsAreNamed(t *testing.T) {
	for want, flags := range map[string][]string{
		"go together":        {"--tls-cert=cert.pem"},
		"no such file":       {"--tls-cert=missing.pem", "--tls-key=missing.pem"},
		"at least 128MiB":    {"--storage=2"},
		"--audit-daily-size": {"--roles=audit", "--audit-daily-size=1kB"},
		"is not a size":      {"--storage=1,5GiB"},
	} {
		weir(t, append([]string{"serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--data", t.TempDir()}, flags...)...).expect(t, exitError, want)
	}
}
