// Package keys issues API keys, and tells a limiter whose a key is.
//
// A key is stored only as its SHA-256. A stream holds a log of every creation and revocation (stored.go),
// and each limiter reads it into memory (follow.go, table.go), so a check never waits for NATS.
package keys

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base32"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/subjects"
)

const (
	// Prefix begins every key that Weir makes, so that a secret scanner can find one that has leaked.
	Prefix = "weir_sk_"
	// randomBytes is what follows the prefix, as 32 characters. A list shows shownCharacters of them.
	randomBytes     = 20
	shownCharacters = 4

	// maxLogBytes bounds a limiter's memory, well within what a table can address. Revoked and expired keys count,
	// since they must stay refused.
	maxLogBytes = 1 << 30
	// maxShareOfStream is how much of a bounded stream may be in use when a key is created. A revocation takes
	// fewer bytes than a creation, so the rest is enough to revoke every key.
	maxShareOfStream = 0.5

	maxScopes      = 64
	maxScopesBytes = 2048
)

func newKey() string {
	random := make([]byte, randomBytes)
	_, _ = rand.Read(random) // It never fails.
	return Prefix + strings.ToLower(base32.StdEncoding.EncodeToString(random))
}

// Create stores a new key, or registers one by its hash. To register a key again on the same terms changes
// nothing, so an import can be repeated; isNew is then false.
func (l *Live) Create(ctx context.Context, p *policy.Policy, r admin.CreateKeyRequest) (key admin.Key, secret string, isNew bool, err error) {
	wanted, err := creationOf(r, p, l.env.Now())
	if err != nil {
		return key, "", false, err
	}
	if wanted.SHA256 == "" {
		secret = newKey()
		wanted.SHA256, wanted.Start = check.KeyDigest(secret), secret[:len(Prefix)+shownCharacters]
	}
	state, err := l.catchUp(ctx)
	if err != nil {
		return key, "", false, unavailable(err)
	}
	id := check.Fingerprint(wanted.SHA256)
	key, exists := l.table.Load().byID(id)
	if !exists {
		if err := checkRoom(state); err != nil {
			return key, "", false, err
		}
		if key, err = l.store(ctx, wanted, id); err != nil {
			return key, "", false, err
		}
	}
	// If two replicas register one key at once, the first entry in the log stands.
	if !key.Revoked.IsZero() || !wanted.hasTermsOf(key) {
		return key, "", false, rpc.BadRequest("sha256: this is the key %s already, which is revoked or has other terms; a key cannot be changed", id)
	}
	return key, secret, !exists, nil
}

func checkRoom(stream *jetstream.StreamInfo) error {
	switch size := float64(stream.Config.MaxBytes); {
	case stream.State.Bytes >= maxLogBytes:
		return rpc.Errorf(subjects.TooLarge, "the stream %s has %d bytes of keys, which is the most allowed", streams.Keys.Name, maxLogBytes)
	case size > 0 && float64(stream.State.Bytes) >= maxShareOfStream*size:
		return rpc.Errorf(subjects.TooLarge, "the rest of the stream %s is kept for revocations; raise its max_bytes", streams.Keys.Name)
	}
	return nil
}

// Revoke has a key refused for good. If it was revoked already, isNew is false.
func (l *Live) Revoke(ctx context.Context, r admin.RevokeKeyRequest) (key admin.Key, isNew bool, err error) {
	// It may be pasted from an alert or a report, which put "api_key:" before it.
	id := strings.TrimPrefix(check.Name(r.ID), check.APIKey+":")
	if len(id) != check.FingerprintLength { // The text is not quoted, since it may be the key itself.
		return key, false, rpc.BadRequest("id: must be a key's %d hex digits, as a list shows them", check.FingerprintLength)
	}
	state, err := l.catchUp(ctx)
	if err != nil {
		return key, false, unavailable(err)
	}
	key, exists := l.table.Load().byID(id)
	switch {
	case !exists:
		return key, false, rpc.Errorf(subjects.UnknownID, "id: no such key was issued")
	case !key.Revoked.IsZero():
		return key, false, nil
	}
	revocation := Entry{Revokes: id, At: l.env.Now().UnixMilli()}
	if checkRoom(state) == nil { // The room that is kept for revocations is enough only for bare ones.
		revocation.Operator = &Operator{r.By, r.Reason}
	}
	key, err = l.store(ctx, revocation, id)
	return key, err == nil, err
}

// store appends an entry to the log, and returns its key as that then stands.
func (l *Live) store(ctx context.Context, entry Entry, id string) (admin.Key, error) {
	_, err := l.env.JS.Publish(ctx, Subject, entry.Encode())
	if err == nil {
		_, err = l.catchUp(ctx)
	}
	if err != nil {
		return admin.Key{}, rpc.Errorf(subjects.Unavailable, "this may or may not be stored for the key %s; send it again: %v", id, err)
	}
	key, _ := l.table.Load().byID(id)
	return key, nil
}

func unavailable(cause error) error {
	return rpc.Errorf(subjects.Unavailable, "nothing was changed, since JetStream did not answer: %v", cause)
}

// creationOf validates a request. Its entry has no SHA256 if the key is still to be made.
func creationOf(r admin.CreateKeyRequest, p *policy.Policy, now time.Time) (Entry, error) {
	e := Entry{
		SHA256: check.Name(r.SHA256), At: now.UnixMilli(), Tenant: r.Tenant, User: r.User, Name: strings.TrimSpace(r.Name),
		Tier: check.Name(r.Tier), Scopes: slices.Compact(slices.Sorted(slices.Values(r.Scopes))), Operator: &Operator{r.By, r.Reason},
	}
	err := cmp.Or(checkText("tenant", e.Tenant, check.MaxIDBytes), checkText("user", e.User, check.MaxValueBytes), checkText("name", e.Name, check.MaxIDBytes))
	for _, scope := range e.Scopes {
		err = cmp.Or(err, checkText("scopes", scope, check.MaxValueBytes))
	}
	switch {
	case err != nil:
		return e, err
	case e.Tenant == "" && e.User == "":
		return e, rpc.BadRequest("a key needs a tenant or a user")
	case r.SHA256 != "" && !check.IsKeyDigest(e.SHA256):
		return e, rpc.BadRequest("sha256: must be the 64 hex digits of a key's SHA-256")
	case e.SHA256 == check.KeyDigest(""), e.SHA256 == check.KeyDigest("\n"):
		return e, rpc.BadRequest("sha256: is that of an empty key")
	case slices.Contains(e.Scopes, ""):
		return e, rpc.BadRequest("scopes: one is empty")
	case len(e.Scopes) > maxScopes || len(strings.Join(e.Scopes, "")) > maxScopesBytes:
		return e, rpc.Errorf(subjects.TooLarge, "scopes: are up to %d, of %d bytes together", maxScopes, maxScopesBytes)
	}
	if err := p.CheckTier(e.Tier); e.Tier != "" && err != nil {
		return e, rpc.BadRequest("tier: %v", err)
	}
	if r.For != "" {
		length, err := policy.ParseDuration(r.For)
		if err != nil || length == 0 {
			return e, rpc.BadRequest("for: %.64q is not a length of time such as 12h or 90d, up to 366 days", r.For)
		}
		e.Expires = now.Add(length).UnixMilli()
	}
	return e, nil
}

// checkText refuses what a header could not carry to the app unchanged.
func checkText(field, text string, maxBytes int) error {
	switch {
	case len(text) > maxBytes:
		return rpc.Errorf(subjects.TooLarge, "%s: is up to %d bytes", field, maxBytes)
	case text != strings.TrimSpace(text) || strings.ContainsFunc(text, unicode.IsControl):
		return rpc.BadRequest("%s: has a control character, or a space at one end", field)
	}
	return nil
}

// hasTermsOf says whether the entry would have created the key, had it come at the same time.
func (e *Entry) hasTermsOf(key admin.Key) bool {
	sameLife := e.Expires == 0 && key.Expires.IsZero() || e.Expires-e.At == key.Expires.Sub(key.Created).Milliseconds()
	return sameLife && e.Tenant == key.Tenant && e.User == key.User && e.Name == key.Name && e.Tier == key.Tier && slices.Equal(e.Scopes, key.Scopes)
}

// List returns a page of keys that fits a message of maxBytes.
func (l *Live) List(ctx context.Context, r admin.KeysRequest, maxBytes int) (admin.Keys, error) {
	if len(r.IDs) > admin.MaxKeysInPage {
		return admin.Keys{}, rpc.Errorf(subjects.TooLarge, "ids: are up to %d", admin.MaxKeysInPage)
	}
	t, page := l.table.Load(), admin.Keys{Keys: []admin.Key{}}
	after := t.placeOf(r.After)
	if r.After != "" && after == 0 {
		return page, rpc.BadRequest("after: must be the next of an earlier page")
	}
	for record := range t.recordsAfter(after, []byte(cmp.Or(r.Tenant, r.User)), r.IDs) {
		if issued := record.issued(); cmp.Or(r.Tenant, issued.Tenant) != issued.Tenant || cmp.Or(r.User, issued.User) != issued.User {
			continue
		}
		const frameBytes, escapedByte = 256, len(`\u0000`)
		if maxBytes -= frameBytes + escapedByte*len(record); len(page.Keys) == admin.MaxKeysInPage || (maxBytes < 0 && len(page.Keys) > 0) {
			page.Next = page.Keys[len(page.Keys)-1].ID
			break
		}
		page.Keys = append(page.Keys, record.key())
	}
	return page, ctx.Err()
}
