// Package secretkey encrypts the tenants' stored signing secrets with --secrets-key. The outbound role
// stores them, and the doctor tries the key on them.
package secretkey

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	// sealedVersion begins an encrypted record. A worker of the first release leaves a record of an unknown
	// version alone. It would take one of version 1 without a readable secret for empty, and replace it.
	sealedVersion = "2 "
	minKeyLength  = 16
)

// ErrWrongKey means that a stored secret is encrypted under none of the keys that were given.
var ErrWrongKey = errors.New("signing secrets are encrypted, and --secrets-key is missing or is not their key")

// Keyring encrypts stored secrets with its first key, and decrypts them with any. An empty one stores them
// unencrypted.
type Keyring []cipher.AEAD

// NewKeyring derives an AES-256-GCM key from each text. Its error quotes none of them.
func NewKeyring(texts []string) (ring Keyring, err error) {
	for _, text := range texts {
		text = strings.TrimSpace(text)
		if len(text) < minKeyLength {
			return nil, fmt.Errorf("--secrets-key: each key needs at least %d characters; make one with `openssl rand -base64 32`", minKeyLength)
		}
		key, err := hkdf.Key(sha256.New, []byte(text), nil, "weir webhook secrets", 32)
		if err != nil {
			return nil, err
		}
		block, err := aes.NewCipher(key)
		if err != nil {
			return nil, err
		}
		aead, err := cipher.NewGCMWithRandomNonce(block)
		if err != nil {
			return nil, err
		}
		ring = append(ring, aead)
	}
	return ring, nil
}

// Seal returns the stored form of a record. The encryption covers the subject too, so a record cannot
// be copied to another tenant.
func (r Keyring) Seal(subject string, plain []byte) []byte {
	if len(r) == 0 {
		return plain
	}
	return r[0].Seal([]byte(sealedVersion), nil, plain, []byte(subject))
}

// Open undoes [Keyring.Seal]. upToDate says that the record is encrypted as Seal would do it now.
func (r Keyring) Open(subject string, stored []byte) (plain []byte, upToDate bool, err error) {
	sealed, isSealed := bytes.CutPrefix(stored, []byte(sealedVersion))
	if !isSealed {
		return stored, len(r) == 0, nil
	}
	for i, aead := range r {
		if plain, err := aead.Open(nil, nil, sealed, []byte(subject)); err == nil {
			return plain, i == 0, nil
		}
	}
	return nil, false, ErrWrongKey
}

// Check returns [ErrWrongKey] if the keyring cannot open the oldest or the newest record of [Stream],
// which it reads with get. Those two show a wrong key at any stage of a change of keys.
func (r Keyring) Check(state jetstream.StreamState, get func(seq uint64) (*jetstream.RawStreamMsg, error)) error {
	if state.Msgs == 0 {
		return nil
	}
	for _, seq := range []uint64{state.FirstSeq, state.LastSeq} {
		msg, err := get(seq)
		if errors.Is(err, jetstream.ErrMsgNotFound) { // It has just been replaced.
			continue
		} else if err != nil {
			return err
		}
		if _, _, err := r.Open(msg.Subject, msg.Data); err != nil {
			return err
		}
	}
	return nil
}
