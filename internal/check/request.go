// Package check turns the JSON of a check into a validated, normalised request.
package check

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"

	"github.com/weir/weir/subjects"
)

// Request is a valid check. Its Cost is 1 if none was given, its Account and Tier are as [Name] writes
// them, and its IP is the address as it is counted: IPv4, or an IPv6 /64.
//
// Ids such as User and Tenant stay exactly as they were sent. The application may hold two spellings
// for two different callers, and one must not get the other's tier or bypass.
type Request struct {
	subjects.Check
	// Addr is the whole address, which CIDRs are matched against.
	Addr netip.Addr
	// Issued is set by the limiter, if APIKey is a key that Weir issued.
	Issued IssuedKey
}

// The kinds of principal.
const (
	APIKey = "api_key"
	User   = "user"
	Token  = "token"
)

// Principal returns who is calling: the API key, or else the user, or else the token. Both results are
// empty for an anonymous check.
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

// PrincipalLabel names the principal in events and logs, as in "user:ada". A token or an API key is
// named by its fingerprint.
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

// KeyDigest is the api_key under which the gateway counts a key: its SHA-256, in hex.
func KeyDigest(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

// IsKeyDigest says whether the text has the form of a [KeyDigest].
func IsKeyDigest(text string) bool {
	return len(text) == 2*sha256.Size && strings.Trim(text, "0123456789abcdef") == ""
}

// Fingerprints returns those by which an operator can block the check. If its api_key is a [KeyDigest], that
// begins with the fingerprint of the key itself, so a block on a key holds in whichever form the key comes.
func (r *Request) Fingerprints() (all []string) {
	for _, id := range [...]string{r.Token, r.APIKey} {
		if id != "" {
			all = append(all, Fingerprint(id))
		}
	}
	if IsKeyDigest(r.APIKey) {
		all = append(all, r.APIKey[:FingerprintLength])
	}
	return all
}

// Digest is how a repeat of a check is recognised. It covers every field but Headers, Detail, Pace and Retry,
// which do not change what is charged, so the same id on a different check has a different digest.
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
	var names [maxEntries]string
	for _, name := range appendSortedNames(names[:0], r.Attrs) {
		framed = AppendFramed(AppendFramed(framed, name), r.Attrs[name])
	}
	for _, name := range appendSortedNames(names[:0], r.Units) {
		framed = binary.AppendVarint(AppendFramed(framed, name), r.Units[name])
	}
	return sha256.Sum256(append(framed, r.Stage...))
}

func appendSortedNames[V any](names []string, entries map[string]V) []string {
	for name := range entries {
		names = append(names, name)
	}
	slices.Sort(names)
	return names
}

// AppendFramed appends a value after its length, so that ("a", "bc") and ("ab", "c") hash apart.
func AppendFramed(to []byte, value string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(value))), value...)
}

// Name returns the form in which a name that people type is kept: in Unicode's normal form NFKC, in lower
// case and without outer spaces. Stored fingerprints and digests are made from it, so it must never change.
func Name(text string) string {
	if isPlainName(text) {
		return text
	}
	name := strings.ToLower(strings.TrimSpace(norm.NFKC.String(text)))
	if name == text {
		return name
	}
	// Some letters combine with their accent only in lower case, such as ǰ.
	return norm.NFKC.String(name)
}

// Fold returns the form in which names are compared: that of [Name], after full case folding. So "Straße" is
// "STRASSE", and a Greek word is the same with either sigma at its end.
func Fold(text string) string {
	if isPlainName(text) {
		return text
	}
	// Folding makes İ an i and a dot, where Name makes it an i.
	return norm.NFKC.String(strings.ReplaceAll(caseFolder.String(norm.NFKD.String(Name(text))), "i\u0307", "i"))
}

var caseFolder = cases.Fold() // It is safe for concurrent use.

// isPlainName says that a text is ASCII without capitals or spaces. Most names are, and need no work.
func isPlainName(text string) bool {
	for _, b := range []byte(text) {
		if b <= ' ' || b > '~' || ('A' <= b && b <= 'Z') {
			return false
		}
	}
	return true
}

// Keyword is the form in which fixed choices are compared: "Token Hits" and "token-hits" are token_hits.
func Keyword(text string) string { return keywordJoiners.Replace(Name(text)) }

var keywordJoiners = strings.NewReplacer(" ", "_", "-", "_")

// Described returns the request that [Parse] would make of a check from an address. It is for a check
// that Weir itself put together from a policy's route, and so validates nothing.
func Described(c subjects.Check, from netip.Addr) *Request {
	c.IP, c.Cost = countedAs(from, ""), max(c.Cost, 1)
	return &Request{Check: c, Addr: from}
}

// OperationOf is the operation of an HTTP request whose check names none.
func OperationOf(method string) string {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions:
		return "read"
	case http.MethodDelete:
		return "mutate"
	default:
		return "write"
	}
}
