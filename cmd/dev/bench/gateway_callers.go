package main

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/subjects"
)

// signedInUsers is how many RS256 tokens are in use. Signing one takes over a millisecond.
const signedInUsers = 2000

// signIn writes a key set to jwks.json, and returns an Authorization header for each user of the workload.
func (l *lab) signIn(workload loadgen.Workload) map[string]string {
	workload.InOrder = true
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if l.fail(err); l.err != nil {
		return nil
	}
	keySet, err := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public()}}})
	l.fail(err)
	l.fail(os.WriteFile(filepath.Join(l.dir, "jwks.json"), keySet, 0o600))
	headers := map[string]string{}
	for i := range workload.Identities {
		caller := workload.Check(i)
		token, err := jwt.NewWithClaims(jwt.SigningMethodRS256, jwt.MapClaims{"sub": caller.User, "org": caller.Tenant}).SignedString(key)
		l.fail(err)
		headers[caller.User] = "Bearer " + token
	}
	return headers
}

// viaAPI posts each check.
func viaAPI(address string) loadgen.Target {
	transport := newTransport()
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		body := `{"resource":"` + c.Resource + `","ip":"` + c.IP + `","user":"` + c.User + `","tenant":"` + c.Tenant + `"}`
		request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+"/v1/check", strings.NewReader(body))
		return outcomeOverHTTP(transport, request)
	}
}

// asSignedInUser sends what a proxy in front would send for a user's request, to forward auth or to a proxy.
func asSignedInUser(url string, authorization map[string]string) loadgen.Target {
	transport := newTransport()
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		request.Header = http.Header{
			"Authorization": {authorization[c.User]}, "X-Forwarded-For": {c.IP}, "X-Forwarded-Method": {"GET"}, "X-Forwarded-Uri": {"/call"},
		}
		return outcomeOverHTTP(transport, request)
	}
}

// outcomeOverHTTP looks only at the status. What was refused or degraded is read from the gateway's
// own counts afterwards, so that both sides of a ratio cost their callers the same.
func outcomeOverHTTP(transport *http.Transport, request *http.Request) loadgen.Outcome {
	response, err := transport.RoundTrip(request)
	if err != nil {
		return loadgen.Failed
	}
	defer response.Body.Close()
	if _, err := io.Copy(io.Discard, response.Body); err != nil || response.StatusCode != http.StatusOK {
		return loadgen.Failed
	}
	return loadgen.Allowed
}

// viaEnvoyProtocol asks with one descriptor for each of the three rules.
func (l *lab) viaEnvoyProtocol(address string) loadgen.Target {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	l.fail(err)
	service := rls.NewRateLimitServiceClient(conn)
	descriptor := func(key, value string) *common.RateLimitDescriptor {
		return &common.RateLimitDescriptor{Entries: []*common.RateLimitDescriptor_Entry{{Key: key, Value: value}}}
	}
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		response, err := service.ShouldRateLimit(ctx, &rls.RateLimitRequest{
			Domain:      "bench",
			Descriptors: []*common.RateLimitDescriptor{descriptor("remote_address", c.IP), descriptor("user", c.User), descriptor("tenant", c.Tenant)},
		})
		switch {
		case err != nil:
			return loadgen.Failed
		case response.GetOverallCode() != rls.RateLimitResponse_OK:
			return loadgen.Refused
		}
		return loadgen.Allowed
	}
}

const firstEvent = "data: open\n\n"

// openStream returns once the stream's first event has come through. The stream lasts until ctx ends.
func openStream(ctx context.Context, transport *http.Transport, address string, n int) error {
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/events", nil)
	request.Header.Set("X-API-Key", strconv.Itoa(n))
	response, err := transport.RoundTrip(request) //nolint:bodyclose // The end of ctx closes it.
	if err != nil {
		return err
	}
	_, err = io.ReadFull(response.Body, make([]byte, len(firstEvent)))
	return err
}
