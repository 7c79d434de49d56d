package check

import (
	"cmp"
	"maps"
	"time"
)

// Credential is the attribute that says how a caller was identified. Two of its values concern keys.
const (
	Credential = "credential"
	// UnverifiedKey is how the proxy and forward auth send any key, since only a limiter knows the issued ones.
	// Whatever else such a check says of its caller was taken from the request, and so from the client.
	UnverifiedKey = "api_key"
	// IssuedCredential replaces it for a key that Weir issued.
	IssuedCredential = "issued_key"
)

// IssuedKey is what Weir knows of a key that it issued. The zero value stands for any other key.
type IssuedKey struct {
	ID, Name           string
	Tenant, User, Tier string
	Scopes             []string
	// ExpiresMS is in Unix milliseconds, and 0 for a key that does not expire.
	ExpiresMS int64
	Revoked   bool
}

// HasEnded says whether the key was revoked or has expired.
func (k *IssuedKey) HasEnded(now time.Time) bool {
	return k.Revoked || (k.ExpiresMS != 0 && now.UnixMilli() >= k.ExpiresMS)
}

// issuedAttrs is shared by the checks that have no other attribute, and never changed.
var issuedAttrs = map[string]string{Credential: IssuedCredential}

// TakeFromKey gives the check what its Issued key says. A program's own word stands, but a client's does not.
func (r *Request) TakeFromKey() {
	key := &r.Issued
	credential, hasCredential := r.Attrs[Credential]
	if credential == UnverifiedKey {
		r.Tenant, r.User, r.Tier = cmp.Or(key.Tenant, r.Tenant), cmp.Or(key.User, r.User), cmp.Or(key.Tier, r.Tier)
	} else {
		r.Tenant, r.User, r.Tier = cmp.Or(r.Tenant, key.Tenant), cmp.Or(r.User, key.User), cmp.Or(r.Tier, key.Tier)
	}
	if len(r.Scopes) == 0 || credential == UnverifiedKey {
		r.Scopes = key.Scopes
	}
	if len(r.Attrs) == 0 || (len(r.Attrs) == 1 && hasCredential) {
		r.Attrs = issuedAttrs
	} else {
		r.Attrs = maps.Clone(r.Attrs)
		r.Attrs[Credential] = IssuedCredential
	}
}
