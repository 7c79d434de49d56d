package auditlog

import (
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/check"
	"github.com/weir/weir/internal/events"
)

// Who is whom a query asks about: a user or a fingerprint.
type Who struct {
	User string
	// Fingerprint is that of a token, an API key, an address or an account. The kind is not compared,
	// because a block on a fingerprint does not know whether it is a token's or a key's.
	Fingerprint string
	// gatewayFingerprint is the other fingerprint of a key: that of its SHA-256, which the gateway sends.
	gatewayFingerprint string
}

var fingerprintPattern = regexp.MustCompile(`^((token|api_key):)?([0-9a-f]{16})$`)

// ParseWho reads a principal as alerts show it, a bare fingerprint, an address, a network,
// account:NAME, or api_key: and a key's SHA-256. Empty text gives the zero Who.
func ParseWho(text string) (Who, error) {
	kind, id, _ := strings.Cut(text, ":")
	kind = check.Name(kind)
	fingerprint, address := fingerprintPattern.FindStringSubmatch(check.Name(text)), events.AddressFingerprint(text)
	switch {
	case text == "":
		return Who{}, nil
	case kind == check.User && id != "":
		return Who{User: id}, nil
	case kind == "account" && id != "":
		return Who{Fingerprint: events.AccountFingerprint(id)}, nil
	case kind == check.APIKey && check.IsKeyDigest(id):
		return Who{Fingerprint: id[:check.FingerprintLength], gatewayFingerprint: check.Fingerprint(id)}, nil
	case fingerprint != nil:
		return Who{Fingerprint: fingerprint[3]}, nil
	case address != "":
		return Who{Fingerprint: address}, nil
	}
	return Who{}, rpc.BadRequest("principal: must be user:ID, token:FINGERPRINT or api_key:FINGERPRINT, as alerts show it, or an address or account:NAME")
}

// Principals returns the values of [Record.Principal] that name this caller.
func (w Who) Principals() []string {
	if w.User != "" {
		return []string{check.User + ":" + w.User}
	}
	principals := []string{check.Token + ":" + w.Fingerprint, check.APIKey + ":" + w.Fingerprint}
	if w.gatewayFingerprint != "" {
		principals = append(principals, Who{Fingerprint: w.gatewayFingerprint}.Principals()...)
	}
	return principals
}

func (w Who) matches(r *Record) bool {
	if w.Fingerprint != "" && (w.Fingerprint == r.AddressFingerprint || w.Fingerprint == r.AccountFingerprint) {
		return true
	}
	return slices.Contains(w.Principals(), r.Caller())
}
