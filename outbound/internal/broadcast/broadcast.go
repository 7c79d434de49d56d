// Package broadcast charges a publisher once and notifies every recipient.
//
// An accepted broadcast is stored whole, as one job, before it is answered (accept.go). A worker then fans the job
// out: it stores one notification for each recipient (fanout.go). It notes its progress in a receipt, so that
// another worker can resume if it dies.
package broadcast

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"

	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/role"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	jobPrefix     = rpc.InternalPrefix + "broadcast.job."
	receiptPrefix = rpc.InternalPrefix + "broadcast.receipt."
	// duplicateWindow is how long a broadcast that is sent again is recognised as the same one.
	duplicateWindow = time.Hour
	// maxUnanswered is how many requests are worked on at once.
	maxUnanswered = 64
)

var (
	jobStream = streams.Broadcasts.With(jetstream.StreamConfig{
		Description: "Weir: broadcasts that are still to be fanned out",
		Subjects:    []string{jobPrefix + "*"}, Retention: jetstream.WorkQueuePolicy,
		Discard: jetstream.DiscardNew,
	})
	receiptStream = streams.BroadcastReceipts.With(jetstream.StreamConfig{
		Description: "Weir: how far each broadcast has been fanned out",
		Subjects:    []string{receiptPrefix + ">"}, MaxMsgsPerSubject: 1, MaxAge: 7 * 24 * time.Hour,
	})
	notifyStream = streams.Notifications.With(jetstream.StreamConfig{
		Description: "Weir: each recipient's notifications",
		Subjects:    []string{subjects.NotifyPrefix + ">"}, MaxAge: 7 * 24 * time.Hour, Duplicates: duplicateWindow,
	})
)

// admission is the answer that a broadcast got. It is stored, so that the same broadcast sent again gets the same
// answer.
type admission struct {
	Accepted time.Time         `json:"accepted"`
	Decision subjects.Decision `json:"decision"`
}

// job is a broadcast that has been charged and is still to be fanned out. Its payload is stored as the record's
// body.
type job struct {
	admission
	ID         string   `json:"id"`
	Tenant     string   `json:"tenant"`
	Recipients []string `json:"recipients"`
	payload    json.RawMessage
}

// broadcastReceipt says how far a job has been fanned out, and stays after the job is deleted. It is written
// before that deletion, so an accepted broadcast can always be found as one or the other.
type broadcastReceipt struct {
	admission
	// Job is the job's sequence number. Notified counts its recipients, from the first, who have their
	// notification.
	Job      uint64 `json:"job"`
	Notified int    `json:"notified"`
}

// Config is what [Open] needs. Every field is required.
type Config struct {
	Store    *store.Client
	Logger   *zap.Logger
	Metrics  prometheus.Registerer
	Now      func() time.Time
	Problems *role.Problems
}

// Service accepts broadcasts and fans them out.
type Service struct {
	Config
	jobs, notifications *store.Shared
	receipts            *store.Stream
	// hasReceiptsWithoutTenant says that some receipts were stored under their key alone.
	hasReceiptsWithoutTenant bool
	jobTenants               jobTenants

	answered *prometheus.CounterVec
	notified prometheus.Counter
}

// Open creates the streams that are missing.
func Open(ctx context.Context, cfg Config) (*Service, error) {
	jobs, jobsErr := cfg.Store.Open(ctx, jobStream)
	receipts, receiptsErr := cfg.Store.Open(ctx, receiptStream)
	notifications, notificationsErr := cfg.Store.Open(ctx, notifyStream)
	s := &Service{Config: cfg, receipts: receipts, jobTenants: jobTenants{bySubject: map[string]storedJob{}}}
	s.jobs = store.Share(jobs, store.Layout{Filter: jobPrefix + "*", HolderOf: s.jobTenants.holderOf})
	s.notifications = store.Share(notifications, notificationLayout)
	if err := errors.Join(jobsErr, receiptsErr, notificationsErr); err != nil {
		return nil, err
	}
	return s, s.migrateReceipts(ctx)
}

// Start begins to accept and fan out broadcasts. The returned function answers the requests that have been
// received, leaves unfinished jobs to other workers, and stops.
func (s *Service) Start() (stop func(), err error) {
	s.answered = promauto.With(s.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_broadcasts_total", Help: "Broadcast requests, by their answer.",
	}, []string{"result"})
	s.notified = promauto.With(s.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "weir_notifications_total", Help: "Notifications stored for recipients.",
	})
	stopIntake, err := rpc.Serve(s.Store.NATS, s.Store.Heartbeat.Announce, subjects.BroadcastSubject, maxUnanswered, func(ctx context.Context, msg *nats.Msg) func() {
		return func() { s.answer(ctx, msg) }
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var background sync.WaitGroup
	background.Go(func() { s.keepCheckingStreams(ctx) })
	background.Go(func() { s.keepFanningOut(ctx) })
	return func() {
		stopIntake()
		cancel()
		background.Wait()
	}, nil
}
