package broadcast

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/outbound/internal/store"
	"github.com/weir/weir/subjects"
)

const (
	streamCheckInterval = 2 * time.Second
	// testWriteSubject is among the receipts, but no broadcast has this key.
	testWriteSubject = receiptPrefix + "test.test"
)

var notificationLayout = store.Layout{
	Filter: subjects.NotifyPrefix + ">",
	HolderOf: func(subject string) store.Holder {
		token, _, _ := strings.Cut(strings.TrimPrefix(subject, subjects.NotifyPrefix), ".")
		return store.Holder{Tenant: store.Unescape(token), Filter: subjects.NotifyPrefix + token + ".*"}
	},
}

var receiptLayout = store.Layout{
	Filter: receiptPrefix + ">",
	HolderOf: func(subject string) store.Holder {
		token, _, hasTenant := strings.Cut(strings.TrimPrefix(subject, receiptPrefix), ".")
		if !hasTenant {
			return store.Holder{Filter: receiptPrefix + "*"}
		}
		return store.Holder{Tenant: store.Unescape(token), Filter: receiptPrefix + token + ".*"}
	},
}

func receiptSubject(tenant, key string) string {
	return receiptPrefix + subjects.Escape(tenant) + "." + key
}

// migrateReceipts widens a stream whose subjects name no tenant. The receipts in it stay where they are.
func (s *Service) migrateReceipts(ctx context.Context) error {
	if slices.Contains(s.receipts.CachedInfo().Config.Subjects, receiptPrefix+"*") {
		if err := s.receipts.Update(ctx, func(config *jetstream.StreamConfig) { config.Subjects = receiptStream.Subjects }); err != nil {
			return err
		}
	}
	_, err := s.receipts.Next(ctx, receiptPrefix+"*", 0)
	if s.hasReceiptsWithoutTenant = err == nil; errors.Is(err, store.ErrNotFound) {
		return nil
	}
	return err
}

func (s *Service) readReceipt(ctx context.Context, tenant, key string) (_ broadcastReceipt, found bool, _ error) {
	receipt, seq, err := store.ReadLast[broadcastReceipt](ctx, s.receipts, receiptSubject(tenant, key))
	if err == nil && seq == 0 && s.hasReceiptsWithoutTenant {
		receipt, seq, err = store.ReadLast[broadcastReceipt](ctx, s.receipts, receiptPrefix+key)
	}
	return receipt, seq != 0, err
}

// jobTenants remembers the tenant of each waiting job that this worker stored, since a job's subject
// does not name it. Each worker thus limits what a tenant can store through that worker.
type jobTenants struct {
	mu        sync.Mutex
	bySubject map[string]storedJob
}

type storedJob struct {
	tenant string
	seq    uint64
}

func (t *jobTenants) remember(subject string, job storedJob) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.bySubject[subject] = job
}

func (t *jobTenants) holderOf(subject string) store.Holder {
	t.mu.Lock()
	defer t.mu.Unlock()
	return store.Holder{Tenant: t.bySubject[subject].tenant}
}

// forgetFinished forgets the jobs up to lastSeq that are no longer waiting.
func (t *jobTenants) forgetFinished(waiting map[string]uint64, lastSeq uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.bySubject, func(subject string, job storedJob) bool { return job.seq <= lastSeq && waiting[subject] == 0 })
}

// keepCheckingStreams follows how full the streams are, and whether JetStream can store anything.
func (s *Service) keepCheckingStreams(ctx context.Context) {
	receipts := store.Sampled{Stream: s.receipts, Layout: receiptLayout}
	for retry.Sleep(ctx, streamCheckInterval) == nil {
		// The store notes a failed write, so even an idle role learns that it cannot work, and that it can again.
		_, _ = s.receipts.Publish(ctx, testWriteSubject, nil)
		s.Problems.Set("reading JetStream", errors.Join(s.checkStreams(ctx), receipts.Trim(ctx)))
	}
}

func (s *Service) checkStreams(ctx context.Context) error {
	jobs, err := s.jobs.Count(ctx)
	if err != nil {
		return err
	}
	s.jobTenants.forgetFinished(jobs.State.Subjects, jobs.State.LastSeq)
	// Asking creates the stream again if NATS has lost it. Readers need it before any broadcast writes to it.
	if _, err := s.notifications.Info(ctx, ""); err != nil {
		return err
	}
	receipts, err := s.receipts.Info(ctx, "")
	if err != nil {
		return err
	}
	limit := receipts.Config.MaxBytes
	if limit > 0 && int64(receipts.State.Bytes) > limit/8*7 && time.Since(receipts.State.FirstTime) < duplicateWindow {
		s.receipts.ReportFull("", "If the tenant that has the most sends a broadcast again within the hour, it may be delivered twice.")
	}
	return nil
}
