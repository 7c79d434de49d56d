package limiter_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/subjects"
)

const keysPolicy = `
tiers: {pro: {multiplier: 10}}
rules:
  - {name: each, match: {resource: api}, per: [principal], limit: 2/hour, scale: true, algorithm: fixed_window}
  - {name: plan, match: {resource: api}, per: [tenant], limit: 100/hour, algorithm: fixed_window}
  - {name: tokens, per: [tenant], unit: tokens, limit: 1000/hour, algorithm: fixed_window}
  - {name: writers, match: {resource: write}, require: {scopes: [write], attrs.credential: issued_key}}
  - {name: streams, match: {resource: sse}, per: [tenant], algorithm: concurrency, limit: 1}
`

// issue returns the id of a new key, and its api_key.
func (d *deployment) issue(request admin.CreateKeyRequest) (id, hash string) {
	d.t.Helper()
	created, err := admin.CreateKey.Call(d.t.Context(), admin.Over(d.nc), request)
	testenv.Must(d.t, err)
	return created.ID, check.KeyDigest(created.Key)
}

func (d *deployment) revoke(id string) {
	d.t.Helper()
	_, err := admin.RevokeKey.Call(d.t.Context(), admin.Over(d.nc), admin.RevokeKeyRequest{ID: id, By: "ops", Reason: "leaked"})
	testenv.Must(d.t, err)
}

func withKey(hash, resource, more string) string {
	return fmt.Sprintf(`{"resource":%q,"api_key":%q%s}`, resource, hash, more)
}

func (d *deployment) expectReason(subject, request string, want subjects.Reason) {
	d.t.Helper()
	if got := d.decide(subject, request); got.Reason != want {
		d.t.Fatalf("%s %s: got %+v, want the reason %q", subject, request, got, want)
	}
}

func (d *deployment) usedBy(identity string) map[string]int64 {
	d.t.Helper()
	var reply subjects.UsageReply
	testenv.Must(d.t, json.Unmarshal([]byte(d.send("usage", identity)), &reply))
	used := map[string]int64{}
	for _, rule := range reply.Usage {
		if rule.Used > 0 {
			used[rule.Rule] = rule.Used
		}
	}
	return used
}

func (d *deployment) expectUsed(identity string, want map[string]int64) {
	d.t.Helper()
	if got := d.usedBy(identity); !reflect.DeepEqual(got, want) {
		d.t.Errorf("%s has used %v, want %v", identity, got, want)
	}
}

func TestAnIssuedKeyGivesACheckItsOwnerTierAndScopes(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy)
	id, plain := d.issue(admin.CreateKeyRequest{Tenant: "acme", User: "ada"})
	_, pro := d.issue(admin.CreateKeyRequest{Tenant: "acme", Tier: "Pro", Scopes: []string{"write"}})
	if got := d.decide("check", withKey(plain, "api", `,"headers":true`)); got.Limit != 2 || *got.Key != (subjects.Key{ID: id, Tenant: "acme", User: "ada"}) {
		t.Errorf("got %+v", got)
	}
	if got := d.decide("peek", withKey(pro, "api", "")); got.Limit != 20 || got.Remaining != 20 || got.Key != nil {
		t.Errorf("another key of the tenant has no bucket or tier of its own: %+v", got)
	}
	d.expectReason("check", withKey(pro, "write", `,"attrs":{"a":"b"}`), "")
	d.expectReason("check", withKey(plain, "write", ""), subjects.Forbidden)
	d.expectUsed(withKey(plain, "", ""), map[string]int64{"each": 1, "plan": 1})

	// A program's word stands, but what the proxy took from a request does not.
	d.expectReason("check", withKey(pro, "api", `,"tenant":"globex"`), "")
	d.expectReason("check", withKey(pro, "api", `,"tenant":"globex","attrs":{"credential":"api_key"}`), "")
	d.expectUsed(`{"tenant":"globex"}`, map[string]int64{"plan": 1})
	d.expectUsed(`{"tenant":"acme"}`, map[string]int64{"plan": 2})

	explained, err := admin.ExplainCheck.All(t.Context(), admin.Over(d.nc), admin.Explain{Check: []byte(withKey(pro, "api", ""))})
	if err != nil || explained.Tier != "pro" || len(explained.Decision.Gates) != 2 {
		t.Errorf("explained as %+v, %v", explained, err)
	}
}

func TestARevokedKeyIsRefusedOnEveryReplicaButCanStillBeSettled(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy, onRedis(testenv.StartRedis(t).URL))
	d.addReplica()
	id, key := d.issue(admin.CreateKeyRequest{Tenant: "acme", Name: "CI"})
	_, sibling := d.issue(admin.CreateKeyRequest{Tenant: "acme"})
	reservation, lease := withKey(key, "llm", `,"id":"a","units":{"tokens":500}`), withKey(key, "sse", `,"id":"b"`)
	d.expectReason("check", reservation, "")
	d.expectReason("lease.acquire", lease, "")
	d.expectReason("lease.acquire", withKey(sibling, "sse", `,"id":"c"`), subjects.Limited)
	d.admit(2, withKey(key, "api", ""))
	for range 20 { // Both replicas come to refuse this from memory.
		d.expectReason("check", withKey(key, "api", ""), subjects.Limited)
	}

	d.revoke(id)
	d.revoke(id)
	for range 20 {
		d.expectReason("check", withKey(key, "api", ""), subjects.InvalidKey)
	}
	for _, subject := range []string{"peek", "lease.acquire", "internal.charge"} {
		d.expectReason(subject, withKey(key, "other", `,"id":"d"`), subjects.InvalidKey)
	}
	var failure subjects.ErrorReply
	if err := json.Unmarshal([]byte(d.send("usage", withKey(key, "", ""))), &failure); err != nil || failure.Error.Code != subjects.KeyRefused {
		t.Errorf("its usage is answered with %+v", failure.Error)
	}
	d.send("lease.renew", lease)
	d.expectReason("lease.acquire", withKey(sibling, "sse", `,"id":"c"`), "")
	d.send("settle", settle(reservation, `"units":{"tokens":120}`))
	d.expectUsed(`{"tenant":"acme"}`, map[string]int64{"plan": 2, "tokens": 120, "streams": 1})

	d.stop()
	acts := map[string]int{}
	for _, kind := range []events.Type{events.Admin, events.Hit} {
		for _, event := range d.events(kind) {
			if event.Principal == "api_key:"+id && event.KeyName == "CI" && event.Tenant == "acme" {
				acts[event.Act+event.By+event.Rule] += int(event.Count)
			}
		}
	}
	if want := map[string]int{"key.create": 1, "key.revokeops": 1, "each": 20}; !reflect.DeepEqual(acts, want) {
		t.Errorf("the events that name the key are %v", acts)
	}
}

func TestARememberedRefusalEndsWithItsKeysLife(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy)
	_, key := d.issue(admin.CreateKeyRequest{Tenant: "acme", For: "1m"})
	d.admit(2, withKey(key, "api", ""))
	d.at(time.Minute - time.Millisecond)
	for range 3 {
		d.expectReason("check", withKey(key, "api", ""), subjects.Limited)
	}
	d.at(time.Minute)
	d.expectReason("check", withKey(key, "api", ""), subjects.InvalidKey)
}

func TestAKeyThatIsRegisteredKeepsItsCountAndItsOpenReservations(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy)
	hash := check.KeyDigest("older than Weir")
	reservation := withKey(hash, "api", `,"id":"a","cost":2`)
	d.admit(1, reservation)
	d.issue(admin.CreateKeyRequest{User: "ada", SHA256: hash})
	d.expectReason("check", withKey("older than Weir", "api", ""), subjects.Limited)
	d.send("settle", settle(reservation, `"cost":1`))
	d.expectUsed(withKey(hash, "", ""), map[string]int64{"each": 1})
}

func TestAResetTakesAnIssuedKeyAsTheCustomerHasIt(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy)
	created, err := admin.CreateKey.Call(t.Context(), admin.Over(d.nc), admin.CreateKeyRequest{Tenant: "acme"})
	testenv.Must(t, err)
	call := withKey(check.KeyDigest(created.Key), "api", "")
	d.expectReason("check", call, "")
	_, err = admin.ResetCounters.Call(t.Context(), admin.Over(d.nc), admin.Reset{Check: subjects.Check{APIKey: created.Key}})
	testenv.Must(t, err)
	d.expectUsed(call, map[string]int64{"plan": 1})
}

func TestTheStepsOfAModelsCallAreNoFurtherDecisions(t *testing.T) {
	t.Parallel()
	d := deploy(t, keysPolicy)
	for id, stage := range []subjects.Stage{subjects.Opening, subjects.Step, subjects.Step} {
		d.expectReason("check", fmt.Sprintf(`{"resource":"chat","tenant":"acme","id":"%d","stage":%q,"units":{"tokens":5}}`, id, stage), "")
	}
	status, err := admin.ShowLimiters.Call(t.Context(), admin.Over(d.nc), struct{}{})
	testenv.Must(t, err)
	var allowed int64
	for _, tally := range status.Services {
		allowed += tally.Allowed
	}
	if allowed != 1 {
		t.Errorf("%d calls count as allowed", allowed)
	}
}
