// Package broadcast charges a publisher once and notifies every recipient. A broadcast is stored whole,
// as one job, before it is answered; a worker then fans it out, and another resumes if that one dies.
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

	"github.com/weir/weir/internal/rpc"
	"github.com/weir/weir/outbound/internal/inflow"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	jobPrefix     = rpc.InternalPrefix + "broadcast.job."
	receiptPrefix = rpc.InternalPrefix + "broadcast.receipt."
	// duplicateWindow is how long the same broadcast is recognised.
	duplicateWindow = time.Hour
	// maxUnanswered requests are worked on at once.
	maxUnanswered = 64
)

var (
	jobStream = jetstream.StreamConfig{
		Name: "WEIR_BROADCASTS", Description: "Weir: broadcasts that are still to be fanned out",
		Subjects: []string{jobPrefix + "*"}, Retention: jetstream.WorkQueuePolicy,
		Discard: jetstream.DiscardNew, MaxBytes: 256 << 20,
	}
	receiptStream = jetstream.StreamConfig{
		Name: "WEIR_BROADCAST_RECEIPTS", Description: "Weir: how far each broadcast has been fanned out",
		Subjects: []string{receiptPrefix + "*"}, MaxMsgsPerSubject: 1, MaxAge: 7 * 24 * time.Hour, MaxBytes: 256 << 20,
	}
	notifyStream = jetstream.StreamConfig{
		Name: "WEIR_NOTIFICATIONS", Description: "Weir: each recipient's notifications",
		Subjects: []string{subjects.NotifyPrefix + ">"}, MaxAge: 7 * 24 * time.Hour, MaxBytes: 2 << 30, Duplicates: duplicateWindow,
	}
)

// admission is the answer that a broadcast got, kept for its resends.
type admission struct {
	Accepted time.Time         `json:"accepted"`
	Decision subjects.Decision `json:"decision"`
}

// job is a broadcast that has been charged. It is stored with its payload after it.
type job struct {
	admission
	ID         string   `json:"id"`
	Tenant     string   `json:"tenant"`
	Recipients []string `json:"recipients"`
	payload    json.RawMessage
}

// receipt outlives its job. It is written before the job is removed, so one of the two always exists.
type receipt struct {
	admission
	// Job is the job's sequence number. The first Notified of its recipients have their notification.
	Job      uint64 `json:"job"`
	Notified int    `json:"notified"`
}

// Config is what [Open] needs. Every field is required.
type Config struct {
	Store   *store.Client
	Logger  *zap.Logger
	Metrics prometheus.Registerer
	Now     func() time.Time
}

// Service accepts broadcasts and fans them out.
type Service struct {
	Config
	jobs, receipts, notifications *store.Stream

	answered *prometheus.CounterVec
	notified prometheus.Counter
}

// Open creates the streams that are missing.
func Open(ctx context.Context, cfg Config) (*Service, error) {
	s := &Service{Config: cfg}
	var errs [3]error
	s.jobs, errs[0] = cfg.Store.Open(ctx, jobStream)
	s.receipts, errs[1] = cfg.Store.Open(ctx, receiptStream)
	s.notifications, errs[2] = cfg.Store.Open(ctx, notifyStream)
	return s, errors.Join(errs[:]...)
}

// Start begins to work. Stop answers what has been received, and leaves unfinished fan-outs to others.
func (s *Service) Start() (stop func(), err error) {
	s.answered = promauto.With(s.Metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "weir_broadcasts_total", Help: "Broadcast requests, by their answer.",
	}, []string{"result"})
	s.notified = promauto.With(s.Metrics).NewCounter(prometheus.CounterOpts{
		Name: "weir_notifications_total", Help: "Notifications stored for recipients.",
	})
	stopIntake, err := inflow.Serve(s.Store.NATS, subjects.BroadcastSubject, maxUnanswered, func(ctx context.Context, msg *nats.Msg) func() {
		return func() { s.answer(ctx, msg) }
	})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var fanning sync.WaitGroup
	fanning.Go(func() { s.keepFanningOut(ctx) })
	return func() {
		stopIntake()
		cancel()
		fanning.Wait()
	}, nil
}
