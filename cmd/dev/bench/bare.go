package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"

	"github.com/weir/weir/cmd/internal/loadgen"
)

// bareServer is a process that does no work.
type bareServer struct {
	address string
	servers servers
}

func (l *lab) startBare(kind string) bareServer {
	address := l.freeAddress()
	pid := l.startHelper("bare", kind, address)
	l.awaitListening("the bare "+kind+" server", address)
	return bareServer{address, servers{service: pid}}
}

// serveBare runs a server that does no work, for one of the gateway's paths to be measured beside.
// It returns when ctx ends.
func serveBare(ctx context.Context, kind, address string) error {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	switch kind {
	case "grpc":
		// It has the gateway's goroutines and windows, so that the ratio shows only Weir's work.
		server := grpc.NewServer(grpc.NumStreamWorkers(loadgen.InFlight), grpc.StaticStreamWindowSize(64<<10), grpc.StaticConnWindowSize(1<<20))
		rls.RegisterRateLimitServiceServer(server, bareRateLimiter{})
		err = server.Serve(listener)
	default:
		err = http.Serve(listener, http.HandlerFunc(serveBareHTTP))
	}
	if errors.Is(err, net.ErrClosed) { // That is how the end of ctx shows.
		return nil
	}
	return err
}

// newTransport keeps a connection for each caller. The default keeps two, and dials for the rest.
func newTransport() *http.Transport {
	return &http.Transport{MaxIdleConnsPerHost: 4 * loadgen.InFlight}
}

// serveBareHTTP stands for the API, for forward auth, and for the app behind either proxy.
func serveBareHTTP(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body) // A lost request shows as a failure in the measurement.
	switch r.URL.Path {
	case "/v1/auth":
	case "/llm/chat/completions", "/plain/chat/completions":
		serveModel(w, r)
	case "/events":
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, firstEvent)
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	default:
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"allowed":true,"resource":"bench.call"}`)
	}
}

type bareRateLimiter struct {
	rls.UnimplementedRateLimitServiceServer
}

func (bareRateLimiter) ShouldRateLimit(_ context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	response := &rls.RateLimitResponse{OverallCode: rls.RateLimitResponse_OK}
	for range request.GetDescriptors() {
		response.Statuses = append(response.Statuses, &rls.RateLimitResponse_DescriptorStatus{Code: rls.RateLimitResponse_OK})
	}
	return response, nil
}
