package gateway_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/nats-io/nats.go"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/gateway/internal/envoy"
	"github.com/weir/weir/subjects"
)

func (d *deployment) dialGRPC() *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+d.grpc, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testenv.Must(d.t, err)
	d.t.Cleanup(func() { conn.Close() })
	return conn
}

// envoyRequest takes descriptors that are written as "key=value key=value".
func envoyRequest(domain string, descriptors ...string) *rls.RateLimitRequest {
	request := &rls.RateLimitRequest{Domain: domain}
	for _, written := range descriptors {
		descriptor := &common.RateLimitDescriptor{}
		for entry := range strings.FieldsSeq(written) {
			key, value, _ := strings.Cut(entry, "=")
			descriptor.Entries = append(descriptor.Entries, &common.RateLimitDescriptor_Entry{Key: key, Value: value})
		}
		request.Descriptors = append(request.Descriptors, descriptor)
	}
	return request
}

func expectEnvoy(t *testing.T, conn *grpc.ClientConn, request *rls.RateLimitRequest, want string) {
	t.Helper()
	response, err := rls.NewRateLimitServiceClient(conn).ShouldRateLimit(t.Context(), request)
	testenv.Must(t, err)
	got := response.GetOverallCode().String()
	for _, s := range response.GetStatuses() {
		got += "; " + s.GetCode().String()
		if limit := s.GetCurrentLimit(); limit != nil {
			got += fmt.Sprintf(" %d of %d per %d %s, %s", s.GetLimitRemaining(), limit.GetRequestsPerUnit(),
				max(1, limit.GetUnitMultiplier().GetValue()), limit.GetUnit(), s.GetDurationUntilReset().AsDuration())
		}
	}
	for _, header := range response.GetResponseHeadersToAdd() {
		got += "; " + header.GetKey() + " " + header.GetValue()
	}
	if !strings.HasPrefix(got, want) {
		t.Errorf("%.200v:\n got %s\nwant %s", request, got, want)
	}
}

func TestEnvoyGetsStatusesLimitsAndResetTimes(t *testing.T) {
	t.Parallel()
	d := deploy(t, `
tenants: {acme: {limits: {tenant: 7/day}}}
rules:
  - {name: address, match: {service: edge, resource: remote_address}, per: [ip], limit: 3/minute, algorithm: fixed_window}
  - {name: path, match: {resource: user.path}, per: [user, attrs.path], limit: 10/15m, algorithm: fixed_window}
  - {name: tenant, match: {resource: export, operation: read}, per: [tenant], limit: 5/hour, algorithm: fixed_window}`, nil)
	d.clock.Advance(20500 * time.Millisecond)
	conn := d.dialGRPC()
	request := envoyRequest("edge", "remote_address=192.0.2.7", "user=ada path=/a", "other=x")
	expectEnvoy(t, conn, request, "OK; OK 2 of 3 per 1 MINUTE, 40s; OK 9 of 10 per 15 MINUTE, 14m40s; OK")
	request.HitsAddend = 2
	expectEnvoy(t, conn, request, "OK; OK 0 of 3 per 1 MINUTE, 40s; OK 7 of 10")
	expectEnvoy(t, conn, request, "OVER_LIMIT; OVER_LIMIT 0 of 3 per 1 MINUTE, 40s; OK 7 of 10 per 15 MINUTE, 14m40s; OK; retry-after 40")

	request = envoyRequest("edge", "user=ada path=/a")
	for _, hits := range []uint64{0, 0, 6} {
		request.HitsAddend, request.Descriptors[0].HitsAddend = 9, wrapperspb.UInt64(hits)
		expectEnvoy(t, conn, request, "OK")
	}
	expectEnvoy(t, conn, envoyRequest("edge", "user=ada path=/a"), "OK; OK 0 of 10")
	expectEnvoy(t, conn, envoyRequest("edge", "resource=export operation=read tenant=acme"), "OK; OK 6 of 7 per 1 DAY")

	// Values that a client chooses cannot make a descriptor go uncounted.
	long := strings.Repeat("é", 5000)
	for _, c := range []struct{ path, left string }{{long, "9"}, {long, "8"}, {long + "x", "9"}, {"", "9"}, {"", "8"}} {
		expectEnvoy(t, conn, envoyRequest("edge", "user=ada path="+c.path), "OK; OK "+c.left+" of 10")
	}
	expectEnvoy(t, conn, envoyRequest("edge", "remote_address=nowhere"), "OVER_LIMIT")

	for _, wrong := range []*rls.RateLimitRequest{envoyRequest("", "a=b"), envoyRequest("edge"), envoyRequest("edge", "")} {
		if _, err := rls.NewRateLimitServiceClient(conn).ShouldRateLimit(t.Context(), wrong); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%v: %v", wrong, err)
		}
	}
	health, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	if health.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
		t.Errorf("health: %v, %v", health, err)
	}
}

func TestAnImportedPolicyPicksTheLimitThatEnvoysServiceWould(t *testing.T) {
	t.Parallel()
	text, err := os.ReadFile("internal/envoy/testdata/edge.yaml")
	testenv.Must(t, err)
	imported, _, err := envoy.Import([]envoy.File{{Name: "edge.yaml", Text: text}})
	testenv.Must(t, err)
	conn := deploy(t, string(imported), nil).dialGRPC()
	const uncounted = "OK; OK; OK"
	for _, c := range []struct{ descriptor, want string }{
		{"path=/other", "OK; OK 9 of 10 per 1 MINUTE"},
		{"path=/another", "OK; OK 9 of 10"},
		{"path=/api/login", "OK; OK 29 of 30 per 1 HOUR"},
		{"path=/api/a", "OK; OK 19 of 20"},
		{"path=/api/v2/a", "OK; OK 19 of 20"}, // The wildcard that is listed first wins.
		{"path=/files/a", "OK; OK 4 of 5 per 1 WEEK"},
		{"path=/files/b", "OK; OK 3 of 5"},
		{"path=/health", uncounted},
		{"path=/other user=ada", uncounted},
		{"path=/api/login user=ada", "OK; OK 1 of 2 per 1 SECOND"},
		{"path=/api/login user=bo", "OK; OK 1 of 2"},
		{"user=ada path=/api/login", uncounted},
		{"generic_key=007 generic_key=true", "OK; OK 6 of 7 per 1 DAY"},
		{"generic_key=007", uncounted},
		{"generic_key=7 generic_key=true", uncounted},
		{"plan=basic page=home", "OK; OK 3 of 4"},
		{"plan=basic page=free", uncounted},
		{"plan=gold page=home", uncounted},
		{"remote_address=10.1.2.3", "OVER_LIMIT"},
		{"remote_address=192.0.2.7", uncounted}, // Its limit is in shadow mode.
		{"remote_address=192.0.2.7", uncounted},
	} {
		expectEnvoy(t, conn, envoyRequest("edge", c.descriptor, "unknown=x"), c.want)
	}
	expectEnvoy(t, conn, envoyRequest("other", "path=/other", "unknown=x"), uncounted)
}

const userAndAll = `
rules:
  - {name: user, match: {resource: user}, per: [user], limit: 5/hour, algorithm: fixed_window}
  - {name: all, match: {resource: all}, per: [], limit: 50/hour, algorithm: fixed_window}
  - {name: tokens, match: {resource: model}, per: [], limit: 1000/hour, algorithm: fixed_window}
  - {name: paced, match: {resource: paced}, per: [], limit: 1/minute, algorithm: leaky_bucket, queue: 10}
`

func TestARefusedRequestChargesNoneOfItsDescriptors(t *testing.T) {
	t.Parallel()
	conn := deploy(t, userAndAll, nil).dialGRPC()
	for i := range 100 {
		expectEnvoy(t, conn, envoyRequest("edge", "user=ada", "all=x"), []string{"OK", "OVER_LIMIT; OVER_LIMIT"}[min(i/5, 1)])
	}
	expectEnvoy(t, conn, envoyRequest("edge", "remote_address=nowhere", "all=x"), "OVER_LIMIT; OVER_LIMIT; OK 45 of 50")
	expectEnvoy(t, conn, envoyRequest("edge", "user=bo", "all=x"), "OK; OK 4 of 5 per 1 HOUR, 1h0m0s; OK 44 of 50")
	expectEnvoy(t, conn, envoyRequest("edge", "all=x", "all=y"), "OK; OK 42 of 50")
}

func TestADescriptorsOwnHitsAreChargedEvenIfTheyDoNotFit(t *testing.T) {
	t.Parallel()
	d := deploy(t, userAndAll, nil)
	conn := d.dialGRPC()
	report := func(hits uint64, want string) {
		t.Helper()
		request := envoyRequest("edge", "model=a", "all=x")
		request.Descriptors[0].HitsAddend = wrapperspb.UInt64(hits)
		expectEnvoy(t, conn, request, want)
	}
	report(0, "OK; OK 1000 of 1000")
	report(600, "OK; OK 400 of 1000")
	report(0, "OK; OK 400 of 1000")
	report(600, "OVER_LIMIT; OVER_LIMIT 0 of 1000 per 1 HOUR, 1h0m0s; OK 47 of 50")
	report(0, "OVER_LIMIT; OVER_LIMIT 0 of 1000 per 1 HOUR, 1h0m0s; OK 47 of 50")
	report(5000, "OVER_LIMIT")
	decision, err := rpc.Call[subjects.Decision](t.Context(), d.nc, subjects.PeekSubject, subjects.Check{Resource: "model", Detail: true})
	if err != nil || decision.Gates[0].Used != 6200 {
		t.Errorf("got %+v, %v; want 6200 used", decision, err)
	}
}

func TestEnvoyIsAnsweredWithinItsDeadline(t *testing.T) {
	t.Parallel()
	d := deploy(t, userAndAll+"gateway: {on_unreachable: closed}", nil)
	service := rls.NewRateLimitServiceClient(d.dialGRPC())
	expect := func(within time.Duration, descriptor string, want rls.RateLimitResponse_Code) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), within)
		defer cancel()
		if response, err := service.ShouldRateLimit(ctx, envoyRequest("edge", descriptor)); response.GetOverallCode() != want {
			t.Errorf("%s: got %v, %v; want %v", descriptor, response, err, want)
		}
	}
	expect(20*time.Second, "paced=x", rls.RateLimitResponse_OK)
	for range 3 {
		expect(20*time.Second, "paced=x", rls.RateLimitResponse_OVER_LIMIT)
	}
	d.clock.Advance(time.Minute) // The calls that could not wait have taken no turns.
	expect(20*time.Second, "paced=x", rls.RateLimitResponse_OK)

	d.stopLimiter()
	_, err := d.nc.Subscribe(subjects.Prefix+"*", func(*nats.Msg) {}) // It stands for a limiter that hangs.
	testenv.Must(t, err)
	expect(2*time.Second, "user=ada", rls.RateLimitResponse_OVER_LIMIT)
}
