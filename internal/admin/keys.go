package admin

import "time"

// MaxKeysInPage is the most keys in one page of a list, and so the most ids that a request may name.
const MaxKeysInPage = 1000

// CreateKeyRequest asks for an API key. It needs a Tenant or a User.
type CreateKeyRequest struct {
	Tenant string   `json:"tenant,omitempty"`
	User   string   `json:"user,omitempty"`
	Name   string   `json:"name,omitempty"`
	Tier   string   `json:"tier,omitempty"`
	Scopes []string `json:"scopes,omitempty"`
	// For is how long the key lasts, such as "90d". Without it, it lasts until it is revoked.
	For string `json:"for,omitempty"`
	// SHA256, in hex, registers a key that exists already.
	SHA256 string `json:"sha256,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// CreatedKey is the only message that holds a key. It has none for a key that was registered.
type CreatedKey struct {
	ID  string `json:"id"`
	Key string `json:"key,omitempty"`
}

// Key is all that can be shown of an issued key.
type Key struct {
	// ID is also the key's fingerprint: events, alerts and reports call its caller "api_key:ID".
	ID     string   `json:"id"`
	Tenant string   `json:"tenant,omitempty"`
	User   string   `json:"user,omitempty"`
	Name   string   `json:"name,omitempty"`
	Tier   string   `json:"tier,omitempty"`
	Scopes []string `json:"scopes,omitempty"`
	// Start is the key's first characters, by which its holder knows it. A registered key has none.
	Start   string    `json:"start,omitempty"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires,omitzero"`
	Revoked time.Time `json:"revoked,omitzero"`
}

// KeysRequest asks for the keys that fit every field that is given.
type KeysRequest struct {
	Tenant string `json:"tenant,omitempty"`
	User   string `json:"user,omitempty"`
	// IDs finds the names for fingerprints. One that is no issued key's is left out of the reply.
	IDs []string `json:"ids,omitempty"`
	// After is the Next of the page before.
	After string `json:"after,omitempty"`
}

// Keys is one page of keys, oldest first, with those that have expired or were revoked.
type Keys struct {
	Keys []Key  `json:"keys"`
	Next string `json:"next,omitempty"`
}

func (k *Keys) addPage(page Keys) { k.Keys = append(k.Keys, page.Keys...) }

// RevokeKeyRequest names the key to refuse from now on.
type RevokeKeyRequest struct {
	ID     string `json:"id"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}
