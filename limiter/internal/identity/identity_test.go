package identity_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testenv"
	"github.com/weir/weir/limiter/internal/identity"
)

// issuer is an identity provider, with an identifier that believes it.
type issuer struct {
	t          testing.TB
	clock      testenv.Clock
	keys       map[string]*ecdsa.PrivateKey
	published  atomic.Pointer[[]byte]
	fetches    atomic.Int64
	set        *identity.KeySet
	unfilled   []string
	rejection  atomic.Pointer[error]
	identifier *identity.Identifier
}

const rules = `
extends: simple
tiers: {free: {}, pro: {}}
bypass: [{name: staff, match: {scopes: p3}}]
rules:
  - {name: any, match: {scopes: "p*"}, unless: {scopes: [p70, p71]}, per: [user], limit: 1/second}
  - {name: export, match: {resource: export}, require: {scopes: p99}}
`

func newIssuer(t testing.TB, gateway string) *issuer {
	i := &issuer{t: t, keys: map[string]*ecdsa.PrivateKey{}}
	for _, id := range []string{"old", "new", "other"} {
		i.keys[id], _ = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	}
	i.publish("old")
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		i.fetches.Add(1)
		_, _ = w.Write(*i.published.Load())
	}))
	t.Cleanup(server.Close)
	parsed, err := policy.Parse([]byte(rules + "gateway: {" + gateway + "}"))
	testenv.Must(t, err)
	i.set = identity.NewKeySet(server.URL, i.clock.Now, func(identity.KeySetState) {})
	i.set.Refresh(t.Context())
	i.identifier = identity.New(identity.Config{Policy: parsed, Keys: i.set, Now: i.clock.Now, Rejected: func(err error) { i.rejection.Store(&err) },
		Unfilled: func(field, claim string, ever bool) {
			i.unfilled = append(i.unfilled, fmt.Sprint(field, " ", claim, " ", ever))
		},
	})
	return i
}

func (i *issuer) publish(ids ...string) {
	keys := []any{map[string]string{"kty": "unknown"}, jose.JSONWebKey{Key: []byte("a symmetric key"), KeyID: "oct"}}
	for _, id := range ids {
		keys = append(keys, jose.JSONWebKey{Key: i.keys[id].Public(), KeyID: id})
	}
	text, _ := json.Marshal(map[string]any{"keys": keys})
	i.published.Store(&text)
}

func (i *issuer) signWith(method jwt.SigningMethod, key any, id string, claims jwt.MapClaims) string {
	token := jwt.NewWithClaims(method, claims)
	token.Header["kid"] = id
	signed, err := token.SignedString(key)
	testenv.Must(i.t, err)
	return signed
}

func (i *issuer) sign(id string, claims jwt.MapClaims) string {
	return i.signWith(jwt.SigningMethodES256, i.keys[id], id, claims)
}

func (i *issuer) identify(header http.Header) string {
	c, _, err := i.identifier.Identify(i.t.Context(), header)
	if err != nil {
		return err.Error()
	}
	return strings.Join(strings.Fields(fmt.Sprintln(c.Attrs["credential"], c.User, c.APIKey, c.Token, c.Tenant, c.Tier, strings.Join(c.Scopes, "+"))), " ")
}

func (i *issuer) expect(want, token string) {
	i.t.Helper()
	if got := i.identify(http.Header{"Authorization": {"Bearer " + token}}); got != want {
		i.t.Errorf("got %q, want %q", got, want)
	}
}

var ada = jwt.MapClaims{"sub": "ada"}

func TestOnlyAValidTokenNamesItsUser(t *testing.T) {
	i := newIssuer(t, "jwt: {issuer: us, audience: api}")
	with := func(name string, value any) jwt.MapClaims {
		claims := jwt.MapClaims{"sub": "ada", "iss": "us", "aud": []string{"web", "api"}}
		claims[name] = value
		return claims
	}
	now, valid := i.clock.Now().Unix(), with("jti", 1)
	i.expect("jwt ada", i.sign("old", valid))
	i.expect("jwt ada", i.sign("old", with("nbf", now+5)))
	public, _ := x509.MarshalPKIXPublicKey(i.keys["old"].Public())
	for _, token := range []string{
		i.sign("old", with("iss", "them")), i.sign("old", with("aud", "web")), i.sign("old", with("exp", now-300)), i.sign("old", with("nbf", now+3600)),
		i.sign("other", valid), i.signWith(jwt.SigningMethodES256, i.keys["other"], "old", valid),
		i.signWith(jwt.SigningMethodNone, jwt.UnsafeAllowNoneSignatureType, "old", valid),
		i.signWith(jwt.SigningMethodHS256, public, "old", valid), i.signWith(jwt.SigningMethodHS256, []byte("a symmetric key"), "oct", valid),
		i.signWith(jwt.SigningMethodHS256, []byte{}, "", valid), "a.b.c",
	} {
		i.expect("none", token)
	}

	expiring := i.sign("old", with("exp", now+10))
	i.expect("jwt ada", expiring)
	i.clock.Advance(309 * time.Second) // Some apps accept a token for five more minutes.
	i.expect("jwt ada", expiring)
	i.expect("jwt ada", i.sign("old", with("exp", now+11)))
	i.clock.Advance(time.Second)
	i.expect("none", expiring)
}

func TestAnotherSpellingOfATokenIsStillItsUser(t *testing.T) {
	i := newIssuer(t, "")
	token := i.sign("old", ada)
	at := strings.LastIndex(token, ".")
	otherAlphabet := token[:at] + strings.NewReplacer("-", "+", "_", "/").Replace(token[at:])
	for _, written := range []string{
		"bearer \t " + token, token, "Token " + token + " more", `Bearer "` + token + `"`, "Bearer " + token + "==", "Bearer " + token + "=junk",
		"Bearer " + token[:at+5] + "!!" + token[at+5:], "Bearer " + otherAlphabet, "Basic YQ==, Bearer " + token,
		"Bearer " + token[:at+5] + " " + token[at+5:],
		"Bearer\xa0" + token, "Bearer \x85" + token, "Bearer" + token, "Bearer:" + token, `Key key="` + token + `"`,
		"Bearer " + token[:at+5] + "====" + token[at+5:], "Bearer " + token[:at+3] + "=" + token[at+3:] + "==junk",
		"Bearer " + token[:9] + "Bearer " + token[9:], "Bearer eBearer " + token[1:], "NotBearer " + token,
	} {
		if got := i.identify(http.Header{"Authorization": {written}}); got != "jwt ada" {
			t.Errorf("%s: %s", written, got)
		}
	}
	for _, values := range [][]string{{"Bearer ey.b.c", "Bearer " + token}, {"Bearer ey.b.c " + token}} {
		if got := i.identify(http.Header{"Authorization": values}); !strings.Contains(got, "more than one token") {
			t.Errorf("%s: %s", values, got)
		}
	}
	if got := i.identify(http.Header{"Authorization": {`Digest realm="api.app.example", uri="/v1.2/a.json"`}}); got != "none" {
		t.Errorf("other credentials are %q", got)
	}
	nameless := i.sign("old", jwt.MapClaims{"client_id": 7})
	named := i.identify(http.Header{"Authorization": {nameless}})
	if len(named) != len("jwt ")+64 {
		t.Errorf("a token without a user is %q", named)
	}
	i.expect(named, i.sign("old", jwt.MapClaims{"client_id": 7})) // ECDSA gives it another signature.
}

func TestClaimsFillTheCheck(t *testing.T) {
	i := newIssuer(t, "jwt: {claims: {tenant: 'https://id.example/org', tier: billing.plan, scopes: scope}}")
	i.expect("jwt 12345678901234567890 acme Pro a+b", i.sign("old", jwt.MapClaims{
		"sub": json.Number("12345678901234567890"), "https://id.example/org": "acme", "billing": map[string]any{"plan": "Pro"}, "scope": "a b",
	}))
	i.expect("jwt ada a+b", i.sign("old", jwt.MapClaims{"sub": "ada", "billing": map[string]any{"plan": "gold"}, "scope": []string{"a", "b"}, "tier": "pro"}))
	if got := i.identify(http.Header{"Authorization": {i.sign("old", jwt.MapClaims{"sub": strings.Repeat("a", 600)})}}); len(got) != len("jwt ")+64 {
		t.Errorf("a long user is %q", got)
	}
}

func TestClaimsAreReadAsProvidersWriteThem(t *testing.T) {
	i := newIssuer(t, "jwt: {claims: {tenant: 'https://shop.example/claims.org', tier: pla, scopes: fea}}")
	i.expect("jwt ada acme pro", i.sign("old", jwt.MapClaims{"sub": "ada", "https://shop.example/claims": map[string]any{"org": "acme"}, "pla": "u:pro"}))
	i.expect("jwt ada pro u:a,o:b+u:a+o:b", i.sign("old", jwt.MapClaims{"sub": "ada", "pla": "u:free,o:pro", "fea": "u:a,o:b"}))
	if want := []string{"scopes fea false", "tenant https://shop.example/claims.org true"}; !slices.Equal(i.unfilled, want) {
		t.Errorf("unfilled: %q, want %q", i.unfilled, want)
	}
}

func TestATokenWithManyScopesKeepsThoseThatThePolicyUses(t *testing.T) {
	scopes := []string{strings.Repeat("p", 600)}
	for n := range 100 {
		scopes = append(scopes, fmt.Sprint("p", n))
	}
	i := newIssuer(t, "jwt: {claims: {scopes: permissions}}")
	i.expect("jwt ada p0+p70+p99+p3", i.sign("old", jwt.MapClaims{"sub": "ada", "permissions": scopes}))
	i.expect("jwt ada p0", i.sign("old", jwt.MapClaims{"sub": "ada", "permissions": scopes[:2]}))
}

func TestATokenInTheSessionCookieNamesItsUser(t *testing.T) {
	i := newIssuer(t, "")
	token := i.sign("old", ada)
	for cookies, want := range map[string]string{
		"theme=dark; __session=" + token: "jwt ada", "__session=a; __session=b; __session=%65" + token[1:]: "jwt ada",
		"__session=" + i.sign("other", ada): "none", "other=" + token: "none",
	} {
		if got := i.identify(http.Header{"Cookie": {cookies}, "Authorization": {"Bearer junk"}}); got != want {
			t.Errorf("%s: got %q, want %q", cookies, got, want)
		}
	}
}

func TestATokenWhoseKeyIsUnreadableIsRejectedWithThatCause(t *testing.T) {
	i := newIssuer(t, "")
	i.publish("old", "new")
	i.published.Store(new(bytes.Replace(*i.published.Load(), []byte(`"EC","kid":"new"`), []byte(`"ec","kid":"new"`), 1)))
	i.expect("none", i.sign("new", ada))
	if cause := (*i.rejection.Load()).Error(); !strings.Contains(cause, "unreadable") {
		t.Error(cause)
	}
}

func TestAPublicTokenIsAnonymous(t *testing.T) {
	i := newIssuer(t, "jwt: {claims: {tenant: org}}")
	public := i.sign("old", jwt.MapClaims{"iss": "supabase", "ref": "abc", "role": "anon"})
	i.expect("none", public)
	i.expect("none acme", i.sign("old", jwt.MapClaims{"org": "acme"}))
	if got := i.identify(http.Header{"Authorization": {public}, "X-Api-Key": {"abc"}}); !strings.HasPrefix(got, "api_key ") {
		t.Errorf("a key beside a public token is %q", got)
	}
}

func TestMembersThatVerifyingDoesNotNeedNeverCostAKey(t *testing.T) {
	for name, value := range map[string]any{
		"x5t": "dGh1bWJwcmludHRodW1icHJpbnQ=", "x5t#S256": "short", "x5c": []string{"no certificate"}, "x5u": "::", "kid": 7, "d": "", "x": nil,
	} {
		i := newIssuer(t, "")
		var key map[string]any
		text, _ := jose.JSONWebKey{Key: i.keys["new"].Public()}.MarshalJSON()
		testenv.Must(t, json.Unmarshal(text, &key))
		if value == nil { // The number is padded, and in the other alphabet.
			value = strings.NewReplacer("-", "+", "_", "/").Replace(key[name].(string)) + "="
		}
		key[name] = value
		text, _ = json.Marshal(map[string]any{"keys": []any{key}})
		i.published.Store(&text)
		t.Log(name)
		i.expect("jwt ada", i.sign("new", ada))
	}
}

func TestAnAPIKeyIsNamedByItsHash(t *testing.T) {
	const want = "api_key ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
	i, inAuthorization := newIssuer(t, ""), newIssuer(t, "api_key_header: authorization")
	for got, want := range map[*string]string{
		new(i.identify(http.Header{"X-Api-Key": {"abc"}})):                                        want,
		new(i.identify(http.Header{"X_api_key": {"abc"}, "X-Api-Key": {""}})):                     want,
		new(i.identify(http.Header{"X-Api-Key": {"abc"}, "Authorization": {"Bearer a.b.c"}})):     want,
		new(i.identify(http.Header{"X-Api-Key": {"abc"}, "Authorization": {i.sign("old", ada)}})): "jwt ada",
		new(i.identify(http.Header{"X-Api-Key": {"abc", "def"}})):                                 "the header X-Api-Key is given more than once",
		new(i.identify(http.Header{"X-Api-Key": {"\x85abc\xa0"}})):                                want,
		new(inAuthorization.identify(http.Header{"Authorization": {"Bearer\xa0abc"}})):            want,
		new(inAuthorization.identify(http.Header{"Authorization": {"bEARER   abc"}})):             want,
		new(newIssuer(t, "api_key_header: none").identify(http.Header{"X-Api-Key": {"abc"}})):     "none",
	} {
		if *got != want {
			t.Errorf("got %q, want %q", *got, want)
		}
	}
}

func TestKeysRotateWithoutAFetchForEachStrangeToken(t *testing.T) {
	i := newIssuer(t, "")
	old := i.sign("old", ada)
	i.publish("old", "new")
	i.expect("jwt ada", i.sign("new", ada))
	for n := range 20 {
		i.expect("none", i.signWith(jwt.SigningMethodES256, i.keys["other"], fmt.Sprint(n), ada))
	}
	if fetches := i.fetches.Load(); fetches != 2 {
		t.Errorf("%d fetches", fetches)
	}
	i.expect("jwt ada", old)

	for _, broken := range []string{"<html>", `{"keys": []}`} {
		i.published.Store(new([]byte(broken)))
		i.set.Refresh(t.Context())
		i.expect("jwt bo", i.sign("old", jwt.MapClaims{"sub": "bo"}))
		if state := i.set.State(); state.Err == nil || state.Keys != 2 {
			t.Errorf("%s: %+v", broken, state)
		}
	}

	i.publish("new")
	i.set.Refresh(t.Context())
	i.expect("none", old) // It was remembered as verified, but its key is withdrawn.
	i.publish("new", "other")
	i.clock.Advance(5 * time.Second)
	i.expect("jwt ada", i.sign("other", ada))
}

func TestKeysAreReadFromAFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "jwks.json")
	testenv.Must(t, os.WriteFile(path, append([]byte("\ufeff"), *newIssuer(t, "").published.Load()...), 0o600))
	set := identity.NewKeySet(path, time.Now, func(identity.KeySetState) {})
	set.Refresh(t.Context())
	if state := set.State(); state.Err != nil || state.Keys != 1 {
		t.Errorf("got %+v", state)
	}
}

func FuzzNoHeaderNamesAUserWithoutTheirToken(f *testing.F) {
	i := newIssuer(f, "")
	f.Add("Bearer " + i.sign("other", ada))
	f.Add("Bearer ey..=")
	f.Fuzz(func(t *testing.T, authorization string) {
		if caller, _, _ := i.identifier.Identify(t.Context(), http.Header{"Authorization": {authorization}}); caller.User+caller.Token != "" {
			t.Errorf("%q is %+v", authorization, caller)
		}
	})
}
