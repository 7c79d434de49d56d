package app

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
)

// readyTimeout is how long NATS may take to answer a readiness probe.
const readyTimeout = 2 * time.Second

// web serves /health, /ready and /metrics, and whatever is added to its mux.
type web struct {
	url      string
	loopback bool
	mux      *http.ServeMux
	server   *http.Server

	dashboardOff bool

	// answering is set after the last call to watch, and so guards links.
	answering atomic.Bool
	links     []*nats.Conn
}

func startWeb(address string, metrics prometheus.Gatherer, log *zap.Logger) (*web, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--http: %w", err)
	}
	bound, isTCP := listener.Addr().(*net.TCPAddr)
	w := &web{url: "http://" + listener.Addr().String(), loopback: isTCP && bound.IP.IsLoopback(), mux: http.NewServeMux()}
	w.mux.HandleFunc("GET /health", func(rw http.ResponseWriter, _ *http.Request) { fmt.Fprintln(rw, "alive") })
	w.mux.HandleFunc("GET /ready", w.serveReady)
	w.mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	w.server = &http.Server{Handler: w.mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	go func() {
		if err := w.server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			log.Error("HTTP has stopped", zap.Error(err))
		}
	}()
	return w, nil
}

// watch makes readiness depend on a connection.
func (w *web) watch(nc *nats.Conn) { w.links = append(w.links, nc) }

// serveReady makes a round trip on every connection, since a stalled link still looks connected.
// Redis is left out: without it, Weir still answers.
func (w *web) serveReady(rw http.ResponseWriter, r *http.Request) {
	if !w.answering.Load() {
		http.Error(rw, "starting or stopping", http.StatusServiceUnavailable)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), readyTimeout)
	defer cancel()
	for _, nc := range w.links {
		if !nc.IsConnected() || nc.FlushWithContext(ctx) != nil {
			http.Error(rw, "NATS does not answer", http.StatusServiceUnavailable)
			return
		}
	}
	fmt.Fprintln(rw, "ready")
}

func (w *web) stop() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if w.server.Shutdown(ctx) != nil {
		w.server.Close()
	}
}
