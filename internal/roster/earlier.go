package roster

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/weir/weir/internal/admin"
	"github.com/weir/weir/internal/bus/streams"
	"github.com/weir/weir/internal/retry"
	"github.com/weir/weir/internal/role"
)

const (
	// hearAllWithin is long enough for every running replica to send a heartbeat.
	hearAllWithin = role.HeartbeatInterval * 3 / 2
	earlierPause  = 20 * time.Millisecond
)

// AwaitEarlierFormats returns once no replica of a role runs that stores an earlier format, and so would not see
// what this one stores. Until then, that is the role's problem. It listens first only if the stored roster has such a replica.
func (k *Keeper) AwaitEarlierFormats(ctx context.Context, name string) error {
	defer k.cfg.Problems.Set("starting", nil)
	listenUntil := time.Now()
	if slices.ContainsFunc(k.peekStored(ctx), func(r record) bool { return r.runsEarlierFormat(name) }) {
		listenUntil = listenUntil.Add(hearAllWithin)
	}
	for told := ""; ; {
		switch process := k.heardEarlierFormat(name); {
		case process == "" && !time.Now().Before(listenUntil):
			return nil
		case process != "" && process != told:
			told = process
			problem := fmt.Errorf("the %s in %s is of an earlier release, whose counts would be apart; stop it", name, process)
			k.cfg.Problems.Set("starting", problem)
			k.cfg.Logger.Error("waiting for a replica to stop", zap.Error(problem))
		}
		if err := retry.Sleep(ctx, earlierPause); err != nil {
			return err
		}
	}
}

func (r *record) runsEarlierFormat(name string) bool {
	return r.Role == name && r.State == admin.Running && r.Format < role.Format
}

// peekStored returns nothing if the roster cannot be read, since a role does not fail for want of it.
func (k *Keeper) peekStored(ctx context.Context) (stored []record) {
	ctx, cancel := context.WithTimeout(ctx, syncInterval)
	defer cancel()
	if bucket, err := k.cfg.JS.KeyValue(ctx, streams.AlertsState.Bucket()); err == nil {
		if entry, err := bucket.Get(ctx, rosterKey); err == nil {
			_ = json.Unmarshal(entry.Value(), &stored)
		}
	}
	return stored
}

// heardEarlierFormat returns the process of such a replica, or "".
func (r *Roster) heardEarlierFormat(name string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, known := range r.replicas {
		if known.runsEarlierFormat(name) && r.heardLately(known) {
			return known.Process
		}
	}
	return ""
}
