package gateway

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/limiter/gateway/internal/listen"
	"github.com/weir/weir/limiter/gateway/internal/upstream"
)

// This file holds a request in HTTP/2 to the bounds that its connection has in HTTP/1, and answers gRPC.

// http2Settings leaves a connection little unread data, since that is held outside the budget for bodies.
var http2Settings = http.HTTP2Config{MaxConcurrentStreams: 250, MaxReceiveBufferPerConnection: 1 << 20, MaxReceiveBufferPerStream: 256 << 10}

func (g *gateway) serveHTTP2(listener *listen.Listener, handler http.Handler, w http.ResponseWriter, r *http.Request) {
	steady := &steadyWriter{ResponseWriter: w, controller: http.NewResponseController(w), stall: g.Bounds.Stall}
	defer steady.startWriting() // net/http sends the last of the response after the handler has returned.
	w = steady
	if upstream.IsGRPC(r) {
		answer := &grpcAnswer{heldAnswer{ResponseWriter: w}}
		defer answer.send()
		w = answer
	}
	end, ok := listener.BeginStream(r.RemoteAddr)
	if !ok {
		w.Header().Set("Retry-After", "1")
		g.newAdmission(w, r, admin.Proxy).reject(http.StatusTooManyRequests, "too many requests are open at once")
		return
	}
	defer end()
	if r.ContentLength != 0 {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		body := &steadyStream{ReadCloser: r.Body, stall: g.Bounds.Stall, cancel: cancel}
		r = r.WithContext(context.WithValue(ctx, steadyStreamKey{}, body))
		r.Body = body
	}
	handler.ServeHTTP(w, r)
}

// steadyStream is [steadyBody] for HTTP/2. There a deadline that has passed cannot be renewed, and none may be set
// once the handler has returned, while the app's transport may still be reading.
type steadyStream struct {
	io.ReadCloser
	// stall is 0 for a body that may pause for any time.
	stall  time.Duration
	cancel context.CancelFunc
}

type steadyStreamKey struct{}

func (s *steadyStream) Read(into []byte) (int, error) {
	if s.stall > 0 {
		defer time.AfterFunc(s.stall, func() {
			s.cancel()
			s.Close()
		}).Stop()
	}
	return s.ReadCloser.Read(into)
}

// steadyWriter ends a response whose client has stopped making room for it, while keeping its connection alive.
// A deadline fails to be set only if the client has gone, which the write then reports.
type steadyWriter struct {
	http.ResponseWriter
	controller *http.ResponseController
	stall      time.Duration
}

func (w *steadyWriter) startWriting() { _ = w.controller.SetWriteDeadline(time.Now().Add(w.stall)) }
func (w *steadyWriter) stopWriting()  { _ = w.controller.SetWriteDeadline(time.Time{}) }

func (w *steadyWriter) Write(data []byte) (int, error) {
	w.startWriting()
	defer w.stopWriting()
	return w.ResponseWriter.Write(data)
}

func (w *steadyWriter) FlushError() error {
	w.startWriting()
	defer w.stopWriting()
	return w.controller.Flush()
}

func (w *steadyWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// grpcAnswer turns an answer of the gateway's own into a gRPC status. The app's answers go round it.
type grpcAnswer struct{ heldAnswer }

func (g *grpcAnswer) Unwrap() http.ResponseWriter { return g.ResponseWriter }

var grpcCodes = map[int]codes.Code{
	http.StatusBadRequest: codes.InvalidArgument, http.StatusUnauthorized: codes.Unauthenticated, http.StatusForbidden: codes.PermissionDenied,
	http.StatusNotFound: codes.Unimplemented, http.StatusRequestTimeout: codes.DeadlineExceeded,
	http.StatusRequestEntityTooLarge: codes.ResourceExhausted, http.StatusTooManyRequests: codes.ResourceExhausted,
	http.StatusBadGateway: codes.Unavailable, http.StatusServiceUnavailable: codes.Unavailable,
}

func (g *grpcAnswer) send() {
	if g.status == 0 {
		return
	}
	code, known := grpcCodes[g.status]
	if !known {
		code = codes.Internal
	}
	var problem struct{ Detail, Action string }
	_ = json.Unmarshal(g.body, &problem) // Any other body leaves the message empty.
	header := g.Header()
	header.Set("Content-Type", "application/grpc")
	header.Set("Grpc-Status", strconv.Itoa(int(code)))
	header.Set("Grpc-Message", strings.ReplaceAll(url.PathEscape(problem.Detail), "%20", " "))
	if problem.Action != "" {
		header.Set("Weir-Action", problem.Action)
	}
	if seconds := header.Get("Retry-After"); seconds != "" {
		header.Set("Grpc-Retry-Pushback-Ms", seconds+"000") // A client with a retry policy waits for this.
	}
	g.ResponseWriter.WriteHeader(http.StatusOK)
}

// writerForApp returns where the app's response goes. It also lets an admitted gRPC stream be quiet for as long as
// a WebSocket may.
func (a *admission) writerForApp() http.ResponseWriter {
	answer, isGRPC := a.w.(*grpcAnswer)
	if !isGRPC {
		return a.w
	}
	if body, ok := a.r.Context().Value(steadyStreamKey{}).(*steadyStream); ok && a.upstream.CarriesGRPC() {
		body.stall = 0
	}
	return answer.ResponseWriter
}
