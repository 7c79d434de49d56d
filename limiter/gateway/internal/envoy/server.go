// Package envoy serves Envoy's rate-limit protocol, and converts the configuration files of Envoy's
// own rate-limit service into a policy.
package envoy

import (
	"context"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"go.uber.org/zap"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/limiter/client"
)

const (
	maxDescriptors  = 100
	maxEntries      = 32
	maxRequestBytes = 4 << 20
	// maxStreams bounds the calls that one connection has under way. Envoy opens another when it is reached.
	maxStreams = 1024
	// streamWorkers is how many goroutines are kept for serving calls. A new goroutine would spend much
	// of a short call on growing its stack.
	streamWorkers = 256
	// The windows are how much a caller may send ahead. That of a connection holds an ordinary call for each stream.
	streamWindowBytes, connectionWindowBytes = 64 << 10, 1 << 20
)

// Config is what the server needs.
type Config struct {
	// Current returns the policy in force, and its client.
	Current func() (*client.Client, *policy.Policy)
	// Unreachable is told of each request that no limiter answered.
	Unreachable func(error)
	MayAsk      func(peer netip.Addr) bool
	Now         func() time.Time
	Logger      *zap.Logger
	// Count is told the outcome of each request.
	Count func(admin.Outcome)
}

// Server serves RateLimitService v3 and gRPC health.
type Server struct {
	rls.UnimplementedRateLimitServiceServer
	cfg    Config
	grpc   *grpc.Server
	health *health.Server

	warnOfRejection, warnOfOverride rate.Sometimes
	delaying                        atomic.Pointer[delayingPolicy]
}

// NewServer makes a server. The options are added to its own.
func NewServer(cfg Config, options ...grpc.ServerOption) *Server {
	s := &Server{
		cfg: cfg, health: health.NewServer(),
		warnOfRejection: rate.Sometimes{Interval: time.Minute}, warnOfOverride: rate.Sometimes{Interval: time.Hour},
		grpc: grpc.NewServer(append([]grpc.ServerOption{
			grpc.MaxRecvMsgSize(maxRequestBytes), grpc.MaxConcurrentStreams(maxStreams), grpc.NumStreamWorkers(streamWorkers),
			// With windows that may grow, gRPC measures the link with a ping after nearly every call.
			grpc.StaticStreamWindowSize(streamWindowBytes), grpc.StaticConnWindowSize(connectionWindowBytes),
			grpc.ConnectionTimeout(10 * time.Second),
			// By default, gRPC hangs up on a client that pings more often than every five minutes.
			grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		}, options...)...),
	}
	rls.RegisterRateLimitServiceServer(s.grpc, s)
	grpc_health_v1.RegisterHealthServer(s.grpc, s.health)
	// Deployments of Envoy's own service probe it as "ratelimit".
	for _, name := range []string{rls.RateLimitService_ServiceDesc.ServiceName, "ratelimit"} {
		s.health.SetServingStatus(name, grpc_health_v1.HealthCheckResponse_SERVING)
	}
	return s
}

// Serve returns once the server has stopped.
func (s *Server) Serve(listener net.Listener) error { return s.grpc.Serve(listener) }

// Stop lets the calls that are under way finish, until ctx ends.
func (s *Server) Stop(ctx context.Context) {
	s.health.Shutdown()
	defer context.AfterFunc(ctx, s.grpc.Stop)()
	s.grpc.GracefulStop()
}

// ShouldRateLimit makes one check for each descriptor, and answers within the caller's deadline.
func (s *Server) ShouldRateLimit(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if err := s.validate(ctx, request); err != nil {
		s.cfg.Count(admin.Rejected)
		return nil, err
	}
	weir, inForce := s.cfg.Current()
	due := answerBy(ctx)
	asked := s.questionOf(request)
	decisions := s.decideInTime(ctx, due, weir, inForce, asked)
	if err := waitForDelay(ctx, due, weir, asked.checks, decisions); err != nil {
		s.cfg.Count(admin.Failed)
		return nil, status.FromContextError(err).Err()
	}
	response, outcome := respond(decisions, inForce, s.cfg.Now())
	s.cfg.Count(outcome)
	return response, nil
}

func (s *Server) validate(ctx context.Context, request *rls.RateLimitRequest) error {
	var address netip.Addr
	if caller, known := peer.FromContext(ctx); known {
		if tcp, ok := caller.Addr.(*net.TCPAddr); ok {
			address = tcp.AddrPort().Addr().Unmap().WithZone("")
		}
	}
	switch count := len(request.GetDescriptors()); {
	case !s.cfg.MayAsk(address):
		return status.Errorf(codes.PermissionDenied, "%s may not ask; add it to gateway.trusted_proxies in the policy", address)
	case request.GetDomain() == "" || len(request.GetDomain()) > check.MaxValueBytes:
		return status.Errorf(codes.InvalidArgument, "domain: must have from 1 to %d bytes", check.MaxValueBytes)
	case count == 0 || count > maxDescriptors:
		return status.Errorf(codes.InvalidArgument, "descriptors: there must be from 1 to %d", maxDescriptors)
	}
	for _, descriptor := range request.GetDescriptors() {
		if count := len(descriptor.GetEntries()); count == 0 || count > maxEntries {
			return status.Errorf(codes.InvalidArgument, "descriptors: each must have from 1 to %d entries", maxEntries)
		}
	}
	return nil
}
