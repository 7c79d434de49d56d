package identity

import (
	"encoding/json"
	"strings"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// callerFrom reads the claims that the policy names.
func callerFrom(claims jwt.MapClaims, p *policy.Policy) subjects.Check {
	names := p.Gateway.JWT.Claims
	caller := subjects.Check{
		User:   hashIfLonger(firstOf(claim(claims, names.User)), check.MaxValueBytes),
		Tenant: hashIfLonger(firstOf(claim(claims, names.Tenant)), check.MaxIDBytes),
		Attrs:  attrs[JWT],
	}
	for _, tier := range claim(claims, names.Tier) {
		if _, known := p.Tiers[check.Name(tier)]; known {
			caller.Tier = tier
			break
		}
	}
	for _, scopes := range claim(claims, names.Scopes) {
		caller.Scopes = append(caller.Scopes, strings.Fields(scopes)...)
	}
	return caller
}

// claim returns a claim's text, or each text of a list. A name such as realm.roles is looked for as
// it stands, since names that are URLs have dots, and then as a path through nested objects.
func claim(claims map[string]any, name string) []string {
	if name == "" {
		return nil
	}
	if value, present := claims[name]; present {
		return texts(value)
	}
	outer, rest, _ := strings.Cut(name, ".")
	inner, _ := claims[outer].(map[string]any)
	return claim(inner, rest)
}

func texts(value any) []string {
	switch value := value.(type) {
	case string:
		return []string{value}
	case json.Number:
		return []string{value.String()}
	case []any:
		var all []string
		for _, item := range value {
			all = append(all, texts(item)...)
		}
		return all
	default:
		return nil
	}
}

func firstOf(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

// hashIfLonger keeps an id that is too long for a check distinct, so that its owner is still counted.
func hashIfLonger(id string, maxBytes int) string {
	if len(id) > maxBytes {
		return hash(id)
	}
	return id
}
