package engine

import (
	"time"

	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

// Keys knows the API keys that Weir has issued.
type Keys interface {
	// Find returns the key that an api_key stands for and its SHA-256 in hex, or else zero values.
	Find(apiKey string) (key check.IssuedKey, hash string)
}

var errInvalidKey = &subjects.Error{Code: subjects.KeyRefused, Message: "api_key: is revoked, has expired, or was not issued"}

// Identify gives a check the owner, tier and scopes of its key, if Weir issued that. It does so for a key that
// has ended too, whose calls must still be settled and whose leases released.
func (e *Engine) Identify(p *policy.Policy, request *check.Request) {
	if request.APIKey == "" || e.Keys == nil {
		return
	}
	var hash string
	if request.Issued, hash = e.Keys.Find(request.APIKey); hash == "" {
		return
	}
	if key := &request.Issued; key.Tier != "" && p.CheckTier(key.Tier) != nil {
		key.Tier = "" // The tier has left the policy, which must not lock the key's holder out.
	}
	request.APIKey = hash
	request.TakeFromKey()
}

// RefusesKey says whether an identified check is refused as invalid_key.
func (e *Engine) RefusesKey(p *policy.Policy, request *check.Request, now time.Time) bool {
	if request.Issued.ID != "" {
		return request.Issued.HasEnded(now)
	}
	return request.APIKey != "" && e.Keys != nil && p.Gateway.RejectsUnknownKeys()
}

// keyStillHolds says whether a check's key has been neither issued nor ended since the check was planned.
func (e *Engine) keyStillHolds(request *check.Request, now time.Time) bool {
	if request.APIKey == "" || e.Keys == nil {
		return true
	}
	key, _ := e.Keys.Find(request.APIKey)
	return key.ID == request.Issued.ID && !key.HasEnded(now)
}

// keyOf describes a check's issued key to its caller, or is nil.
func keyOf(request *check.Request) *subjects.Key {
	if key := &request.Issued; key.ID != "" {
		return &subjects.Key{ID: key.ID, Tenant: key.Tenant, User: key.User}
	}
	return nil
}

// maxKeyBytes is more than [keyOf] can add to a decision's JSON.
func maxKeyBytes(request *check.Request) int {
	const frame = 64
	if key := &request.Issued; key.ID != "" && (request.Headers || request.Detail) {
		return frame + len(`\u0000`)*(len(key.Tenant)+len(key.User))
	}
	return 0
}
