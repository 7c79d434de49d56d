// Package identity says who makes an HTTP request, from its bearer token or its API key.
//
// It limits callers and does not authenticate them: a token that does not verify makes a request
// anonymous, and the app decides what to do with it.
package identity

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// The values of attrs.credential.
const (
	JWT    = "jwt"
	APIKey = check.UnverifiedKey
	None   = "none"
)

// attrs holds the attributes for each kind of credential. Checks share these maps and never change them.
var attrs = map[string]map[string]string{
	JWT: {check.Credential: JWT}, APIKey: {check.Credential: APIKey}, None: {check.Credential: None},
}

// Anonymous is the caller of a request that has no usable credentials.
func Anonymous() subjects.Check { return subjects.Check{Attrs: attrs[None]} }

// Config is what an [Identifier] needs.
type Config struct {
	Policy *policy.Policy
	// Keys verifies tokens that are signed with a private key. It may be nil.
	Keys *KeySet
	// Secret verifies tokens that are signed with HMAC. It may be empty.
	Secret string
	Now    func() time.Time
	// Rejected is told why each token did not verify.
	Rejected func(error)
	// Unfilled is told when a new token's claim gives nothing for one of [ClaimFields], and whether any
	// token's has. It may be nil.
	Unfilled func(field, claim string, everFilled bool)
}

// Identifier identifies callers under one policy. It is safe for concurrent use.
type Identifier struct {
	keyHeader string
	// tokens is nil when there is nothing to verify tokens with.
	tokens *verifier
}

// New makes an identifier.
func New(cfg Config) *Identifier {
	id := &Identifier{keyHeader: cfg.Policy.Gateway.APIKeyHeader}
	if cfg.Unfilled == nil {
		cfg.Unfilled = func(string, string, bool) {}
	}
	if cfg.Keys != nil || cfg.Secret != "" {
		id.tokens = newVerifier(cfg)
	}
	return id
}

// Identify returns a check that holds the caller's identity and attrs.credential. If a token names the caller, the
// hash of any key is returned apart, or the caller could make up a key for each request and be counted afresh.
// It is an error to send two tokens or two keys, since the app might take one and Weir the other.
func (id *Identifier) Identify(ctx context.Context, header http.Header) (caller subjects.Check, keyBesideToken string, err error) {
	token, inAuthorization, err := id.token(ctx, header)
	if err != nil {
		return subjects.Check{}, "", err
	}
	if caller = Anonymous(); token != nil {
		caller = token.caller // Even one that names no caller may have a tenant.
	}
	if inAuthorization && id.keyHeader == "Authorization" {
		return caller, "", nil
	}
	switch key, err := id.apiKey(header); {
	case err != nil || key == "":
		return caller, "", err
	case token.namesCaller():
		return caller, check.KeyDigest(key), nil
	default:
		return subjects.Check{APIKey: check.KeyDigest(key), Attrs: attrs[APIKey]}, "", nil
	}
}

// WithKey returns a token's check with an issued key, whose word replaces the token's wherever it has one.
func WithKey(caller subjects.Check, hash string) subjects.Check {
	caller.APIKey, caller.Attrs = hash, attrs[APIKey]
	return caller
}

// sessionCookie is where Clerk keeps a browser's token. Its SDKs accept the token there as well as in
// Authorization, so a user could otherwise move it there and go uncounted.
const sessionCookie = "__session"

// token returns the request's valid token, or nil, and whether the Authorization header has named the caller.
func (id *Identifier) token(ctx context.Context, header http.Header) (token *verifiedToken, inAuthorization bool, err error) {
	if id.tokens == nil {
		return nil, false, nil
	}
	if authorization := header["Authorization"]; len(authorization) > 0 {
		if token, err = id.tokens.verify(ctx, authorization); err != nil || token.namesCaller() {
			return token, true, err
		}
	}
	// Of several such cookies, an app takes the first or the last.
	cookies := (&http.Request{Header: header}).CookiesNamed(sessionCookie)
	for i, cookie := range cookies {
		if i > 0 && i < len(cookies)-1 {
			continue
		}
		value, _ := url.PathUnescape(cookie.Value) // Apps decode a cookie if they can.
		if inCookie, err := id.tokens.verify(ctx, []string{cmp.Or(value, cookie.Value)}); err != nil || inCookie.namesCaller() {
			return inCookie, false, err
		}
	}
	return token, false, nil
}

func (id *Identifier) apiKey(header http.Header) (string, error) {
	if id.keyHeader == "" {
		return "", nil
	}
	key, err := soleValue(header, id.keyHeader)
	// Apps accept "Bearer KEY" with any case and spacing, so those must not make it another key.
	if words := strings.FieldsFunc(key, isSpace); id.keyHeader == "Authorization" && len(words) > 1 {
		key = words[1]
	}
	return key, err
}

// soleValue reads a header that may be given once. It takes "_" in a name for "-", as WSGI and PHP do.
func soleValue(header http.Header, name string) (string, error) {
	var sole string
	for written, values := range header {
		if len(written) != len(name) || !strings.EqualFold(strings.ReplaceAll(written, "_", "-"), strings.ReplaceAll(name, "_", "-")) {
			continue
		}
		for _, value := range values {
			value = strings.TrimFunc(value, isSpace)
			if sole != "" && value != "" && value != sole {
				return "", fmt.Errorf("the header %s is given more than once", name)
			}
			sole = max(sole, value)
		}
	}
	return sole, nil
}

// isSpace also takes a byte that is not UTF-8 for a space. Python and Node read a header as Latin-1,
// and trim or split at such bytes as 0xA0.
func isSpace(r rune) bool { return unicode.IsSpace(r) || r == utf8.RuneError }
