package simulate

import (
	"cmp"
	"strings"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
)

// credentials undoes the fingerprints of the tokens and API keys that a policy names. Without that, a
// bypass or a rule for one of them would not fit its recorded calls.
type credentials struct {
	byFingerprint map[string]string
	// pattern is one of the policy's wildcards for tokens or keys, if it has any.
	pattern string
	// missedPatterns says that there was both such a wildcard and a fingerprint.
	missedPatterns bool
}

func credentialsOf(p *policy.Policy) credentials {
	c := credentials{byFingerprint: map[string]string{}}
	for _, value := range p.CredentialValues() {
		if !strings.Contains(value, "*") {
			c.byFingerprint[check.Fingerprint(value)] = value
		} else if strings.Trim(value, "*") != "" {
			c.pattern = value
		}
	}
	return c
}

// restore returns the request with the ids that the policy names. It never changes the one it is given.
func (c *credentials) restore(request *check.Request) *check.Request {
	token, key := c.byFingerprint[request.Token], c.byFingerprint[request.APIKey]
	if c.pattern != "" && (isFingerprint(request.Token) || isFingerprint(request.APIKey)) {
		c.missedPatterns = true
	}
	if token == "" && key == "" {
		return request
	}
	restored := *request
	restored.Token, restored.APIKey = cmp.Or(token, request.Token), cmp.Or(key, request.APIKey)
	return &restored
}

func isFingerprint(id string) bool {
	return len(id) == check.FingerprintLength && strings.Trim(id, "0123456789abcdef") == ""
}

// callerOf names whom a rule refused, by the fields that the rule counts per. If those tell no callers
// apart, it names whoever made the check. The name is never empty.
func callerOf(rule *policy.Rule, request *check.Request) string {
	var names []string
	for _, field := range rule.Per {
		if name := nameBy(field.Name, request); name != "" {
			names = append(names, name)
		}
	}
	if len(names) > 0 {
		return strings.Join(names, " ")
	}
	return cmp.Or(nameBy("principal", request), request.IP, nameBy("tenant", request), "anonymous")
}

// nameBy names a caller by one field, as events do. It returns "" for a field that says nothing of
// who is calling, or that the check lacks.
func nameBy(field string, request *check.Request) string {
	var value string
	switch field {
	case "ip":
		return request.IP
	case "subnet":
		if !request.Addr.IsValid() {
			return ""
		}
		return check.Subnet(request.Addr).String()
	case "principal":
		field, value = request.Principal()
	case check.User:
		value = request.User
	case check.Token:
		value = request.Token
	case check.APIKey:
		value = request.APIKey
	case "tenant":
		value = request.Tenant
	case "account":
		value = request.Account
	case "node":
		value = request.Node
	default:
		if name, isAttribute := strings.CutPrefix(field, "attrs."); isAttribute {
			value = request.Attrs[name]
		}
	}
	if value == "" {
		return ""
	}
	if (field == check.Token || field == check.APIKey) && !isFingerprint(value) {
		value = check.Fingerprint(value)
	}
	return field + ":" + value
}
