package upstream

import (
	"net/http"
	"strings"

	"github.com/weir/weir/subjects"
)

// ownerHeaders tell an app which issued key a request has, and whose that is.
var ownerHeaders = [...]string{"Weir-Key", "Weir-Tenant", "Weir-User"}

// SetOwner sets those headers from a key, which may be nil. It first removes every spelling of them that an
// app might read, since WSGI and PHP take "_" for "-".
func SetOwner(header http.Header, key *subjects.Key) {
	for name := range header {
		if IsOwnerHeader(name) {
			delete(header, name)
		}
	}
	if key == nil {
		return
	}
	for i, value := range [...]string{key.ID, key.Tenant, key.User} {
		if value != "" {
			header[ownerHeaders[i]] = []string{value}
		}
	}
}

// IsOwnerHeader says whether an app might take a header for one of those that [SetOwner] sets.
func IsOwnerHeader(name string) bool {
	const common = len("Weir-")
	if len(name) <= common || !strings.EqualFold(name[:common-1], "Weir") {
		return false
	}
	for _, owner := range ownerHeaders {
		if strings.EqualFold(name[common:], owner[common:]) {
			return true
		}
	}
	return false
}
