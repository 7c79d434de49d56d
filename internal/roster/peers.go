package roster

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// peerTimeout is how long an operator's act waits for another replica.
const peerTimeout = 2 * time.Second

// AskPeers sends a request to every other running replica of some roles, on the prefix and that replica's
// name, and returns once each has answered. It passes over one that has left NATS, and so serves nobody.
func (k *Keeper) AskPeers(ctx context.Context, prefix string, request any, roles ...string) error {
	ctx, cancel := context.WithTimeout(ctx, peerTimeout)
	defer cancel()
	if !k.Merged() { // A replica that has only just started has not heard the others yet.
		if err := k.sync(ctx, nil); err != nil {
			return rpc.Errorf(subjects.Unavailable, "this was done, but the list of the replicas that must confirm it cannot be read: %v", err)
		}
	}
	var asking errgroup.Group
	for _, peer := range k.List().Replicas {
		if peer.State != admin.Running || peer.Replica == k.cfg.Heart.Replica() || !slices.Contains(roles, peer.Role) {
			continue
		}
		asking.Go(func() error {
			_, err := rpc.Call[struct{}](ctx, k.cfg.NATS, prefix+subjects.Escape(peer.Replica), request)
			if err == nil || errors.Is(err, nats.ErrNoResponders) {
				return nil
			}
			return rpc.Errorf(subjects.Unavailable, "this was done, but the %s in process %s has not confirmed that it follows: %v", peer.Role, peer.Process, err)
		})
	}
	return asking.Wait()
}
