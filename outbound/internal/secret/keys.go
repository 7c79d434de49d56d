// Package secret keeps each tenant's signing secret, and signs as Standard Webhooks prescribes.
package secret

import (
	"crypto/rand"
	"encoding/base64"
	"errors"
	"slices"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
)

const (
	textPrefix = "whsec_"
	// maxRetired is how many replaced secrets may still sign beside the current one.
	maxRetired = 4
)

// Key is a secret's bytes.
type Key []byte

// Random makes a new secret.
func Random() Key {
	key := make(Key, 32)
	rand.Read(key)
	return key
}

// Parse reads a secret in the standard's form. Its error never quotes the text.
func Parse(text string) (Key, error) {
	key, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(strings.TrimSpace(text), textPrefix))
	if err != nil || len(key) < 24 || len(key) > 64 {
		return nil, errors.New("must be whsec_ and then 24 to 64 bytes in base64")
	}
	return key, nil
}

// Text is the form in which receivers are given the secret.
func (k Key) Text() string { return textPrefix + base64.StdEncoding.EncodeToString(k) }

// Keys is a tenant's secret, and those it replaced, newest first.
type Keys struct {
	Current Key       `json:"current"`
	Retired []retired `json:"retired,omitempty"`
}

// retired is a replaced secret, and the time at which it stops signing.
type retired struct {
	Key   Key       `json:"key"`
	Until time.Time `json:"until"`
}

// rotated returns the keys with next as the current one. No older secret signs for longer than the grace, so a
// grace of zero revokes them all.
func (k Keys) rotated(next Key, now time.Time, grace time.Duration) Keys {
	result, end := Keys{Current: next}, now.Add(grace).UTC().Truncate(time.Millisecond)
	for _, old := range slices.Insert(slices.Clone(k.Retired), 0, retired{k.Current, end}) {
		if old.Until.After(end) {
			old.Until = end
		}
		if len(old.Key) > 0 && !slices.Equal(old.Key, next) && old.Until.After(now) && len(result.Retired) < maxRetired {
			result.Retired = append(result.Retired, old)
		}
	}
	return result
}

// GraceUntil returns when the last replaced secret stops signing, or zero if none signs any more.
func (k Keys) GraceUntil(now time.Time) time.Time {
	if len(k.Retired) > 0 && k.Retired[0].Until.After(now) {
		return k.Retired[0].Until
	}
	return time.Time{}
}

// Sign is the value of the webhook-signature header: one signature for each secret in force.
func (k Keys) Sign(id string, now time.Time, body []byte) (string, error) {
	signatures, err := k.Current.sign(id, now, body)
	for _, old := range k.Retired {
		if err == nil && old.Until.After(now) {
			var signature string
			signature, err = old.Key.sign(id, now, body)
			signatures += " " + signature
		}
	}
	return signatures, err
}

func (k Key) sign(id string, now time.Time, body []byte) (string, error) {
	signer, err := standardwebhooks.NewWebhookRaw(k)
	if err != nil {
		return "", err
	}
	return signer.Sign(id, now, body)
}
