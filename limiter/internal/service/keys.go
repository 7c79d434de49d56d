package service

import (
	"context"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/keys"
)

// peerKeys and a replica's name make the subject on which it answers once it has read the issued keys to their end.
const peerKeys = rpc.InternalPrefix + "peer.keys."

func (s *service) createKey(ctx context.Context, r admin.CreateKeyRequest) (admin.CreatedKey, error) {
	key, secret, isNew, err := s.Keys.Create(ctx, s.Engine.Policy(), r)
	if err != nil {
		return admin.CreatedKey{}, err
	}
	if isNew {
		s.audit(keys.Creation(key, keys.Operator{By: r.By, Reason: r.Reason}))
	}
	return admin.CreatedKey{ID: key.ID, Key: secret}, s.AskPeers(ctx, peerKeys, struct{}{}, "limiter")
}

// revokeKey asks the other replicas after a repeat too, since the first request may have failed for want of one.
func (s *service) revokeKey(ctx context.Context, r admin.RevokeKeyRequest) (admin.Key, error) {
	key, isNew, err := s.Keys.Revoke(ctx, r)
	if err != nil {
		return key, err
	}
	if isNew {
		s.audit(keys.Revocation(key, keys.Operator{By: r.By, Reason: r.Reason}))
	}
	return key, s.AskPeers(ctx, peerKeys, struct{}{}, "limiter")
}

func (s *service) listKeys(ctx context.Context, r admin.KeysRequest) (admin.Keys, error) {
	return s.Keys.List(ctx, r, int(s.NATS.MaxPayload()))
}

func (s *service) catchUpWithKeys(ctx context.Context, _ struct{}) (struct{}, error) {
	return struct{}{}, s.Keys.CatchUp(ctx)
}
