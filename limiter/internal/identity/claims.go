package identity

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// A token's scopes are passed on as they are up to these bounds, which keep its check within a check's own.
const (
	maxScopes      = 64
	maxScopesBytes = 4 << 10
)

// ClaimFields are the fields of a check that a claim can fill.
var ClaimFields = [...]string{"user", "tenant", "tier", "scopes"}

// callerFrom reads the claims that the policy names.
func (v *verifier) callerFrom(claims jwt.MapClaims) subjects.Check {
	names := v.Policy.Gateway.JWT.Claims
	scopes := listed(claim(claims, names.Scopes))
	caller := subjects.Check{
		User:   hashIfLonger(firstOf(claim(claims, names.User)), check.MaxValueBytes),
		Tenant: hashIfLonger(firstOf(claim(claims, names.Tenant)), check.MaxIDBytes),
		Tier:   tierAmong(claim(claims, names.Tier), v.Policy),
		Scopes: fitScopes(scopes, v.Policy),
		Attrs:  attrs[JWT],
	}
	values := [...]string{caller.User, caller.Tenant, caller.Tier, firstOf(scopes)}
	for i, name := range [...]string{names.User, names.Tenant, names.Tier, names.Scopes} {
		if values[i] != "" {
			v.everFilled[i].Store(true)
		} else if name != "" {
			v.Unfilled(ClaimFields[i], name, v.everFilled[i].Load())
		}
	}
	return caller
}

// claim returns a claim's text, or each text of a list. A dot in a name may lead into a nested object, as
// in realm.roles, or be part of a member's name, as in a URL.
func claim(claims map[string]any, name string) []string {
	if value, present := claims[name]; present && name != "" {
		return texts(value)
	}
	for at := range name {
		if inner, nested := claims[name[:at]].(map[string]any); nested && name[at] == '.' {
			if found := claim(inner, name[at+1:]); found != nil {
				return found
			}
		}
	}
	return nil
}

// listed splits texts at spaces, as OAuth writes a list. A word with commas, as Clerk writes one, stands
// both for itself and for its parts.
func listed(texts []string) []string {
	var items []string
	for _, text := range texts {
		for word := range strings.FieldsSeq(text) {
			if items = append(items, word); strings.Contains(word, ",") {
				items = append(items, strings.FieldsFunc(word, func(r rune) bool { return r == ',' })...)
			}
		}
	}
	return items
}

// tierAmong returns the first plan that is a tier of the policy. Clerk writes "o:" before an organisation's
// plan and "u:" before a user's own.
func tierAmong(plans []string, p *policy.Policy) string {
	plans = append(plans, listed(plans)...)
	for _, prefix := range [...]string{"", "o:", "u:"} {
		for _, plan := range plans {
			tier, prefixed := strings.CutPrefix(plan, prefix)
			if _, known := p.Tiers[check.Name(tier)]; known && prefixed {
				return tier
			}
		}
	}
	return ""
}

// fitScopes keeps only the scopes that the policy uses, if a check could not carry them all.
func fitScopes(scopes []string, p *policy.Policy) []string {
	scopes = slices.DeleteFunc(slices.Clone(scopes), func(scope string) bool { return len(scope) > check.MaxValueBytes })
	if len(scopes) > maxScopes || len(strings.Join(scopes, "")) > maxScopesBytes {
		return p.ScopesThatMatter(scopes)
	}
	return scopes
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
		return check.KeyDigest(id)
	}
	return id
}
