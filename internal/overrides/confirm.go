package overrides

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/subjects"
)

// ConfirmPrefix and a replica's name make the subject on which it takes a [Progress], and answers once
// its own copy has come as far.
const ConfirmPrefix = rpc.InternalPrefix + "peer.changes."

// confirmTimeout ends the wait for a revision at about the time when the asker gives up.
const confirmTimeout = 2 * time.Second

// Progress is how far a copy has followed the bucket.
type Progress struct {
	Revision uint64 `json:"revision"`
}

// Progress covers every change that is in force on this replica.
func (l *Live) Progress() Progress {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return Progress{l.current.Load().seen.Load()}
}

// Confirm answers other replicas on [ConfirmPrefix], until the function that it returns is called.
func (l *Live) Confirm(nc *nats.Conn, replica string) (stop func(), err error) {
	sub, err := rpc.Handle(nc, ConfirmPrefix+subjects.Escape(replica), func(ctx context.Context, wanted Progress) (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
		defer cancel()
		return struct{}{}, l.awaitRevision(ctx, wanted.Revision)
	})
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), confirmTimeout)
		defer cancel()
		rpc.Drain(ctx, sub)
	}, err
}
