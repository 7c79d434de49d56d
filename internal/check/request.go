// Package check turns the JSON of a check into a validated, normalised request.
package check

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/weir/weir/subjects"
)

// Request is a valid check. Its Cost is the real cost, its Account and Tier are in lower case, and
// its IP is the address as it is counted: IPv4, or an IPv6 /64.
type Request struct {
	subjects.Check
	// Addr is the whole address, which CIDRs are matched against.
	Addr netip.Addr
}

// The kinds of principal.
const (
	APIKey = "api_key"
	User   = "user"
	Token  = "token"
)

// Principal is the API key, else the user, else the token. Both results are empty for an anonymous check.
func (r *Request) Principal() (kind, id string) {
	switch {
	case r.APIKey != "":
		return APIKey, r.APIKey
	case r.User != "":
		return User, r.User
	case r.Token != "":
		return Token, r.Token
	}
	return "", ""
}

// Anonymous says that the check has no principal.
func (r *Request) Anonymous() bool { return r.APIKey == "" && r.User == "" && r.Token == "" }

// PrincipalLabel names the principal in events and logs, a token or API key by its fingerprint.
func (r *Request) PrincipalLabel() string {
	switch kind, id := r.Principal(); kind {
	case "":
		return ""
	case User:
		return kind + ":" + id
	default:
		return kind + ":" + Fingerprint(id)
	}
}

// FingerprintLength is the number of hex digits in a fingerprint.
const FingerprintLength = 16

// Fingerprint stands for a token or API key: the start of its id's SHA-256, in hex.
func Fingerprint(id string) string {
	sum := sha256.Sum256([]byte(id))
	return hex.EncodeToString(sum[:FingerprintLength/2])
}

// Digest identifies the check whatever the order of its fields and whatever it asks to be shown.
// The same id on a different check has a different digest.
func (r *Request) Digest() [sha256.Size]byte {
	var scratch [512]byte
	framed := r.Addr.AppendTo(scratch[:0])
	framed = append(framed, 0)
	for _, value := range [...]string{
		r.ID, r.Resource, r.Service, r.Operation, r.User, r.Token, r.APIKey, r.Tenant, r.Node, r.Account, r.Tier, r.Intent,
	} {
		framed = AppendFramed(framed, value)
	}
	for _, number := range [...]int{len(r.Scopes), len(r.Attrs), len(r.Units)} {
		framed = binary.AppendVarint(framed, int64(number))
	}
	framed = binary.AppendVarint(framed, r.Cost)
	for _, scope := range r.Scopes {
		framed = AppendFramed(framed, scope)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Attrs)) {
		framed = AppendFramed(AppendFramed(framed, name), r.Attrs[name])
	}
	for _, name := range slices.Sorted(maps.Keys(r.Units)) {
		framed = binary.AppendVarint(AppendFramed(framed, name), r.Units[name])
	}
	return sha256.Sum256(framed)
}

// AppendFramed appends a value after its length, so that ("a", "bc") and ("ab", "c") hash apart.
func AppendFramed(to []byte, value string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(value))), value...)
}

// Name is the form in which names that a policy defines are compared: without case or outer spaces.
func Name(text string) string { return strings.ToLower(strings.TrimSpace(text)) }

// Keyword is the form in which fixed choices are compared: "Token Hits" and "token-hits" are token_hits.
func Keyword(text string) string { return keywordJoiners.Replace(Name(text)) }

var keywordJoiners = strings.NewReplacer(" ", "_", "-", "_")
