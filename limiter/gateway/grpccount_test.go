package gateway_test

import (
	"context"
	"net/http"
	"strconv"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway"
)

// failingHealth answers with the code that is given as the service's name.
type failingHealth struct {
	grpc_health_v1.UnimplementedHealthServer
	// late sends the header first, so that the status comes in a trailer.
	late bool
}

func (f failingHealth) Check(ctx context.Context, r *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	if f.late {
		_ = grpc.SendHeader(ctx, metadata.MD{})
	}
	code, _ := strconv.Atoi(r.GetService())
	return &grpc_health_v1.HealthCheckResponse{}, status.Error(codes.Code(code), "as asked")
}

func TestAGRPCCallCountsByItsGRPCStatus(t *testing.T) {
	t.Parallel()
	for _, late := range []bool{false, true} {
		for count, calls := range map[string]struct{ free, counted []codes.Code }{
			"[2xx]":      {[]codes.Code{codes.Internal, codes.NotFound, codes.DeadlineExceeded, 99}, []codes.Code{codes.OK, codes.OK}},
			"[401, 403]": {[]codes.Code{codes.OK, codes.OK, codes.Unavailable}, []codes.Code{codes.Unauthenticated, codes.PermissionDenied}},
		} {
			server, listener := grpc.NewServer(), listenOn(t, "tcp")
			grpc_health_v1.RegisterHealthServer(server, failingHealth{late: late})
			go func() { _ = server.Serve(listener) }()
			t.Cleanup(server.Stop)
			d := deploy(t, countPolicy(count), nil, func(cfg *gateway.Config) { cfg.Upstream = "h2c://" + listener.Addr().String() })
			client := grpc_health_v1.NewHealthClient(d.grpcThroughProxy(insecure.NewCredentials()))
			expect := func(asked, want codes.Code) {
				ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
				defer cancel()
				if _, err := client.Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: strconv.Itoa(int(asked))}); status.Code(err) != want {
					t.Errorf("count %s, late %t: got %v, want %v", count, late, err, want)
				}
			}
			for _, code := range append(calls.free, calls.counted...) {
				expect(code, code)
			}
			expect(codes.OK, codes.ResourceExhausted)
		}
	}
}

func countPolicy(statuses string) string {
	return `
rules: [{name: calls, per: [ip], limit: 2/hour, algorithm: sliding_log, unit: calls}]
gateway: {routes: [{path: /, count: {calls: ` + statuses + `}}]}`
}

func TestAGRPCCallThatOutlastsItsDeadlineCountsAsIfItsClientHadLeft(t *testing.T) {
	t.Parallel()
	d := deploy(t, countPolicy("[401]"), func(w http.ResponseWriter, _ *http.Request) {
		time.Sleep(2 * time.Millisecond)
		w.Header().Set("Content-Type", "application/grpc")
		w.Header().Set("Grpc-Status", strconv.Itoa(int(codes.DeadlineExceeded)))
	})
	for _, want := range []int{200, 200, 429} {
		send(t, "POST", d.proxy, "", "Content-Type: application/grpc", "Grpc-Timeout: 1m").expect(want)
	}
}

func TestADeadlineOnAPlainRequestChangesNoCount(t *testing.T) {
	t.Parallel()
	d := deploy(t, countPolicy("[401]"), nil)
	for range 3 {
		get(t, d.proxy, "Grpc-Timeout: 1n").expect(200)
	}
}
