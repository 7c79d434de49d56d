package secret

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/outbound/internal/store"
)

// encode returns the stored form of a tenant's keys.
func (s *Store) encode(subject string, keys Keys) []byte {
	return s.keyring.Seal(subject, store.Encode(keys, nil))
}

// decode reads a stored record. upToDate says that it is encrypted as encode would do it now.
func (s *Store) decode(subject string, stored []byte) (keys Keys, upToDate bool, err error) {
	plain, upToDate, err := s.keyring.Open(subject, stored)
	if err != nil {
		return keys, false, err
	}
	keys, _, err = store.Decode[Keys](plain)
	return keys, upToDate, err
}

// CheckKey returns secretkey.ErrWrongKey if this worker cannot decrypt the stored secrets.
func (s *Store) CheckKey(ctx context.Context) error {
	info, err := s.stream.Info(ctx, "")
	if err != nil {
		return err
	}
	return s.keyring.Check(info.State, func(seq uint64) (*jetstream.RawStreamMsg, error) { return s.stream.Get(ctx, seq) })
}

// Encrypt stores every secret that follows a sequence number under the first key, unless it is so already. At
// the deadline it stops, and returns the number to go on from. That is 0 when all are done.
func (s *Store) Encrypt(ctx context.Context, after uint64, deadline time.Time) (encrypted int, next uint64, err error) {
	if len(s.keyring) == 0 {
		return 0, 0, rpc.BadRequest("the worker that answered has no --secrets-key; give it to every worker first")
	}
	for {
		msg, err := s.stream.Next(ctx, prefix+"*", after)
		if errors.Is(err, store.ErrNotFound) {
			return encrypted, 0, nil
		} else if err != nil {
			return encrypted, 0, err
		}
		keys, upToDate, err := s.decode(msg.Subject, msg.Data)
		if err != nil {
			return encrypted, 0, fmt.Errorf("tenant %q: %w", store.Unescape(strings.TrimPrefix(msg.Subject, prefix)), err)
		}
		if !upToDate {
			// After a conflict the secret has been replaced, and its new record is still to come in this loop.
			_, err := s.stream.Replace(ctx, msg.Subject, s.encode(msg.Subject, keys), msg.Sequence)
			if err == nil {
				encrypted++
			} else if !streams.IsWriteConflict(err) {
				return encrypted, 0, err
			}
		}
		if after = msg.Sequence; time.Now().After(deadline) {
			return encrypted, after, nil
		}
	}
}
