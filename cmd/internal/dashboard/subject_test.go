package dashboard

import (
	"slices"
	"testing"
)

func TestASearchIsReadAsTypedOrPasted(t *testing.T) {
	const fingerprint = "0123456789abcdef"
	for search, want := range map[string]subject{
		"acme":                                 {tenantKind, "acme"},
		"  acme, ":                             {tenantKind, "acme"},
		"'acme ltd'":                           {tenantKind, "acme ltd"},
		"tenant:a:b":                           {tenantKind, "a:b"},
		"User:Ada":                             {userKind, "Ada"},
		`"user:a \"b\""`:                       {userKind, `a "b"`},
		"API_KEY:0123456789ABCDEF":             {fingerprintKind, fingerprint},
		fingerprint:                            {fingerprintKind, fingerprint},
		"192.0.2.7:443":                        {addressKind, "192.0.2.7"},
		"192.0.2.7/24":                         {addressKind, "192.0.2.0/24"},
		"2001:DB8::1":                          {addressKind, "2001:db8::/64"},
		"<https://w/#/find/user%3Aa%20b|Open>": {userKind, "a b"},
		"user:ada of tenant acme had 101 hits in 1h":           {userKind, "ada"},
		`[high] "user:a b" of tenant acme had 101 hits`:        {userKind, "a b"},
		"Subnet 192.0.2.0/24 had 5001 anonymous hits":          {addressKind, "192.0.2.0/24"},
		"Queue q holds 9 webhooks for tenant acme, and the":    {tenantKind, "acme"},
		"token_hits for token:" + fingerprint + " has cleared": {fingerprintKind, fingerprint},
		"dead_letters for acme has cleared after 1h.":          {tenantKind, "acme"},
	} {
		if got := candidatesFor(nameIn(search)); got[0].subject != want {
			t.Errorf("%s: got %v, want %v first", search, got, want)
		}
	}
}

// An id may look like anything, so no way of reading a search may hide the tenant of exactly that name.
func FuzzATenantIsFoundByItsExactName(f *testing.F) {
	for _, name := range []string{"user:ada", " padded ", "tenant x", `"q"`, "192.0.2.7", "a/b", "#/find/%zz", "ltd."} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got := candidatesFor(name)
		found := slices.ContainsFunc(got, func(c candidate) bool { return c.isTenant(name) })
		if (name != "" && len(name) <= 128 && !found) || len(got) > 12 {
			t.Errorf("%q is read as %v", name, got)
		}
	})
}
