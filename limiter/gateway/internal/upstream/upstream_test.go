package upstream

import (
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/testenv"
)

// The gateway's own tests cover an app that is reached over plain HTTP.
func TestAnAppBehindTLSIsVerifiedAndAddressedByItsOwnName(t *testing.T) {
	app := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Host)
		_ = http.NewResponseController(w).Flush()
	}))
	defer app.Close()
	for _, trusted := range []bool{true, false} {
		u, err := NewPool(zap.NewNop()).Open(t.Context(), app.URL, "")
		testenv.Must(t, err)
		roots := x509.NewCertPool()
		u.transport.(*http.Transport).TLSClientConfig.RootCAs = roots
		want := "502"
		if trusted {
			roots.AddCert(app.Certificate())
			want = app.Listener.Addr().String()
		}
		front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			u.Forward(w, r, Options{
				Respond:     func(*http.Response) error { return nil },
				Undelivered: func(status int, _ string) { fmt.Fprint(w, status) },
			})
		}))
		for _, accept := range []string{"text/plain", "text/event-stream"} {
			request, err := http.NewRequest(http.MethodGet, front.URL, nil)
			testenv.Must(t, err)
			request.Header.Set("Accept", accept)
			response, err := front.Client().Do(request)
			testenv.Must(t, err)
			if got, err := io.ReadAll(response.Body); string(got) != want || err != nil {
				t.Errorf("%s: got %q, %v; want %q", accept, got, err, want)
			}
			response.Body.Close()
		}
		front.Close()
		u.Close()
	}
}
