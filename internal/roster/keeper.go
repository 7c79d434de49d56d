package roster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/events"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/subjects"
)

const (
	rosterKey = "v1.roster"
	// syncInterval is how often the stored roster is read, and written if it is out of date.
	syncInterval = time.Second
	syncTimeout  = 3 * time.Second
	// briefTimeout bounds a sync that someone is waiting for: before a list, and at shutdown.
	briefTimeout = 250 * time.Millisecond
	stopGrace    = time.Second
	// maxWrites is how often a write is tried when other processes keep writing first.
	maxWrites = 5
)

// OpenBucket opens the bucket that the roster shares with the alerts role's lease and silences.
func OpenBucket(ctx context.Context, js jetstream.JetStream, replicas int) (jetstream.KeyValue, error) {
	return streams.EnsureBucket(ctx, js, jetstream.KeyValueConfig{
		Bucket: streams.AlertsState.Bucket(), Description: "Weir: which alerts process leads, silences, and the known replicas", Replicas: replicas,
	})
}

// Keeper fills a roster from heartbeats, keeps it in step with the stored one, and answers operators.
// Only [Keeper.AwaitEarlierFormats] makes its role wait. If NATS does not let it hear heartbeats, it does nothing.
type Keeper struct {
	Roster
	cfg        role.Env
	listening  *nats.Subscription
	firstHeard chan struct{}
	cancel     context.CancelFunc
	running    sync.WaitGroup
	// syncProblem is why the last periodic sync failed, or nil if it did not.
	syncProblem atomic.Pointer[error]

	// syncing is held from a read of the stored roster until the write that follows from it.
	syncing sync.Mutex
	// bucket is nil after a failure, so that it is created again if NATS has lost it.
	bucket jetstream.KeyValue
	// revision is the newest that this process has read or written.
	revision uint64
}

// Listen starts to hear heartbeats. The caller must send heartbeats too, and must call [Keeper.Close].
func Listen(cfg role.Env) (k *Keeper, err error) {
	k = &Keeper{cfg: cfg, firstHeard: make(chan struct{}), cancel: func() {}}
	noteHeard := sync.OnceFunc(func() { close(k.firstHeard) })
	k.listening, err = cfg.NATS.Subscribe(role.HeartbeatSubject, func(msg *nats.Msg) {
		if message, err := role.DecodeHeartbeat(msg.Data); err == nil {
			k.Hear(message, cfg.Now())
			noteHeard()
		}
	})
	// The first heartbeat may have gone before the subscription. Until this replica hears itself it is not
	// in the stored roster, and one that starts meanwhile would not ask it to confirm an act.
	cfg.Heart.Beat()
	return k, err
}

// Serve starts to store the roster and to answer operators. Dismissals are audited through audit.
func (k *Keeper) Serve(heart *role.Heart, audit *events.Publisher) {
	ctx, cancel := context.WithCancel(context.Background())
	k.cancel = cancel
	k.running.Go(func() {
		select {
		case <-k.firstHeard:
			k.run(ctx, admin.Guard{NATS: k.cfg.NATS, Heart: heart, Audit: audit})
		case <-ctx.Done():
		}
	})
}

// Close stores what has been heard, and stops. A role that has sent its last heartbeat before this
// is stored as stopped, even if no other process is listening.
func (k *Keeper) Close() {
	k.cancel()
	k.running.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), briefTimeout)
	defer cancel()
	if k.Merged() && k.cfg.NATS.IsConnected() && k.cfg.NATS.FlushWithContext(ctx) == nil {
		rpc.Drain(ctx, k.listening)
		_ = k.sync(ctx, nil) // If this fails, the replica looks silent until it is replaced.
	}
	_ = k.listening.Unsubscribe() // It fails only if it has been drained, or the connection is closed.
}

func (k *Keeper) run(ctx context.Context, guard admin.Guard) {
	k.syncAndReport(ctx)
	subs, err := guard.Serve(
		admin.ListReplicas.HandledBy(func(ctx context.Context, _ struct{}) (admin.Roster, error) { return k.list(ctx), nil }),
		admin.DismissReplicas.HandledBy(func(ctx context.Context, request admin.DismissRequest) (admin.Dismissed, error) {
			return k.dismiss(ctx, request, guard.Audit)
		}),
	)
	if err != nil {
		return // The connection is closed.
	}
	for retry.Sleep(ctx, syncInterval) == nil {
		k.syncAndReport(ctx)
	}
	draining, cancel := context.WithTimeout(context.Background(), briefTimeout)
	defer cancel()
	rpc.Drain(draining, subs...)
}

// syncAndReport syncs once, and logs the first of a run of failures.
func (k *Keeper) syncAndReport(ctx context.Context) {
	attempt, cancel := context.WithTimeout(context.WithoutCancel(ctx), syncTimeout)
	defer cancel()
	// At shutdown the attempt may finish, so that an embedded NATS is not stopped while it creates the bucket.
	defer context.AfterFunc(ctx, func() {
		if k.cfg.NATS.IsConnected() {
			_ = retry.Sleep(attempt, stopGrace) // It ends early if the attempt does.
		}
		cancel()
	})()
	err := k.sync(attempt, nil)
	if err == nil {
		k.syncProblem.Store(nil)
	} else if ctx.Err() == nil && k.syncProblem.Swap(&err) == nil {
		k.cfg.Logger.Warn("the list of replicas cannot be stored, so a restart may forget one that is missing", zap.Error(err))
	}
}

func (k *Keeper) list(ctx context.Context) admin.Roster {
	problem := k.syncProblem.Load()
	// A dismissal through another process should show at once, but the answer must not wait for a JetStream that is failing.
	if problem == nil && k.syncing.TryLock() {
		ctx, cancel := context.WithTimeout(ctx, briefTimeout)
		_ = k.syncLocked(ctx, nil) // The periodic sync reports a failure.
		cancel()
		k.syncing.Unlock()
	}
	list := k.List()
	if problem != nil {
		list.NotStored = (*problem).Error()
	}
	return list
}

// AskPeers is an [admin.AskPeers].
func (k *Keeper) AskPeers(ctx context.Context, prefix string, request any, roles ...string) error {
	if !k.Merged() { // A replica that has only just started has not heard the others yet.
		ctx, cancel := context.WithTimeout(ctx, syncTimeout)
		defer cancel()
		if err := k.sync(ctx, nil); err != nil {
			return admin.Unconfirmed("the list of the replicas that must confirm it cannot be read", err)
		}
	}
	var peers []string
	for _, peer := range k.List().Replicas {
		if peer.State == admin.Running && peer.Replica != k.cfg.Heart.Replica() && slices.Contains(roles, peer.Role) {
			peers = append(peers, peer.Replica)
		}
	}
	return admin.Confirm(ctx, k.cfg.NATS, prefix, request, peers)
}

func (k *Keeper) dismiss(ctx context.Context, request admin.DismissRequest, audit *events.Publisher) (reply admin.Dismissed, err error) {
	name := strings.TrimSpace(request.Name)
	err = k.sync(ctx, func(records []record) (kept []record) {
		kept, reply.Replicas = withoutDismissed(records, name)
		return kept
	})
	if err != nil {
		return reply, err
	}
	if len(reply.Replicas) == 0 {
		return reply, rpc.Errorf(subjects.UnknownID, "name: no silent or stopped process or role is named %.80q; `weir status` lists them", name)
	}
	event := events.OperatorAct("alerts.dismiss", request.By, request.Reason)
	event.Detail = fmt.Sprintf("%.200s (replicas: %d)", name, len(reply.Replicas))
	audit.Emit(event)
	return reply, nil
}

// sync merges the stored roster into this one, and stores the result if it is different. If edit is
// not nil, it may remove records first.
func (k *Keeper) sync(ctx context.Context, edit func([]record) []record) error {
	k.syncing.Lock()
	defer k.syncing.Unlock()
	return k.syncLocked(ctx, edit)
}

func (k *Keeper) syncLocked(ctx context.Context, edit func([]record) []record) (err error) {
	if k.bucket == nil {
		if k.bucket, err = OpenBucket(ctx, k.cfg.JS, k.cfg.Replicas); err != nil {
			return err
		}
	}
	for range maxWrites {
		err = k.readAndWrite(ctx, edit)
		if !streams.IsWriteConflict(err) && !errors.Is(err, errOldRevision) {
			break
		}
	}
	if err != nil {
		k.bucket, k.revision = nil, 0
	}
	return err
}

// errOldRevision is the result of a read from a NATS server that lags behind. Such a roster would
// make the replicas that were added since look dismissed.
var errOldRevision = errors.New("NATS gave an old revision of the list of replicas")

func (k *Keeper) readAndWrite(ctx context.Context, edit func([]record) []record) error {
	var stored []record
	var revision uint64
	entry, err := k.bucket.Get(ctx, rosterKey)
	if err == nil {
		revision = entry.Revision()
		if json.Unmarshal(entry.Value(), &stored) != nil {
			stored = nil // A damaged roster is replaced by what this process knows.
		}
	} else if !errors.Is(err, jetstream.ErrKeyNotFound) {
		return err
	}
	if revision != 0 && revision < k.revision {
		return errOldRevision
	}
	k.revision = revision

	records, changed := k.merge(stored, k.cfg.Now())
	kept := records
	if edit != nil {
		kept = edit(records)
	}
	if !changed && len(kept) == len(records) {
		return nil
	}
	data, _ := json.Marshal(kept) // Plain fields always encode.
	if revision == 0 {
		revision, err = k.bucket.Create(ctx, rosterKey, data)
	} else {
		revision, err = k.bucket.Update(ctx, rosterKey, data, revision)
	}
	if err != nil {
		return err
	}
	k.revision = revision
	k.markStored(records)
	k.merge(kept, k.cfg.Now()) // This forgets the replicas that edit removed.
	return nil
}
