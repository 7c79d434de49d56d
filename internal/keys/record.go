package keys

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"strings"
	"time"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/check"
)

// record is a key in one string, which takes a third of the memory of a struct, and of which its fields are
// parts. It holds the SHA-256, the id, its place and three times in six bytes each, and then
// texts, each after two bytes of length: tenant, user, name, tier, scopes and first characters.
type record string

// Where the parts of a record begin.
const (
	idAt      = sha256.Size
	placeAt   = idAt + check.FingerprintLength
	createdAt = placeAt + numberBytes
	expiresAt = createdAt + numberBytes
	revokedAt = expiresAt + numberBytes
	textsAt   = revokedAt + numberBytes

	numberBytes = 6
	// scopeSeparator is a control character, which no scope has.
	scopeSeparator = "\n"
)

func recordOf(e *Entry, place int) record {
	var scratch [256]byte
	b, _ := hex.AppendDecode(scratch[:0], []byte(e.SHA256)) // An entry is checked when it is decoded.
	b = append(b, check.Fingerprint(e.SHA256)...)
	for _, n := range [...]int64{int64(place), e.At, e.Expires, 0} {
		b = appendNumber(b, n)
	}
	for _, text := range [...]string{e.Tenant, e.User, e.Name, e.Tier, strings.Join(e.Scopes, scopeSeparator), e.Start} {
		b = append(binary.BigEndian.AppendUint16(b, uint16(len(text))), text...)
	}
	return record(b)
}

func appendNumber(to []byte, n int64) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint16(to, uint16(n>>32)), uint32(n))
}

func (r record) id() string { return string(r[idAt:placeAt]) }

func (r record) number(at int) (n int64) {
	for _, b := range []byte(r[at : at+numberBytes]) {
		n = n<<8 | int64(b)
	}
	return n
}

func (r record) time(at int) time.Time {
	if r.number(at) == 0 {
		return time.Time{}
	}
	return time.UnixMilli(r.number(at)).UTC()
}

func (r record) texts() (texts [6]string) {
	rest := string(r[textsAt:])
	for i := range texts {
		end := 2 + int(rest[0])<<8 + int(rest[1])
		texts[i], rest = rest[2:end], rest[end:]
	}
	return texts
}

func (r record) issued() check.IssuedKey {
	texts := r.texts()
	key := check.IssuedKey{
		ID: r.id(), Tenant: texts[0], User: texts[1], Name: texts[2], Tier: texts[3], ExpiresMS: r.number(expiresAt), Revoked: r.number(revokedAt) != 0,
	}
	if texts[4] != "" {
		key.Scopes = strings.Split(texts[4], scopeSeparator)
	}
	return key
}

func (r record) key() admin.Key {
	k := r.issued()
	return admin.Key{
		ID: k.ID, Tenant: k.Tenant, User: k.User, Name: k.Name, Tier: k.Tier, Scopes: k.Scopes, Start: r.texts()[5],
		Created: r.time(createdAt), Expires: r.time(expiresAt), Revoked: r.time(revokedAt),
	}
}
