package main

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"encoding/json"
	"io"
	"net/http"
	"runtime"
	"strconv"
	"strings"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weir/weir/cmd/internal/loadgen"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// signedIn has fewer users than the standard workload, because signing a token takes over a millisecond.
var signedIn = loadgen.Workload{Resource: loadgen.Standard.Resource, Identities: 2000, Tenants: loadgen.Standard.Tenants}

func viaRequest(_ *comparison, s stack) loadgen.Target {
	return loadgen.Request(s.nc, subjects.CheckSubject)
}

func viaClient(_ *comparison, s stack) loadgen.Target { return loadgen.Client(s.client) }

// viaJSONBatches sends the checks that are waiting as one array, as callers in other languages do.
func viaJSONBatches(c *comparison, s stack) loadgen.Target {
	type call struct {
		check   subjects.Check
		outcome chan loadgen.Outcome
	}
	waiting := make(chan call, loadgen.InFlight)
	const batchesInFlight, maxChecks = 3, 128
	for range batchesInFlight {
		go func() {
			for first := range waiting {
				runtime.Gosched() // This lets the other callers join.
				calls, checks := []call{first}, []subjects.Check{first.check}
				for more := true; more && len(calls) < maxChecks; {
					select {
					case next := <-waiting:
						calls, checks = append(calls, next), append(checks, next.check)
					default:
						more = false
					}
				}
				decisions, err := rpc.Call[[]subjects.Decision](c.ctx, s.nc, subjects.BatchSubject, checks)
				for i, answered := range calls {
					if err != nil {
						answered.outcome <- loadgen.Failed
					} else {
						answered.outcome <- loadgen.OutcomeOf(decisions[i])
					}
				}
			}
		}()
	}
	return func(_ context.Context, check subjects.Check) loadgen.Outcome {
		outcome := make(chan loadgen.Outcome, 1)
		waiting <- call{check, outcome}
		return <-outcome
	}
}

func throughAPI(_ *comparison, s stack) loadgen.Target { return viaAPI(s.api) }

func throughForwardAuth(c *comparison, s stack) loadgen.Target {
	return viaForwardAuth(s.api, c.tokens())
}

func throughEnvoyProtocol(c *comparison, s stack) loadgen.Target { return c.viaEnvoyProtocol(s.envoy) }

func throughProxy(_ *comparison, s stack) loadgen.Target { return withAPIKey(s.proxy) }

// signIn writes a key set to jwks.json, and returns an Authorization header for each signed-in user.
func (l *lab) signIn() map[string]string {
	workload := signedIn
	workload.InOrder = true
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if l.fail(err); l.err != nil {
		return nil
	}
	keySet, err := json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{{Key: key.Public()}}})
	l.fail(err)
	l.write("jwks.json", string(keySet))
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

// withAPIKey calls the app through a proxy, with a key for each user.
func withAPIKey(address string) loadgen.Target {
	transport, url := newTransport(), "http://"+address+"/call"
	return func(ctx context.Context, c subjects.Check) loadgen.Outcome {
		request, _ := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		request.Header = http.Header{"X-Api-Key": {c.User}}
		return outcomeOverHTTP(transport, request)
	}
}

// viaForwardAuth sends what a proxy in front would send for a signed-in user's request.
func viaForwardAuth(address string, authorization map[string]string) loadgen.Target {
	transport, url := newTransport(), "http://"+address+"/v1/auth"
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
