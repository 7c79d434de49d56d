package identity

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/golang-jwt/jwt/v5"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/subjects"
)

const (
	// maxCachedTokens bounds the tokens that are remembered as verified, at about 400 bytes each.
	maxCachedTokens = 20_000
	// usualTokenBytes is more than most tokens have.
	usualTokenBytes = 1536
	// clockSkew is how far outside its lifetime a token still names its user. ASP.NET accepts a token for
	// that long, and a user must not be served there without being counted.
	clockSkew = 5 * time.Minute
)

var errNoKey = errors.New("no key is known for the token's kid and alg")

// verifier checks tokens. A signature costs more than a whole check, so it remembers the valid ones,
// by the digest of the whole header. A header that it has seen before is not even searched for its token.
type verifier struct {
	Config
	parser   *jwt.Parser
	verified *lru.Cache[[sha256.Size]byte, *verifiedToken]
	// everFilled says which of [ClaimFields] some token has filled.
	everFilled [len(ClaimFields)]atomic.Bool
}

type verifiedToken struct {
	caller subjects.Check
	// expires is zero for a token that never does.
	expires time.Time
	// keys is the set that was in force. Once that changes, the token's key may have been withdrawn.
	keys *keys
}

// namesCaller is false for no token, and for a public one.
func (t *verifiedToken) namesCaller() bool {
	return t != nil && (t.caller.User != "" || t.caller.Token != "")
}

func newVerifier(cfg Config) *verifier {
	options := []jwt.ParserOption{jwt.WithJSONNumber(), jwt.WithTimeFunc(cfg.Now), jwt.WithLeeway(clockSkew)}
	if issuer := cfg.Policy.Gateway.JWT.Issuer; issuer != "" {
		options = append(options, jwt.WithIssuer(issuer))
	}
	if audience := cfg.Policy.Gateway.JWT.Audience; audience != "" {
		options = append(options, jwt.WithAudience(audience))
	}
	verified, _ := lru.New[[sha256.Size]byte, *verifiedToken](maxCachedTokens) // It fails only for a size below 1.
	return &verifier{Config: cfg, parser: jwt.NewParser(options...), verified: verified}
}

// verify returns the token in the values of an Authorization header, or nil if they hold none that is
// valid now. It is an error for them to hold two.
func (v *verifier) verify(ctx context.Context, authorization []string) (*verifiedToken, error) {
	onStack := make([]byte, 0, usualTokenBytes)
	digest := sha256.Sum256(append(onStack, strings.Join(authorization, "\n")...))
	token, cached := v.verified.Get(digest)
	if !cached || token.keys != v.Keys.current() {
		readings, err := bearerTokens(authorization)
		if err != nil {
			return nil, err
		}
		if token = v.firstValid(ctx, readings); token == nil {
			return nil, nil
		}
		v.verified.Add(digest, token)
	}
	if !token.expires.IsZero() && !v.Now().Before(token.expires) {
		v.Rejected(jwt.ErrTokenExpired)
		return nil, nil
	}
	return token, nil
}

// firstValid returns nil if no reading of a token verifies.
func (v *verifier) firstValid(ctx context.Context, readings []string) *verifiedToken {
	for _, reading := range readings {
		token, err := v.parseWithFreshKeys(ctx, withStandardSignature(reading))
		if err == nil {
			return token
		}
		v.Rejected(err)
	}
	return nil
}

// parseWithFreshKeys tries again if the issuer may have begun to sign with a key that is new.
func (v *verifier) parseWithFreshKeys(ctx context.Context, token string) (*verifiedToken, error) {
	tried := v.Keys.current()
	parsed, err := v.parse(token, tried)
	if v.Keys == nil || (!errors.Is(err, errNoKey) && !errors.Is(err, jwt.ErrTokenSignatureInvalid)) {
		return parsed, err
	}
	v.Keys.refreshEarly(ctx)
	if fresh := v.Keys.current(); fresh != tried {
		return v.parse(token, fresh)
	}
	return nil, err
}

func (v *verifier) parse(token string, keys *keys) (*verifiedToken, error) {
	claims := jwt.MapClaims{}
	if _, err := v.parser.ParseWithClaims(token, claims, func(t *jwt.Token) (any, error) { return v.keyFor(t, keys) }); err != nil {
		return nil, err
	}
	parsed := &verifiedToken{caller: v.callerFrom(claims), keys: keys}
	switch {
	case parsed.caller.User != "":
	case claims["client_id"] != nil:
		// A program's own token has no user. The signature is left out, because a holder can write the
		// same one in several ways.
		parsed.caller.Token = check.KeyDigest(token[:strings.LastIndex(token, ".")])
	default: // Every visitor may hold this very token, as those of a Supabase app do.
		parsed.caller.Attrs = attrs[None]
	}
	if expires, _ := claims.GetExpirationTime(); expires != nil { // The parser has checked its type.
		parsed.expires = expires.Add(clockSkew)
	}
	return parsed, nil
}

// keyFor never offers a public key for HMAC, or anyone could sign with it.
func (v *verifier) keyFor(token *jwt.Token, keys *keys) (jwt.VerificationKeySet, error) {
	var set jwt.VerificationKeySet
	if _, isHMAC := token.Method.(*jwt.SigningMethodHMAC); !isHMAC {
		id, _ := token.Header["kid"].(string)
		set.Keys = keys.fitting(id, token.Method.Alg())
		if len(set.Keys) == 0 && keys != nil && keys.unreadable[id] != nil {
			return set, fmt.Errorf("%w: the key set's entry for it is unreadable: %w", errNoKey, keys.unreadable[id])
		}
	} else if v.Secret != "" {
		set.Keys = []jwt.VerificationKey{[]byte(v.Secret)}
	}
	if len(set.Keys) == 0 {
		return set, errNoKey
	}
	return set, nil
}
