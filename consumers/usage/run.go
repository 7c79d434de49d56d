// Package usage keeps the history of what metered rules admitted, and answers questions about it.
//
// It moves the batches that limiters publish from the journal to the history (compact.go). A request is
// answered from both streams together (scan.go), so it never has to wait for that. The package metering
// describes the streams.
package usage

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/rpc"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// Compacting rewrites whole blocks, so it waits until the journal has this many batches or bytes, or
	// for this long. Every request reads the whole journal, which is why it must not wait longer.
	compactAtBatches = 256
	compactAtBytes   = 4 << 20
	compactAfter     = 30 * time.Second
	// patience is how long the work may fail before the role says that it cannot work. Two processes
	// that compact at once make one of them fail, which is no problem.
	patience = 10 * time.Second

	// On-call is told when the history has used warningShare of its size. Past savingShare, a day gets
	// only its even share of the size, so that the totals of tenants go on being recorded for longer.
	warningShare = 0.75
	savingShare  = 0.9
)

// Config is the settings of [Run]. Only NATS is required.
type Config struct {
	role.Env
}

type keeper struct {
	Config
	policy *policy.Source

	historyBytes, journalBatches prometheus.Gauge
	combined                     prometheus.Counter
	lastCompaction               time.Time
}

// Run keeps the history of what metered rules admit, and answers requests for reports, until ctx
// ends. Any number of processes may run it. It stores nothing until a rule has a meter.
func Run(ctx context.Context, cfg Config) (err error) {
	if err := cfg.Start("usage"); err != nil {
		return err
	}
	defer cfg.Heart.Stop()
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	source, err := policy.Follow(running, cfg.Policy, cfg.PolicyUpdates, cfg.Logger)
	if err != nil {
		return err
	}
	metrics := promauto.With(cfg.Metrics)
	k := &keeper{
		Config: cfg, policy: source, lastCompaction: time.Now(),
		historyBytes:   metrics.NewGauge(prometheus.GaugeOpts{Name: "weir_usage_history_bytes", Help: "Size of the history of use."}),
		journalBatches: metrics.NewGauge(prometheus.GaugeOpts{Name: "weir_usage_journal_batches", Help: "Batches of use that are not yet in the history."}),
		combined: metrics.NewCounter(prometheus.CounterOpts{
			Name: "weir_usage_combined_total", Help: "Records of use that were added to a row of others, because their day was full.",
		}),
	}
	reports, err := admin.Guard{NATS: cfg.NATS, Heart: k.Heart}.Serve(admin.ReportUsage.HandledBy(k.report))
	if err != nil {
		return err
	}
	counters, err := rpc.Handle(cfg.NATS, metering.CountersSubject, k.counters)
	if err != nil {
		return fmt.Errorf("subscribe: %w", err)
	}
	cfg.Ready()
	k.keepCompacting(ctx)

	draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*pageTime)
	defer cancel()
	rpc.Drain(draining, append(reports, counters)...)
	return nil
}

var errNothingMetered = rpc.BadRequest(`nothing has been metered; give a rule "meter: true"`)

// open returns a history for one piece of work. Opening the streams each time makes them again if
// JetStream has lost them. A history stays readable after its rules have lost their meters.
func (k *keeper) open(ctx context.Context) (*history, error) {
	h := &history{js: k.JS, bounds: boundsFor(k.NATS.MaxPayload()), log: k.Logger}
	if !k.policy.Current().Meters() {
		if _, err := k.JS.Stream(ctx, metering.History(k.Replicas).Name); errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil, errNothingMetered
		}
	}
	var err error
	if h.journal, err = streams.Ensure(ctx, k.JS, metering.Journal(k.Replicas)); err != nil {
		return nil, err
	}
	h.blocks, err = streams.Ensure(ctx, k.JS, metering.History(k.Replicas))
	return h, err
}

// calendar returns today's date, and the days of the longest usual period. A change of the cycle day can make a
// period nearly twice as long as its rule's window.
func (k *keeper) calendar() (today, longestPeriod metering.Day) {
	const month, day = 30 * 24 * time.Hour, 24 * time.Hour
	p, longest := k.policy.Current(), month
	for _, rule := range p.Rules {
		if rule.Meter {
			longest = max(longest, rule.Limit.Window)
		}
	}
	return metering.DayOf(k.Now(), p.Zone), metering.Day(2 * (longest/day + longest/month))
}

func (k *keeper) report(ctx context.Context, request admin.ReportRequest) (none admin.UsageReport, err error) {
	today, longestPeriod := k.calendar()
	q, err := parseQuery(request, today)
	if err != nil {
		return none, err
	}
	h, err := k.open(ctx)
	if err != nil {
		return none, err
	}
	report, err := h.report(ctx, q, longestPeriod)
	if err != nil {
		return none, err
	}
	if err := nameKeys(ctx, k.NATS, report.Rows); err != nil { // The amounts must be readable while the limiters are down.
		k.Logger.Warn("a report has the ids of keys without their names", zap.Error(err))
	}
	return report, nil
}

func (k *keeper) counters(ctx context.Context, request metering.CountersRequest) (metering.CountersPage, error) {
	h, err := k.open(ctx)
	if err != nil {
		return metering.CountersPage{}, err
	}
	today, longestPeriod := k.calendar()
	return h.counters(ctx, request, today, longestPeriod)
}

func (k *keeper) keepCompacting(ctx context.Context) {
	warnings, lastSuccess := rate.Sometimes{Interval: time.Minute}, time.Now()
	for ctx.Err() == nil {
		var err error
		caughtUp := true
		if k.policy.Current().Meters() {
			caughtUp, err = k.compactIfDue(ctx)
		}
		if err == nil {
			lastSuccess = time.Now()
		}
		if ctx.Err() == nil && (err == nil || time.Since(lastSuccess) > patience) {
			k.Problems.Set("keeping the history", err)
			if err != nil {
				warnings.Do(func() { k.Logger.Error("cannot keep the history of use", zap.Error(err)) })
			}
		}
		if caughtUp || err != nil {
			_ = retry.Sleep(ctx, time.Second) // The loop ends if ctx has.
		}
	}
}

// compactIfDue sets no deadline, so that JetStream's client gives each call its own few seconds. Under one deadline
// for the whole round, a lost reply would use all of it up.
func (k *keeper) compactIfDue(ctx context.Context) (caughtUp bool, err error) {
	h, err := k.open(ctx)
	if err != nil {
		return false, err
	}
	blockBytes := k.watchSize(h.blocks.CachedInfo(), h.bounds.blockBytes)
	waiting := h.journal.CachedInfo().State
	k.journalBatches.Set(float64(waiting.Msgs))
	if waiting.Msgs < compactAtBatches && waiting.Bytes < compactAtBytes && time.Since(k.lastCompaction) < compactAfter {
		return true, nil
	}
	done, err := h.compact(ctx, blockBytes)
	if err != nil {
		return false, err
	}
	if done.whole {
		k.lastCompaction = time.Now()
	}
	if done.combined > 0 {
		k.combined.Add(float64(done.combined))
		k.Heart.ReportFull(role.Full{
			What: "usage/day", Holder: role.TenantHolder(done.crowdedBy),
			Effect: `Today has more callers than the history can name. The smallest are reported together, as "others".`,
		})
	}
	return done.whole, nil
}

// watchSize tells on-call of a history that is nearly full, and returns how large a block may be now.
func (k *keeper) watchSize(history *jetstream.StreamInfo, usualBlockBytes int) int {
	k.historyBytes.Set(float64(history.State.Bytes))
	used, size := float64(history.State.Bytes), float64(history.Config.MaxBytes)
	if size <= 0 || used < warningShare*size {
		return usualBlockBytes
	}
	k.Heart.ReportFull(role.Full{
		What: "usage/history", Effect: "The history of use is over three quarters full. Raise max_bytes of the stream " + history.Config.Name + ".",
	})
	if used < savingShare*size {
		return usualBlockBytes
	}
	const daysKept = 400
	return min(usualBlockBytes, int(size/daysKept/metering.Shards))
}
