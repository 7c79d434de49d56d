package app

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/httpserver"
)

// httpServer listens on --http. It serves /health, /ready and /metrics, and the dashboard adds its
// own routes to mux.
type httpServer struct {
	url string
	// loopback means that only this machine can connect, so the dashboard needs no token.
	loopback bool
	mux      *http.ServeMux
	server   *http.Server

	// dashboardOff means that the dashboard refuses every request, for lack of a token.
	dashboardOff bool
}

func startHTTP(address string, secure *tls.Config, metrics prometheus.Gatherer, ready http.Handler, log *zap.Logger) (*httpServer, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--http: %w", err)
	}
	bound, isTCP := listener.Addr().(*net.TCPAddr)
	h := &httpServer{url: httpURL(listener.Addr().String(), secure), loopback: isTCP && bound.IP.IsLoopback(), mux: http.NewServeMux()}
	h.mux.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "alive") })
	h.mux.Handle("GET /ready", ready)
	serveMetrics := promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})
	if h.loopback { // Metrics name tenants and users.
		serveMetrics = httpserver.LocalOnly(serveMetrics)
	}
	h.mux.Handle("GET /metrics", serveMetrics)
	h.server = &http.Server{Handler: h.mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: httpserver.ErrorLog(log)}
	go func() {
		if err := h.server.Serve(httpserver.WrapTLS(listener, secure)); !errors.Is(err, http.ErrServerClosed) {
			log.Error("HTTP has stopped", zap.Error(err))
		}
	}()
	return h, nil
}

func httpURL(address string, secure *tls.Config) string {
	if secure != nil {
		return "https://" + address
	}
	return "http://" + address
}

// stop gives requests in progress a second to finish.
func (h *httpServer) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if h.server.Shutdown(ctx) != nil {
		h.server.Close()
	}
}
