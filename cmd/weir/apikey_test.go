package main

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/cmd/internal/app"
	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

func TestEveryCommandTakesAKeyAsTheCustomerHasIt(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer upstream.Close()
	file := policyFile(t, "gateway: {api_key_header: X-API-Key}\nrules: [{name: keys, per: principal, limit: 3/day, algorithm: sliding_log}]")
	service := serve(t, app.Host{}, "--roles=limiter,gateway,audit", "--policy", file, "--proxy=127.0.0.1:0", "--upstream", upstream.URL)
	on := func(line string) outcome { return weir(t, append(strings.Fields(line), "--nats", service.NATS)...) }
	expectProxy := func(want int) {
		t.Helper()
		request, _ := http.NewRequest(http.MethodGet, "http://"+service.Gateway[admin.Proxy], nil)
		request.Header.Set("X-API-Key", "acme-1")
		response, err := http.DefaultClient.Do(request)
		testenv.Must(t, err)
		if response.Body.Close(); response.StatusCode != want {
			t.Errorf("the proxy answers %d, want %d", response.StatusCode, want)
		}
	}
	expectUsed := func(key string, want int64) {
		t.Helper()
		var reply subjects.UsageReply
		testenv.Must(t, json.Unmarshal([]byte(on("usage --json --api-key "+key).out), &reply))
		if reply.Usage[0].Used != want {
			t.Errorf("%s has used %d, want %d", key, reply.Usage[0].Used, want)
		}
	}

	on("check http --api-key acme-1").expect(t, 0)
	expectProxy(http.StatusOK)
	expectProxy(http.StatusOK)
	expectProxy(http.StatusTooManyRequests)
	expectUsed("acme-1", 3)
	expectUsed(check.KeyDigest("acme-1"), 3)
	on("policy explain http --live --api-key acme-1").expect(t, 0, "refused")
	testenv.Eventually(t, "the refusal's record", func() bool { return strings.Contains(on("audit --api-key acme-1").out, "rate_limited") })

	type page struct {
		Calls struct{ Data subjects.UsageReply }
	}
	for _, search := range []string{"acme-1", "api_key:" + check.KeyDigest("acme-1")} {
		var found struct {
			Search string
			Pages  []page
		}
		testenv.Eventually(t, "the key's use on the dashboard", func() bool {
			testenv.Must(t, json.Unmarshal([]byte(fetch(t, service.HTTP+"/api/find?q="+search)), &found))
			return slices.ContainsFunc(found.Pages, func(p page) bool { return len(p.Calls.Data.Usage) == 1 && p.Calls.Data.Usage[0].Used == 3 })
		})
		if found.Search != "api_key:"+check.KeyDigest("acme-1") {
			t.Errorf("the page's address would be %q", found.Search)
		}
	}

	on("reset --api-key acme-1").expect(t, 0)
	expectProxy(http.StatusOK)
	on("block --api-key acme-1").expect(t, 0)
	expectProxy(http.StatusTooManyRequests) // It has used one of three.
	on("block remove --api-key acme-1").expect(t, 0)
	expectProxy(http.StatusOK)

	// A program sends a key's id as it is, and the commands then follow that counter.
	nc, err := (&remote{NATS: service.NATS}).connect()
	testenv.Must(t, err)
	defer nc.Close()
	_, err = rpc.Call[subjects.Decision](t.Context(), nc, subjects.CheckSubject, subjects.Check{Resource: "r", APIKey: "id-7"})
	testenv.Must(t, err)
	on("check r --api-key id-7").expect(t, 0)
	expectUsed("id-7", 2)
}

func TestAKeyIsHashedForAGatewaysPortOnlyOnceForwardAuthIsInUse(t *testing.T) {
	t.Parallel()
	file := policyFile(t, "gateway: {api_key_header: X-API-Key}\nrules: [{name: keys, per: principal, limit: 3/day}]")
	service := serve(t, app.Host{}, "--roles=limiter,gateway", "--policy", file, "--gateway=127.0.0.1:0", "--admin-token=the-token-of-the-operators")
	expectIDs := func(want string) {
		t.Helper()
		if got := (&remote{NATS: service.NATS}).keyIDs(t.Context(), "acme-1"); !slices.Equal(got, []string{want}) {
			t.Errorf("the key is counted as %q, want %q", got, want)
		}
	}
	expectIDs("acme-1")
	request, _ := http.NewRequest(http.MethodGet, "http://"+service.Gateway[admin.API]+"/v1/auth", nil)
	request.Header = http.Header{"X-Forwarded-Method": {"GET"}, "X-Forwarded-Uri": {"/"}}
	response, err := http.DefaultClient.Do(request)
	testenv.Must(t, err)
	response.Body.Close()
	expectIDs(check.KeyDigest("acme-1"))
}
