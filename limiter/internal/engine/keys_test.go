package engine_test

import (
	"testing"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

type issuedKeys map[string]check.IssuedKey

func (k issuedKeys) Find(apiKey string) (check.IssuedKey, string) {
	if key, found := k[apiKey]; found {
		return key, apiKey
	}
	return check.IssuedKey{}, ""
}

func TestAnInvalidKeyIsRefusedAsSuchInAnOverloadAndUnderABypass(t *testing.T) {
	f := newFixture(t, `
bypass: [{name: vip, match: {tenant: vip}}]
rules: [{name: all, per: [principal], limit: 5/hour}]
gateway: {unknown_keys: reject}`)
	f.Keys = issuedKeys{
		"valid": {ID: "1", Tenant: "acme"}, "revoked": {ID: "2", Tenant: "acme", Revoked: true}, "expired": {ID: "3", Tenant: "acme", ExpiresMS: 1},
		"vip": {ID: "4", Tenant: "vip"}, "revoked vip": {ID: "5", Tenant: "vip", Revoked: true},
	}
	for key, want := range map[string]subjects.Reason{
		"valid": subjects.Overloaded, "": subjects.Overloaded, "vip": "",
		"revoked": subjects.InvalidKey, "expired": subjects.InvalidKey, "made up": subjects.InvalidKey, "revoked vip": subjects.InvalidKey,
	} {
		got := f.run(f.PlanShed(f.parse(`{"resource":"r","api_key":"` + key + `"}`))).Decision(0)
		if got.Reason != want || (got.RetryAfterMS > 0) != (want == subjects.Overloaded) {
			t.Errorf("%q: got %+v, want %q", key, got, want)
		}
	}
}

func TestAKeyOutlivesItsTier(t *testing.T) {
	f := newFixture(t, `rules: [{name: all, per: [tenant], limit: 5/hour}]`)
	f.Keys = issuedKeys{"k": {ID: "1", Tenant: "acme", Tier: "withdrawn"}}
	if got := f.check(`{"resource":"r","api_key":"k"}`).Decision(0); !got.Allowed || got.Remaining != 4 {
		t.Errorf("got %+v", got)
	}
}
