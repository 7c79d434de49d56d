package keys

import (
	"errors"
	"fmt"

	"github.com/go-json-experiment/json"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/check"
)

// Subject is that of every entry. A subject for each key would cost NATS more memory than the keys cost a limiter.
const Subject = rpc.InternalPrefix + "keys"

// Stream is how the log is created. It never drops an entry, since that could bring a revoked key back.
func Stream(replicas int) jetstream.StreamConfig {
	return streams.Keys.With(jetstream.StreamConfig{
		Description: "Weir: the hashes of issued API keys", Subjects: []string{Subject},
		Discard: jetstream.DiscardNew, DenyDelete: true, Replicas: replicas,
	})
}

const (
	formatVersion = 1
	// maxEntryBytes is more than any valid entry takes, and less than a record can hold.
	maxEntryBytes = 32 << 10
)

// Entry is one message of the log: the creation of the key that has a SHA256, or the revocation of the key
// whose id is in Revokes. Of several that say the same of one key, the first stands. A third kind has only Audited.
// Times are in Unix milliseconds.
type Entry struct {
	Version int      `json:"v"`
	SHA256  string   `json:"sha256,omitempty"`
	Revokes string   `json:"revokes,omitempty"`
	At      int64    `json:"at"`
	Tenant  string   `json:"tenant,omitempty"`
	User    string   `json:"user,omitempty"`
	Name    string   `json:"name,omitempty"`
	Tier    string   `json:"tier,omitempty"`
	Scopes  []string `json:"scopes,omitempty"`
	Start   string   `json:"start,omitempty"`
	Expires int64    `json:"expires,omitzero"`
	// Operator, if set, has the entry audited even if its maker dies.
	Operator *Operator `json:"operator,omitzero"`
	// Audited is the sequence of the entry up to which the event stream has every act.
	Audited uint64 `json:"audited,omitzero"`
}

// Encode returns the entry as it is stored.
func (e Entry) Encode() []byte {
	e.Version = formatVersion
	text, _ := json.Marshal(e) // Its strings were decoded from JSON.
	return text
}

// errLaterFormat stops the reading of the log. To pass over such an entry might miss a revocation.
var errLaterFormat = errors.New("a later release has stored it; upgrade this replica")

func decode(text []byte) (e Entry, err error) {
	err = json.Unmarshal(text, &e)
	switch {
	case e.Version > formatVersion:
		return e, fmt.Errorf("format %d: %w", e.Version, errLaterFormat)
	case len(text) > maxEntryBytes:
		return e, errors.New("it is too large")
	case err == nil && e.Audited == 0 && (e.Version < 1 || e.At <= 0 || check.IsKeyDigest(e.SHA256) == (e.Revokes != "")):
		return e, errors.New("it neither creates nor revokes a key")
	}
	return e, err
}
